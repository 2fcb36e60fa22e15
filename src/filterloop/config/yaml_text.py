"""YAML as people write it: `1e-6` is a number, `12:00:00` is not, and a repeated key is a mistake."""

import re
from collections.abc import Hashable
from itertools import chain
from typing import Any

import yaml

_MOST_LEVELS = 50
_MOST_REPEATED_CHARACTERS = 1_000_000
# The smallest value takes about this many characters once it is written out with its indentation.
_CHARACTERS_PER_VALUE = 10


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._level = 0
        self._repeated_characters = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}
        """The characters and levels of each finished node, with its aliases written out."""

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """An alias costs nothing here, but whatever walks through the settings later pays for each repetition."""
        event = self.peek_event()  # type: ignore[no-untyped-call]

        def refuse_if(condition: bool, problem: str) -> None:
            if condition:
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)

        too_deep = f"values are nested more than {_MOST_LEVELS} levels deep"
        refuse_if(self._level >= _MOST_LEVELS, too_deep)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if isinstance(event, yaml.AliasEvent):
            refuse_if(node not in self._extents, f"the alias *{event.anchor} lies inside the value that it repeats")
            characters, levels = self._extents[node]
            self._repeated_characters += characters
            refuse_if(self._level + levels > _MOST_LEVELS, too_deep)
            refuse_if(
                self._repeated_characters > _MOST_REPEATED_CHARACTERS,
                f"aliases such as *{event.anchor} repeat more than a megabyte of values. Put large data in a file",
            )
        else:
            self._extents[node] = self._extent(node)
        return node

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return _CHARACTERS_PER_VALUE + len(node.value), 1
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        extents = [self._extents[child] for child in children]
        characters = _CHARACTERS_PER_VALUE + sum(characters for characters, _ in extents)
        return characters, 1 + max((levels for _, levels in extents), default=0)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_int_or_time(self, node: yaml.ScalarNode) -> int | str:
        """YAML reads a time limit of 12:00:00 as 43200, which sbatch would take for minutes."""
        return node.value if ":" in node.value else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        """What is written must be within the loader's limit on aliases."""
        return True


_EXPONENT = ("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))
_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)
# Dates stay text, since settings travel as JSON.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_int_or_time)


def yaml_text(value: object) -> str:
    """Return text that `parse_yaml` reads back as the same value."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False)


def parse_yaml(text: str | bytes) -> Any:
    """Parse YAML, or raise a ValueError that names the line."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}{error.problem}{_hint(text)}") from error
    except yaml.YAMLError as error:
        raise ValueError("this is not UTF-8 or UTF-16 text") from error


def _hint(text: str | bytes) -> str:
    """Text pasted from a web page has spaces that look right and are not."""
    readable = text if isinstance(text, str) else text.decode(errors="replace")
    if not (found := re.search(r"(^ *|:)\xa0", readable, re.MULTILINE)):
        return ""
    line = readable.count("\n", 0, found.end()) + 1
    return f". Line {line} has a no-break space where YAML needs a plain one."

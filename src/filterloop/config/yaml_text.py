"""YAML as people write it: `1e-6` is a number, `12:00:00` is not, and a repeated key is a mistake."""

import re
from collections.abc import Hashable
from typing import Any

import yaml


class _Loader(yaml.SafeLoader):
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
    pass


_EXPONENT = ("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))
_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)
# Dates stay text, since settings travel as JSON.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_int_or_time)


def yaml_text(value: object) -> str:
    """Text that `parse_yaml` reads back as the same value."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False)


def parse_yaml(text: str | bytes) -> Any:
    """Raises ValueError, naming the line."""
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

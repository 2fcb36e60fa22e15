"""A conversion as a person reads it: the commented config, and the account of the arguments."""

import json
import re
import textwrap
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

from filterloop.config.paths import anchored
from filterloop.config.yaml_text import yaml_text
from filterloop.migration.conversion import Conversion
from filterloop.migration.table import Verdict

_ORDER = (
    *("model", "revision", "trust_remote_code", "rounds", "seed", "report_to", "max_turns", "reward", "data", "prompt"),
    *("media", "baseline", "train", "per_round", "infer", "score", "filter", "select", "compute"),
)
_WIDTH = 120


def config_text(conversion: Conversion, folder: Path) -> str:
    """Return the config for a file in `folder`. Paths on a command line start at the working directory."""
    system, here = conversion.system, Path.cwd()
    lines = _comment(f"Converted from {system.title}. filterloop's docs/from-{system.name}.md says what differs.")
    for outcome in conversion.outcomes:
        if outcome.verdict == "unsupported":
            lines += _comment(f"Unsupported: {outcome.argument}. {outcome.detail}.")
    for note in conversion.notes:
        lines += _comment(f"Note: {note}")
    entries = [
        (key.split("."), key, value if folder.resolve() == here else anchored(key, value, here))
        for key, value in conversion.settings.items()
    ]
    entries.sort(key=lambda entry: _ORDER.index(entry[0][0]))
    return "\n".join([*lines, "", *_block(conversion, entries, 0), ""])


def account(conversion: Conversion) -> Iterator[str]:
    """Yield a line for every argument. What needs the user's attention comes last."""
    for verdict in get_args(Verdict):
        if outcomes := [one for one in conversion.outcomes if one.verdict == verdict]:
            yield f"{verdict.capitalize()} ({len(outcomes)}):"
            joint = " -> " if verdict == "mapped" else ": "
            yield from (f"  {one.argument}{joint}{one.detail}" for one in outcomes)
    yield from (f"Note: {note}" for note in conversion.notes)


def _block(conversion: Conversion, entries: list[tuple[list[str], str, Any]], depth: int) -> Iterator[str]:
    indent, names = "  " * depth, [path[depth] for path, _, _ in entries]
    entries = sorted(entries, key=lambda entry: (len(entry[0]) > depth + 1 and depth > 0, names.index(entry[0][depth])))
    for name, group in groupby(entries, lambda entry: entry[0][depth]):
        members = list(group)
        path, key, value = members[0]
        if len(path) > depth + 1:
            yield from [f"{indent}{name}:"] if depth else ["", f"{name}:"]
            yield from _block(conversion, members, depth + 1)
            continue
        first, *rest = (f"{indent}{line}" if line else "" for line in _entry(name, value).splitlines())
        origin = ", ".join(conversion.origins[key]) or f"from {conversion.system.title}'s defaults"
        if key == "filter.policy":
            yield from [*_comment(conversion.system.curriculum, indent), first]
        elif rest or len(f"{first} # {origin}") > _WIDTH:
            yield from [*_comment(origin, indent), first, *rest]
        else:
            yield f"{first} # {origin}"


def _entry(name: str, value: Any) -> str:
    """Write a list of plain values, and a text of several lines, on one line."""
    if isinstance(value, list | tuple) and all(re.fullmatch(r"\w[\w./#-]*", str(item)) for item in value):
        items = (line.removeprefix("- ") for line in yaml_text(list(value)).splitlines())
        return f"{name}: [{', '.join(items) if value else ''}]"
    if isinstance(value, str) and "\n" in value and value.replace("\n", "").isprintable():
        return f"{name}: {json.dumps(value, ensure_ascii=False)}"
    return yaml_text({name: value})


def _comment(text: str, indent: str = "") -> list[str]:
    start = f"{indent}# "
    return textwrap.wrap(
        text, _WIDTH, initial_indent=start, subsequent_indent=start, break_long_words=False, break_on_hyphens=False
    )

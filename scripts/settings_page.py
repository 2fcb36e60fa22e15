"""Writes the tables of docs/settings.md from the config's schema: python scripts/settings_page.py"""

import json
from itertools import groupby
from pathlib import Path

from pydantic.fields import FieldInfo

from filterloop.config.defaults import DEPENDENT_DEFAULTS
from filterloop.config.fields import FIELDS
from filterloop.config.section import Section

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
_HEADING = """# Settings

Every key of a config. [Configuration](configuration.md) says how files and overrides combine.
`scripts/settings_page.py` writes this page from the schema.
"""
# The page follows a run, and the schema the jobs that carry each block.
_BLOCKS = (
    *("", "reward", "data", "align", "prompt", "media", "episodes", "grading", "baseline", "train", "infer"),
    *("score", "filter", "select", "test", "evaluate", "compute", "recovery", "store"),
)
_FOR_A_LOOP = ("reward", "data.train")
_REPEATED = ("compute.intake.", "compute.train.", "compute.infer.")


def _default(key: str, field: FieldInfo) -> str:
    if key in _FOR_A_LOOP:
        return "required, except to evaluate"
    if key in DEPENDENT_DEFAULTS:
        return "[depends](configuration.md#defaults)"
    if field.is_required():
        return "required"
    if isinstance(field.default, Section):
        return "`{}`"
    return "unset" if field.default is None else f"`{json.dumps(field.default)}`"


def _choices(field: FieldInfo) -> str:
    values = getattr(field.annotation, "__args__", ())
    named = [f"`{value}`" for value in values if isinstance(value, str)]
    all_mentioned = all(name in (field.description or "") for name in named)
    return "" if len(named) < len(values) or all_mentioned else f" Choices: {', '.join(named)}."


def render() -> str:
    def block(key: str) -> str:
        return key.partition(".")[0] if "." in key else ""

    described = (key for key, field in FIELDS.items() if field.description and not key.startswith(_REPEATED))
    keys = sorted(described, key=lambda key: _BLOCKS.index(block(key)))
    lines = [_HEADING]
    for name, members in groupby(keys, block):
        lines += [f"## {name or 'Top level'}", "", "| key | default | meaning |", "|---|---|---|"]
        for key in members:
            field = FIELDS[key]
            on_one_line = " ".join((field.description or "").split())
            lines.append(f"| `{key}` | {_default(key, field)} | {on_one_line}{_choices(field)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

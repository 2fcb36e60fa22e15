"""Writes the flags' tables in docs/from-*.md from those of `init --from`: python scripts/flag_pages.py"""

import json
import re
from pathlib import Path

from filterloop.migration.systems import SYSTEMS
from filterloop.migration.table import Row, System

_DOCS = Path(__file__).parent.parent / "docs"
_TABLES = re.compile(r"(<!-- flags: .*? -->\n).*(<!-- end of flags -->)", re.DOTALL)
_LEAD = (
    "`init --from` lists each argument as mapped, needless or unsupported. It still writes the config if some are "
    "unsupported, and names them at its top.\nIt never overwrites a file, and never shows or writes a secret. Run it "
    "where the script runs, so that it finds the same files. A flag's default follows it in brackets."
)
_SECTIONS = {
    "mapped": ("Mapped", "", "filterloop"),
    "needless": ("Needless", "", "why"),
    "unsupported": (
        "Unsupported",
        "So is any flag that is not on this page. At the value in brackets, a flag is only needless.\n\n",
        "instead",
    ),
}


def page_of(system: System) -> Path:
    return _DOCS / f"from-{system.name}.md"


def _flags(system: System, row: Row) -> str:
    def shown(flag: str, default: object) -> str:
        has_none = default is None or isinstance(default, type)
        text = "" if has_none else default if isinstance(default, str) else json.dumps(default)
        return f"`{system.spelled(flag)}`{f' ({text})' if text else ''}"

    return ", ".join(shown(flag, default) for flag, default in row.flags.items()) or "always"


def render(system: System) -> str:
    lines = ["", _LEAD]
    for verdict, (title, lead, heading) in _SECTIONS.items():
        lines += ["", f"### {title}", "", f"{lead}| {system.title} | {heading} |", "|---|---|"]
        lines += [f"| {_flags(system, row)} | {row.text} |" for row in system.rows if row.verdict == verdict]
    tables = "\n".join([*lines, "", ""])
    return _TABLES.sub(lambda found: f"{found[1]}{tables}{found[2]}", page_of(system).read_text(encoding="utf-8"))


if __name__ == "__main__":
    for system in SYSTEMS.values():
        page_of(system).write_text(render(system), encoding="utf-8")

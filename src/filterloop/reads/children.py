"""Programs that the user's code starts. A Python child records its own reads; any other's script is searched."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from filterloop.reads import startup

SCRIPTS = (".py", ".sh", ".bash", ".js", ".rb", ".pl", ".R")
_PARENT_VARIABLE = "FILTERLOOP_READS_PARENT"
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+\.*([\w.]*)[ \t]+)?import[ \t]+\(?([\w., \t]+)", re.MULTILINE)
# A file without a suffix is missed, since any word could be its name.
_FILE_NAME = re.compile(r"[\w./-]*\.\w+")


@dataclass(frozen=True)
class Parent:
    """What a Python child needs to record on behalf of the code that started it."""

    owner: str
    notes_file: str
    first_program_at: float
    """A file that was modified after this time is a program's output."""
    generated: Sequence[str]
    """The files and folders that the parent made last. They may hold a model's code."""

    @classmethod
    def from_lines(cls, lines: Sequence[str]) -> "Parent":
        return cls(lines[0], lines[1], float(lines[2]), lines[3:])

    def variables(self, environment: Mapping[Any, Any]) -> dict[str, str]:
        """Return the variables to add to a child's environment. `sitecustomize` takes them out again."""
        lines = (self.owner, self.notes_file, str(self.first_program_at), *self.generated)
        return {_PARENT_VARIABLE: "\n".join(lines), **with_sitecustomize(environment)}


def with_sitecustomize(environment: Mapping[Any, Any]) -> dict[str, str]:
    entries = (*startup.__path__, os.fsdecode(environment.get("PYTHONPATH", "")))
    return {"PYTHONPATH": os.pathsep.join(filter(None, entries))}


def files_named_in(script: str, working_folder: str) -> Iterator[str]:
    """Yield the files and Python modules that a script names, if they exist beside it or in the working folder."""
    with suppress(OSError), open(script, encoding="utf-8", errors="replace") as source:  # noqa: PTH123
        text = source.read()
        names = {name for found in _FILE_NAME.findall(text) for name in (found, found.lstrip("/"))}
        for package, imported in _IMPORT.findall(text) if script.endswith(".py") else ():
            for module in (package, *(f"{package}.{name}" for name in re.findall(r"[\w.]+", imported))):
                names.update(module_files(module))
        folders = (os.path.dirname(script), working_folder)  # noqa: PTH120
        yield from filter(os.path.isfile, (os.path.join(at, name) for name in sorted(names) for at in folders))  # noqa: PTH118


def module_files(module: str) -> list[str]:
    stem = module.strip(".").replace(".", "/")
    return [f"{stem}.py", f"{stem}/__init__.py", f"{stem}/__main__.py"] if stem else []

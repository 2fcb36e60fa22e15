"""The notes that a process leaves of its reads. Each is written at once, since the process may be killed."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

NOTES_VARIABLE = "FILTERLOOP_READS"
"""This variable names the folder in which a worker, and each process that it starts, leaves its notes."""
TRAINER = "train.outside"
"""The `owner` of what an outside trainer reads."""
# A `.partial` folder is left out when a stage is published.
_FOLDER = ".reads.partial"

Kind = Literal[
    "variable", "file", "module", "database", "mention", "listing", "presence", "stat", "written", "log variable"
]
"""A `mention` is a file that a program's script names. A `presence` is a listing that looks for one name.

A `stat` is a file whose size or time was asked for.
"""
Place = Literal["intake", "train", "infer", "orchestrator"]
"""The kind of process, which decides the variables that it has."""


@dataclass(frozen=True)
class Note:
    kind: Kind
    name: str
    """A variable's name, or an absolute path."""
    state: str | None = None
    owner: str = ""
    """The reference of the user's function on whose behalf it was read."""
    relative: str | None = None
    """The path from the working directory, if it was given so. For a module, the path from its PYTHONPATH entry."""
    pattern: str | None = None
    """The glob pattern of a listing."""


def notes_folder(parent: Path, place: Place) -> Path:
    return parent / _FOLDER / place


def known_variables_file(output: Path) -> Path:
    """This file lists the variables that the orchestrator knew each place to have when the attempt began."""
    return output / _FOLDER / "known-variables.json"


def new_notes_file(folder: str | Path) -> Path:
    """A process shares its file only with its children, since appending to one file from several hosts loses lines."""
    os.makedirs(folder, exist_ok=True)  # noqa: PTH103
    return Path(folder, f"{uuid.uuid4().hex}.jsonl")


def append_notes(file: Path, notes: Iterable[Note]) -> None:
    with file.open("a", encoding="utf-8") as lines:
        lines.write("".join(json.dumps(vars(note)) + "\n" for note in notes))


def read_notes(output: Path) -> Iterator[tuple[str, Note]]:
    """Yield the notes of all attempts at a stage, each with its place."""
    for file in sorted((*output.glob(f"{_FOLDER}/*/*.jsonl"), *output.glob(f"jobs/*/{_FOLDER}/*/*.jsonl"))):
        for line in dict.fromkeys(file.read_bytes().splitlines()):  # each child repeats the notes of the last
            with suppress(ValueError):  # a kill can cut a line short
                yield file.parent.name, Note(**json.loads(line))

"""The row type that every file reader yields, and the limits on a row's size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filterloop.data.formats.fields import Fields
from filterloop.errors import BadInput

LARGEST_ROW = 256 << 20
"""The limit counts characters of a text file, or bytes of parquet. A row may contain a video."""
DEEPEST_NESTING = 100
LONGEST_PROMPT = 10_000_000
"""The limit counts characters. A longer prompt would take minutes to tokenize, and fits no model."""

TOO_LARGE = f"it is larger than {LARGEST_ROW >> 20} MiB"
TOO_DEEP = f"it is nested more than {DEEPEST_NESTING} levels deep"


@dataclass(frozen=True)
class Row:
    number: int
    fields: Fields
    problem: str | None = None
    """Why the row cannot be read. Such a row is still yielded, so that it is not lost silently."""


class RowRef(NamedTuple):
    """A reference to one row of one file. No row may be picked twice for a copy."""

    file: int
    """The file's index in a list of files."""
    row: int
    score: float | None = None
    """The new score, which a copy writes into a Time-R1 row's `difficulty`."""


def output_positions(picks: Sequence[RowRef], file: int) -> dict[int, int]:
    return {pick.row: position for position, pick in enumerate(picks) if pick.file == file}


def missing_row(path: Path, numbers: Iterable[int]) -> BadInput:
    return BadInput(f"{path} has no row {min(numbers)} any more. It has changed since it was read.")


def require_shallow(fields: Fields) -> None:
    level: list[object] = [fields]
    for _ in range(DEEPEST_NESTING):
        members = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [member for group in members for member in group if isinstance(member, dict | list)]
        if not level:
            return
    raise ValueError(TOO_DEEP)

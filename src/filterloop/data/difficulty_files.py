"""Time-R1's difficulty files: training rows with a `difficulty` of 100 x score, so that higher is easier."""

import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filterloop.data.data_files import DataFile
from filterloop.data.fields import get_field
from filterloop.data.time_r1 import score_of
from filterloop.errors import BadInput
from filterloop.files import replacing


@dataclass(frozen=True)
class DifficultyFile:
    rows: list[dict[str, Any]]
    is_list: bool
    """One JSON list, as opposed to JSON Lines."""

    @classmethod
    def read(cls, path: Path) -> Self:
        file = DataFile(path)
        if file.kind not in ("json", "jsonl"):
            raise BadInput(f"{path} is not JSON or JSON Lines, as Time-R1's difficulty files are.")
        rows = list(file.rows())
        # The output takes this file's place in someone's loop, so a row that cannot be read must not just vanish.
        if unreadable := next((row for row in rows if row.problem), None):
            raise BadInput(f"{path}, row {unreadable.number}: {unreadable.problem}.")
        if not any(get_field(row.fields, ("difficulty",)) is not None for row in rows):
            raise BadInput(f"{path} has no row with a `difficulty`, so it is not one of Time-R1's difficulty files.")
        return cls([row.fields for row in rows], is_list=file.kind == "json")

    @property
    def scores(self) -> list[float]:
        return [score_of(get_field(row, ("difficulty",))) for row in self.rows]

    def write(self, path: Path, positions: Sequence[int]) -> None:
        """These rows, unchanged and in this order."""
        rows = [self.rows[position] for position in positions]
        text = json.dumps(rows, indent=4) if self.is_list else "\n".join(map(json.dumps, rows))
        content = f"{text}\n".encode()
        with replacing(path) as temporary:
            temporary.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)

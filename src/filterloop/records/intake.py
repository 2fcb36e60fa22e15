"""The files that intake writes, and its report on the rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from filterloop.records.media import MediaAccess
from filterloop.records.stored import Document, Record

_REASONS_SHOWN = 5


class SetAside(Record):
    file: str
    row: int
    """The row's line in JSON Lines, CSV or TSV, or its position in a JSON list or in parquet, from 1."""
    reason: str
    status: Literal["unusable", "broken"] = "unusable"
    """A row is `broken` if one of its media is missing or cannot be read."""
    detail: str | None = None
    """The detail that differs between rows with the same reason, such as a path."""

    @property
    def where(self) -> str:
        return f"{self.file}, row {self.row}" + (f", {self.detail}" if self.detail else "")


def describe_set_aside(rows: Sequence[SetAside]) -> list[str]:
    """Return a line for each of the most common reasons, with the first row that had it."""
    first = {row.reason: row for row in reversed(rows)}
    common = Counter(row.reason for row in rows).most_common(_REASONS_SHOWN)
    labels = {"unusable": "set aside", "broken": "broken"}
    lines = [f"{n} {labels[first[reason].status]} (first: {first[reason].where}): {reason}" for reason, n in common]
    others = len(rows) - sum(count for _, count in common)
    return [*lines, f"{others} set aside for other reasons"] if others else lines


class IntakeReport(Document):
    train: int
    validation: dict[str, int]
    test: int
    set_aside: list[SetAside]
    warnings: list[str]
    longest_prompt_tokens: int
    room_for_reset: int = 0
    """The part of that which is kept free for what an environment's `reset` adds to a prompt."""
    example_prompt: str
    example_media: list[str] = Field([])
    most_media: dict[str, int] = Field({})
    """The most images and videos that an engine is given with one prompt."""

    @property
    def left_out(self) -> dict[str, int]:
        """Broken rows are among those set aside."""
        return {"set_aside": len(self.set_aside), "broken": sum(row.status == "broken" for row in self.set_aside)}


@dataclass(frozen=True)
class Splits:
    """The folder that intake writes."""

    folder: Path

    def file(self, split: str) -> Path:
        return self.folder / f"{split}.parquet"

    @property
    def first_pool(self) -> Path:
        return self.folder / "pool.parquet"

    @property
    def origins(self) -> Path:
        """The file and row of each sample that was read from `data.train`."""
        return self.folder / "origins.parquet"

    @property
    def media_bundle(self) -> Path:
        """The media that were inside the rows or behind URLs, each under its digest."""
        return self.folder / "media.zip"

    @property
    def media_files(self) -> Path:
        """The media files that the rows named, with their digests."""
        return self.folder / "media.parquet"

    def media_access(self, cache: Path) -> MediaAccess:
        return MediaAccess(cache=cache, bundle=self.media_bundle, most=self.report.most_media)

    @property
    def report_file(self) -> Path:
        return self.folder / "report.json"

    @property
    def report(self) -> IntakeReport:
        return IntakeReport.read(self.report_file)

"""Preference pairs and SFT examples, and the report of `prepare`.

A pair or an example is a view of a sample, so it is probed, stored, split and tokenized like any other.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal, Self

import pyarrow.parquet as pq

from filterloop.records.intake import SetAside, describe_set_aside
from filterloop.records.samples import Message, Sample
from filterloop.records.stored import Record

Use = Literal["sft", "rm", "rl"]
SET_ASIDE_FILE = "set_aside.jsonl"


@dataclass(frozen=True)
class Example:
    sample: Sample
    response: str | Message
    """The response is a message if it calls a tool."""

    @classmethod
    def of(cls, sample: Sample) -> Self:
        """The sample must come from an `ExampleReader`."""
        return cls(sample, sample.answer)


@dataclass(frozen=True)
class Pair:
    """The replies are as the file has them, with any space in front."""

    sample: Sample
    """The sample's answer is the file's `response`, or else the chosen reply."""
    chosen: str
    rejected: str

    @classmethod
    def of(cls, sample: Sample) -> Self:
        """The sample must come from a `PairReader`."""
        return cls(sample, sample.columns["chosen"], sample.columns["rejected"])

    def examples(self, *, chosen_only: bool) -> list[Example]:
        replies = {"chosen": self.chosen} | ({} if chosen_only else {"rejected": self.rejected})
        return [
            Example.of(replace(self.sample, id=f"{self.sample.id}-{name}", answer=reply))
            for name, reply in replies.items()
        ]


def split_pairs(count: int) -> tuple[range, range]:
    """Return the indices of the first 75% for training, and of the rest. Of two pairs one is held out, of one none."""
    train = 1 if count == 2 else round(0.75 * count)
    return range(train), range(train, count)


class Preparation(Record):
    out: Path
    pairs: int
    files: dict[str, int]
    """The number of rows in each file, by its path within `out`."""
    set_aside: list[SetAside]
    warnings: list[str]
    copied_to: str | None = None

    def describe(self) -> Iterator[str]:
        yield f"Kept {self.pairs} of {self.pairs + len(self.set_aside)} pairs."
        yield from (f"  {line}" for line in describe_set_aside(self.set_aside))
        if self.set_aside:
            yield f"  {self.out / SET_ASIDE_FILE} lists them all."
        yield from (f"Warning: {warning}" for warning in self.warnings)
        yield from (f"{self.out / name}: {rows} row{'' if rows == 1 else 's'}" for name, rows in self.files.items())
        if self.copied_to:
            yield f"Copied to {self.copied_to}."


def is_prepared_table(file: Path | IO[bytes]) -> bool:
    """Whether filterloop wrote this parquet file. Only the footer is read."""
    try:
        return b"filterloop.format_version" in (pq.read_schema(file).metadata or {})
    except ValueError:
        return False

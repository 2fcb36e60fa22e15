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
    """Its id, prompt and media."""
    response: str | Message
    """It is a message if it calls a tool."""

    @classmethod
    def of(cls, sample: Sample) -> Self:
        """For a sample that an `ExampleReader` made."""
        return cls(sample, sample.answer)


@dataclass(frozen=True)
class Pair:
    """The replies are as the file has them, with any space in front."""

    sample: Sample
    """Its id, prompt and media. Its answer is the file's `response`, or else the chosen reply."""
    chosen: str
    rejected: str

    @classmethod
    def of(cls, sample: Sample) -> Self:
        """For a sample that a `PairReader` made."""
        return cls(sample, sample.columns["chosen"], sample.columns["rejected"])

    def examples(self, *, chosen_only: bool) -> list[Example]:
        replies = {"chosen": self.chosen} | ({} if chosen_only else {"rejected": self.rejected})
        return [
            Example.of(replace(self.sample, id=f"{self.sample.id}-{name}", answer=reply))
            for name, reply in replies.items()
        ]


def split_pairs(count: int) -> tuple[range, range]:
    """The places of the first 75%, to train on, and of the rest. Of two pairs, one is held out; a lone one is not."""
    train = 1 if count == 2 else round(0.75 * count)
    return range(train), range(train, count)


class Preparation(Record):
    out: Path
    pairs: int
    files: dict[str, int]
    """Each file's path within `out`, and its rows."""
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
    """Only a parquet file's end is read, where our mark is."""
    try:
        return b"filterloop.format_version" in (pq.read_schema(file).metadata or {})
    except ValueError:
        return False

"""Samples kept on disk between being read and being dealt out to the splits."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from filterloop import heartbeat
from filterloop.files.hashing import canonical_json
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import SAMPLE_SCHEMA, Sample, sample_table

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class SpooledSet:
    """Some of a file's samples, under a set's name. Memory holds only a few bytes for each."""

    file: IO[bytes]
    name: str
    places: NDArray[np.int64]
    """In the file, rising."""
    prompt_hashes: NDArray[np.int64]
    has_media: NDArray[np.bool_]

    @classmethod
    def write(cls, file: IO[bytes], name: str, samples: Iterable[Sample], prompt_hash: Callable[[Sample], int]) -> Self:
        hashes, has_media, remaining = array("q"), array("b"), iter(samples)
        with pa.ipc.new_stream(file, SAMPLE_SCHEMA) as writer:
            while batch := list(islice(remaining, _ROWS_AT_ONCE)):
                writer.write_table(sample_table(batch))
                hashes.extend(map(prompt_hash, batch))
                has_media.extend(bool(sample.media) for sample in batch)
        return cls(file, name, np.arange(len(hashes)), np.array(hashes, np.int64), np.array(has_media, bool))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, chosen: slice | NDArray[np.bool_]) -> Self:
        return replace(
            self, places=self.places[chosen], prompt_hashes=self.prompt_hashes[chosen], has_media=self.has_media[chosen]
        )

    def tables(self) -> Iterator[pa.Table]:
        self.file.seek(0)
        start = 0
        for batch in pa.ipc.open_stream(self.file):
            heartbeat.beat()
            first, last = np.searchsorted(self.places, [start, start + len(batch)])
            table = pa.table(batch.take(self.places[first:last] - start))
            yield table.set_column(SAMPLE_SCHEMA.get_field_index("set"), "set", pa.repeat(self.name, len(table)))
            start += len(batch)


def hash_as_written(sample: Sample) -> int:
    return derive_seed(canonical_json([*sample.messages, *(medium.identity for medium in sample.media)]))

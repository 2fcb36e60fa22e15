"""Reading parquet files, a few rows at a time, since each may hold images."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from filterloop.data.fields import is_plain, map_leaves
from filterloop.data.jsonl import Row
from filterloop.errors import BadInput

_ROWS_AT_ONCE = 32
_READ_BYTES = 1 << 20


def is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError:
        return False


def read_parquet_rows(path: Path) -> Iterator[Row]:
    try:
        with pq.ParquetFile(path, buffer_size=_READ_BYTES, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                # Dates and decimals become text.
                yield Row(number, map_leaves(row, lambda leaf: leaf if is_plain(leaf) else str(leaf)))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise BadInput(f"{path} is not a text file, and as parquet it is cut short or damaged: {error}") from None

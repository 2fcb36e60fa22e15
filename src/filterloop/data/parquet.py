"""Reading parquet files, a few rows at a time, since each may hold images."""

import gzip
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from filterloop.data.fields import ANSWER_KEYS, PROMPT_KEYS, Fields, column_name, is_plain, map_leaves
from filterloop.data.rows import LARGEST_ROW, TOO_LARGE, Row
from filterloop.data.text_files import open_unzipped
from filterloop.errors import BadInput

_ROWS_AT_ONCE = 32
_READ_BYTES = 1 << 20


def is_parquet(path: Path) -> bool:
    with open_unzipped(path) as file:
        return file.read(4) == b"PAR1"


def read_parquet_rows(path: Path) -> Iterator[Row]:
    rows = (row for batch in parquet_batches(path) for row in _rows(path, _with_text(batch)))
    for number, row in enumerate(rows, 1):
        yield Row(number, {}, TOO_LARGE) if row is None else Row(number, map_leaves(row, _plain))


def parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with _opened(path) as file:
        yield from file.iter_batches(_ROWS_AT_ONCE, use_threads=False)


def parquet_schema(path: Path) -> pa.Schema:
    with _opened(path) as file:
        return file.schema_arrow


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    with (
        _seekable(path) as source,
        _explaining_damage(path),
        pq.ParquetFile(source, buffer_size=_READ_BYTES, pre_buffer=False) as file,
    ):
        if repeated := [name for name, uses in Counter(file.schema_arrow.names).items() if uses > 1]:
            raise BadInput(f"{path}: two columns are named {repeated[0]!r}. Rename one.")
        yield file


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except OverflowError as error:
        raise BadInput(f"{path} has a date or time that cannot be read ({error}). Check its unit.") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise BadInput(f"{path} is not a text file, and as parquet it is cut short or damaged: {error}") from None


def _with_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Some programs store text as bytes."""
    for place, field in enumerate(batch.schema):
        if field.type in (pa.binary(), pa.large_binary()) and column_name(field.name) in (*PROMPT_KEYS, *ANSWER_KEYS):
            with suppress(pa.ArrowInvalid):
                batch = batch.set_column(place, field.name, batch[place].cast(pa.large_string()))
    return batch


def _rows(path: Path, batch: pa.RecordBatch) -> Iterator[Fields | None]:
    """None stands for a row that is too large."""
    with _explaining_damage(path):
        if batch.nbytes <= LARGEST_ROW:
            yield from batch.to_pylist()
            return
        single = (batch.slice(place, 1) for place in range(len(batch)))
        yield from (row.to_pylist()[0] if row.nbytes <= LARGEST_ROW else None for row in single)


def _plain(leaf: object) -> object:
    """Dates and decimals become text."""
    return leaf if is_plain(leaf) else str(leaf)


@contextmanager
def _seekable(path: Path) -> Iterator[Path | IO[bytes]]:
    """Parquet is read out of order, and gzip starts over for each step back."""
    with open_unzipped(path) as file:
        if not isinstance(file, gzip.GzipFile):
            yield path
            return
        with tempfile.TemporaryFile() as unzipped:
            shutil.copyfileobj(file, unzipped)
            yield unzipped

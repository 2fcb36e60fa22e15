"""Records on disk. Each file carries a format version, and none is pickled."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict, field_validator

from filterloop.errors import BadInput
from filterloop.files import replacing, write_text

FORMAT_VERSION = 1
_VERSION_KEY = b"filterloop.format_version"
_FROM_ONE_KEY = b"filterloop.counts_from_one"
_ROWS_AT_ONCE = 2048
_ROW_GROUP_BYTES = 128 << 20


def _require_known(version: int) -> int:
    if version > FORMAT_VERSION:
        raise BadInput(
            f"A newer filterloop wrote this store (format {version}; this one reads up to {FORMAT_VERSION}). "
            "Upgrade filterloop, or use another FILTERLOOP_HOME."
        )
    return version


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Document(Record):
    """A record that is a JSON file of its own."""

    format_version: int = FORMAT_VERSION

    @field_validator("format_version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        return _require_known(version)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1))


def write_table(path: Path, table: pa.Table, *, values_repeat: bool = True, from_one: str | None = None) -> None:
    """Looking for repeated values takes most of the time where there are few.

    The column `from_one` counts from 0 in the code, and from 1 in the file, which users open. The file notes this, and
    the readers below count it from 0 again. So they read files that lack the note as rightly as those that have it.
    """
    notes = {_VERSION_KEY: str(FORMAT_VERSION)} | ({_FROM_ONE_KEY: from_one} if from_one else {})
    with replacing(path) as temporary:
        stamped = _shifted(table, from_one, 1).replace_schema_metadata(notes)
        pq.write_table(stamped, temporary, use_dictionary=values_repeat)


@contextmanager
def writing_table(path: Path, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends a part to the table. The file does not depend on the parts' sizes."""
    held = [schema.empty_table()]
    stamped = schema.with_metadata({_VERSION_KEY: str(FORMAT_VERSION)})
    with replacing(path) as temporary, pq.ParquetWriter(temporary, stamped) as writer:

        def write(least_rows: int) -> None:
            while sum(map(len, held)) >= least_rows:
                table = pa.concat_tables(held)
                writer.write_table(table[:_ROWS_AT_ONCE].combine_chunks())
                held[:] = [table[_ROWS_AT_ONCE:]]

        def append(part: pa.Table) -> None:
            if len(part):
                held.append(part)
                write(_ROWS_AT_ONCE)

        yield append
        write(1)


def write_parts(path: Path, parts: Iterable[pa.Table], schema: pa.Schema) -> None:
    """Hold one row group at a time. A table that fits in one gives the same file as with `write_table`."""
    held, size = [schema.empty_table()], 0
    stamped = schema.with_metadata({_VERSION_KEY: str(FORMAT_VERSION)})
    with replacing(path) as temporary, pq.ParquetWriter(temporary, stamped) as writer:
        for part in parts:
            if size >= _ROW_GROUP_BYTES and len(part):
                writer.write_table(pa.concat_tables(held).combine_chunks())
                held, size = [], 0
            held.append(part)
            size += part.nbytes
        writer.write_table(pa.concat_tables(held).combine_chunks())


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]], schema: pa.Schema) -> None:
    write_table(path, pa.Table.from_pylist(list(rows), schema))


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    with pq.ParquetFile(path) as file:
        from_one = _counted_from_one(file)
        return _shifted(file.read(columns), from_one, -1)


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        from_one = _counted_from_one(file)
        yield from (_shifted(batch, from_one, -1) for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False))


def _counted_from_one(file: pq.ParquetFile) -> str | None:
    """Return the column that this file counts from 1. Raise if its format is too new."""
    notes = file.schema_arrow.metadata
    _require_known(int(notes[_VERSION_KEY]))
    return notes.get(_FROM_ONE_KEY, b"").decode() or None


def _shifted(rows: pa.Table | pa.RecordBatch, column: str | None, by: int) -> pa.Table | pa.RecordBatch:
    if column not in rows.column_names:
        return rows
    values = pc.add(rows[column], pa.scalar(by, rows[column].type))
    return rows.set_column(rows.column_names.index(column), column, values)

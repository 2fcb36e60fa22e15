"""Reads and copies the rows of parquet and Arrow files, a few at a time, since each may hold images or a video."""

import json
import mmap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from filterloop.data.formats.fields import Fields, column_name, is_plain, map_leaves
from filterloop.data.formats.layouts import ANSWER_COLUMNS, PROMPT_COLUMNS
from filterloop.data.io.rows import LARGEST_ROW, TOO_LARGE, Row, RowRef, missing_row, output_positions
from filterloop.data.io.text_files import open_seekable
from filterloop.errors import BadInput

Container = Literal["parquet", "arrow file", "arrow stream"]

SIGNATURES: dict[bytes, Container] = {b"PAR1": "parquet", b"ARROW1\0\0": "arrow file", b"\xff" * 4: "arrow stream"}
_END_OF_STREAM = b"\xff" * 4 + b"\0" * 4
_ROWS_AT_ONCE = 32
_READ_BYTES = 1 << 20

ROW_GROUP_BYTES = 64 << 20
_ROW_GROUP_ROWS = 16_384
_WRITERS = {"parquet": pq.ParquetWriter, "arrow file": pa.ipc.new_file, "arrow stream": pa.ipc.new_stream}


@dataclass(frozen=True)
class ColumnarFile:
    path: Path
    container: Container

    def rows(self) -> Iterator[Row]:
        with self._opened() as (schema, batches):
            features = encoded_columns(schema)
            rows = (row for batch in batches for row in _rows(_with_text(batch)))
            for number, row in enumerate(rows, 1):
                try:
                    if row is None:
                        raise ValueError(TOO_LARGE)
                    row |= {name: decoded(row[name], feature) for name, feature in features.items()}
                    yield Row(number, map_leaves(row, _plain))
                except (ValueError, RecursionError) as error:
                    yield Row(number, {}, str(error))

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._opened() as (_, batches):
            yield from batches

    def schema(self) -> pa.Schema:
        with self._opened() as (schema, _):
            return schema

    @contextmanager
    def _opened(self) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with open_seekable(self.path) as file:
            try:
                schema, batches = _read(file, self.container)
                if repeated := [name for name, uses in Counter(schema.names).items() if uses > 1]:
                    raise BadInput(f"{self.path}: two columns are named {repeated[0]!r}. Rename one.")
                yield schema, batches
            except OverflowError as error:
                raise BadInput(
                    f"{self.path} has a date or time that cannot be read ({error}). Check its unit."
                ) from None
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                kind = "parquet" if self.container == "parquet" else "Arrow"
                raise BadInput(
                    f"{self.path} is not a text file, and as {kind} it is cut short or damaged: {error}"
                ) from None


def copy_columnar_rows(
    files: Sequence[ColumnarFile], picks: Sequence[RowRef], spool: IO[bytes], target: IO[bytes], container: Container
) -> None:
    """The rows never leave Arrow, so each column keeps its type."""
    schema = common_schema([file.schema() for file in files])
    places = _spool_rows(files, picks, schema, spool)
    spool.flush()
    batches = list(pa.ipc.open_stream(pa.py_buffer(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ))))
    if container == "arrow file":  # This format allows only one dictionary for each column.
        batches = pa.Table.from_batches(batches, schema).unify_dictionaries().to_batches()
    at_once = max(1, min(_ROW_GROUP_ROWS, ROW_GROUP_BYTES * len(picks) // spool.tell()))
    with _WRITERS[container](target, schema) as writer:
        for start in range(0, len(places), at_once):
            # Arrow's `take` would first join all batches in memory.
            rows = [batches[batch].slice(row, 1) for batch, row in places[start : start + at_once]]
            writer.write_table(pa.Table.from_batches(rows, schema).combine_chunks())


def common_schema(schemas: Sequence[pa.Schema]) -> pa.Schema | None:
    """Return the union of the schemas, or None if a column's types differ. verl's text files lack `images`."""
    widest = max(schemas, key=len)
    if all(schema == widest for schema in schemas):
        return widest
    try:
        # The first schema gives the metadata, by which `datasets` tells an image from other bytes.
        return pa.unify_schemas([widest, *schemas])
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return None


def encoded_columns(schema: pa.Schema) -> dict[str, Any]:
    """Return the features of the JSON-encoded columns. Importing `datasets` to parse them would take seconds."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: features[name] for name in schema.names if _is_encoded(features.get(name))}
    except (LookupError, ValueError, TypeError, AttributeError):
        return {}


def decoded(value: Any, feature: Any) -> Any:
    """Raise ValueError for a value that its feature does not allow."""
    match feature, value:
        case {"_type": "Json"}, str():
            return json.loads(value)
        case (({"_type": str(), "feature": member} | [member]), list()):
            return [decoded(item, member) for item in value]
        case dict(), dict():
            return {name: decoded(item, feature.get(name)) for name, item in value.items()}
    return value


def _is_encoded(feature: Any) -> bool:
    if isinstance(feature, dict):
        return feature.get("_type") == "Json" or any(map(_is_encoded, feature.values()))
    return isinstance(feature, list) and any(map(_is_encoded, feature))


def _read(file: IO[bytes], container: Container) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if container == "parquet":
        parquet = pq.ParquetFile(file, buffer_size=_READ_BYTES, pre_buffer=False)
        return parquet.schema_arrow, parquet.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    # One batch may be the whole file, so it is mapped and not copied.
    content = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if container == "arrow file":
        reader = pa.ipc.open_file(content)
        return reader.schema, _sliced(map(reader.get_batch, range(reader.num_record_batches)))
    # Arrow takes a stream that stops between two batches for a whole one.
    if content[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
        raise pa.ArrowInvalid("the mark at the end of a stream is missing")
    reader = pa.ipc.open_stream(content)
    return reader.schema, _sliced(reader)


def _sliced(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and damaged ones would crash the process.
        yield from (batch.slice(start, _ROWS_AT_ONCE) for start in range(0, len(batch), _ROWS_AT_ONCE))


def _with_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Cast binary prompt and answer columns to text, since some programs store text as bytes."""
    for place, field in enumerate(batch.schema):
        if (
            field.type in (pa.binary(), pa.large_binary())
            and column_name(field.name) in PROMPT_COLUMNS | ANSWER_COLUMNS
        ):
            with suppress(pa.ArrowInvalid):
                batch = batch.set_column(place, field.name, batch[place].cast(pa.large_string()))
    return batch


def _rows(batch: pa.RecordBatch) -> Iterator[Fields | None]:
    """None stands for a row that is too large."""
    if batch.nbytes <= LARGEST_ROW:
        yield from batch.to_pylist()
        return
    single = (batch.slice(place, 1) for place in range(len(batch)))
    yield from (row.to_pylist()[0] if row.nbytes <= LARGEST_ROW else None for row in single)


def _plain(leaf: object) -> object:
    """Dates and decimals become text."""
    return leaf if is_plain(leaf) else str(leaf)


def _spool_rows(
    files: Sequence[ColumnarFile], picks: Sequence[RowRef], schema: pa.Schema, spool: IO[bytes]
) -> list[tuple[int, int]]:
    """Write the picked rows to the spool, and return each one's batch and its row in that batch."""
    places, spooled = [(0, 0)] * len(picks), 0
    with pa.ipc.new_stream(spool, schema) as writer:
        for place, file in enumerate(files):
            positions, first = output_positions(picks, place), 1
            for batch in file.batches():
                if wanted := [row for row in range(len(batch)) if first + row in positions]:
                    rows = pa.Table.from_batches([batch.slice(row, 1) for row in wanted])
                    whole = pa.concat_tables([schema.empty_table(), rows], promote_options="default")
                    [joined] = whole.combine_chunks().to_batches()
                    writer.write_batch(joined)
                    for kept, row in enumerate(wanted):
                        places[positions.pop(first + row)] = spooled, kept
                    spooled += 1
                first += len(batch)
            if positions:
                raise missing_row(file.path, positions)
    return places

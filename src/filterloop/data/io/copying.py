"""Copies chosen rows of data files, in any order, keeping their format and schema."""

import csv
import io
import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from filterloop.data.formats.builtin import with_difficulty
from filterloop.data.formats.fields import Fields
from filterloop.data.io.cells import guarded
from filterloop.data.io.columnar import ColumnarFile, Container, common_schema, copy_columnar_rows
from filterloop.data.io.data_files import DataFile
from filterloop.data.io.rows import RowRef, missing_row, output_positions
from filterloop.data.io.text_files import open_compressing, uncompressed_name
from filterloop.data.io.workbooks import copy_sheet_rows
from filterloop.errors import BadInput
from filterloop.faults import is_disk_full
from filterloop.files import replacing

_FORMATS = {
    **dict.fromkeys((".parquet", ".arrow", ".feather"), "parquet or Arrow"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    ".csv": "CSV",
    ".tsv": "TSV",
    ".xlsx": "an Excel workbook",
}


def copy_rows(files: Sequence[DataFile], picks: Sequence[RowRef], out: Path, *, guard_formulas: bool) -> int:
    """Return the number of cells that needed a guard. `out` is compressed if its name says so."""
    if difference := why_not_one_file(files):
        raise BadInput(f"{difference}, so their rows cannot be written to one file.")
    require_output(out, files)
    try:
        # The spool is beside the output, since the system's temporary folder may be in memory.
        with (
            replacing(out) as temporary,
            TemporaryFile(dir=out.parent) as spool,
            open_compressing(temporary, out.suffix) as target,
        ):
            if columnar := [file.columnar for file in files if file.columnar]:
                copy_columnar_rows(columnar, picks, spool, target, _container(columnar[0], out))
            elif sheets := [file.sheet for file in files if file.sheet]:
                copy_sheet_rows(sheets, picks, spool, target)
            elif files[0].kind == "table":
                return copy_table_rows(files, picks, spool, target, guard_formulas)
            else:
                copy_json_rows(files, picks, spool, target)
            return 0
    except OSError as error:
        if is_disk_full(error):
            raise
        raise BadInput(f"Cannot write {out}: {error.strerror or error}.") from None


def usual_suffix(file: DataFile) -> str:
    if file.sheet:
        return ".xlsx"
    if file.header:
        return ".tsv" if file.header.separator == "\t" else ".csv"
    return f".{file.kind}"


def why_not_one_file(files: Sequence[DataFile]) -> str | None:
    first = files[0]
    for file in files[1:]:
        kinds = {first.kind, file.kind}
        are_compatible = kinds in ({first.kind}, {"json", "jsonl"}, {"parquet", "arrow"})
        if not are_compatible or bool(first.sheet) != bool(file.sheet):
            return f"{first.path} and {file.path} differ in format"
        if first.header and file.header and set(first.header.names) != set(file.header.names):
            return f"{first.path} and {file.path} differ in their columns"
    if first.columnar and common_schema([file.columnar.schema() for file in files if file.columnar]) is None:
        return f"{', '.join(str(file.path) for file in files)} differ in the type of a column"
    return None


def require_output(out: Path, files: Sequence[DataFile]) -> None:
    require_replaceable(out, [file.path for file in files])
    # Under another format's name a file is misread, and a spreadsheet would cut it into cells that have no guard.
    suffix, usual = _suffix(out), usual_suffix(files[0])
    if suffix != _suffix(files[0].path) and _FORMATS.get(suffix, _FORMATS[usual]) != _FORMATS[usual]:
        raise BadInput(
            f"{out} gets the format of {files[0].path}, which is {_FORMATS[usual]}. End its name in {usual}."
        )


def require_replaceable(out: Path, inputs: Sequence[Path]) -> None:
    if not out.exists():
        return
    if not out.is_file():
        raise BadInput(f"Cannot write {out}: it is {'a folder' if out.is_dir() else 'not an ordinary file'}.")
    if any(file.exists() and out.samefile(file) for file in inputs):
        raise BadInput(f"{out} is a file that is read, and its rows would be lost. Name another.")


def _suffix(path: Path) -> str:
    return uncompressed_name(path).suffix


def _container(first: ColumnarFile, out: Path) -> Container:
    """Parquet and Arrow hold the same types, so the name may ask for either."""
    match _suffix(out):
        case ".parquet":
            return "parquet"
        case ".feather":
            return "arrow file"
        case ".arrow" if first.container == "parquet":
            return "arrow stream"
    return first.container


def copy_json_rows(files: Sequence[DataFile], picks: Sequence[RowRef], spool: IO[bytes], target: IO[bytes]) -> None:
    if files[0].kind == "jsonl":
        lines = _in_pick_order(
            files, picks, spool, lambda row, pick: json.dumps(with_difficulty(row, pick.score)) + "\n"
        )
        target.writelines(lines)
        return

    def member(row: Fields, pick: RowRef) -> str:
        return textwrap.indent(json.dumps(with_difficulty(row, pick.score), indent=4), " " * 4)

    target.write(b"[")
    for position, text in enumerate(_in_pick_order(files, picks, spool, member)):
        target.write((b",\n" if position else b"\n") + text)
    target.write(b"\n]\n")


def copy_table_rows(
    files: Sequence[DataFile], picks: Sequence[RowRef], spool: IO[bytes], target: IO[bytes], guard_formulas: bool
) -> int:
    """Return the number of cells that needed a guard."""
    header = files[0].header
    assert header
    names, guards = header.names, 0

    def line(cells: list[str]) -> str:
        nonlocal guards
        texts, written = list(map(guarded, cells)) if guard_formulas else cells, io.StringIO()
        guards += sum(map(str.__ne__, cells, texts))
        # Outside quotes, a space after the separator may be read as padding.
        is_padded = any(text.startswith(" ") for text in texts)
        style = partial(csv.writer, written, delimiter=header.separator, lineterminator="\n")
        style(quoting=csv.QUOTE_ALL if is_padded else csv.QUOTE_MINIMAL).writerow(texts)
        return written.getvalue()

    target.write(line(header.headings).encode())
    target.writelines(_in_pick_order(files, picks, spool, lambda row, pick: line([row[name] or "" for name in names])))
    return guards


def _in_pick_order(
    files: Sequence[DataFile], picks: Sequence[RowRef], spool: IO[bytes], text_of: Callable[[Fields, RowRef], str]
) -> Iterator[bytes]:
    extents = [(0, 0)] * len(picks)
    for place, file in enumerate(files):
        positions = output_positions(picks, place)
        for row in file.rows():
            if (position := positions.pop(row.number, None)) is not None:
                if row.problem:
                    raise BadInput(f"{file.path}, row {row.number}: {row.problem}.")
                extents[position] = spool.tell(), spool.write(text_of(row.fields, picks[position]).encode())
            if not positions:
                break
        if positions:
            raise missing_row(file.path, positions)
    for start, size in extents:
        spool.seek(start)
        yield spool.read(size)

"""Reading CSV and TSV files: finding the separator and the header, and cutting the rest into rows of text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from filterloop.data.formats.fields import column_name
from filterloop.data.io.cells import unguarded
from filterloop.data.io.rows import LARGEST_ROW, TOO_LARGE, Row
from filterloop.data.io.text_files import TextFile
from filterloop.errors import BadInput

_SEPARATORS = ",\t;|"
RECORDS_SEARCHED = 50
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_STRAY_QUOTE = 'text follows a closing quote; a quote within a quoted cell is written ""'
_MAYBE_MERGED = "join lines within quotes that could each be a row; if they are, save the file with quoting"


@dataclass(frozen=True)
class Header:
    separator: str
    line: int
    """The line at which the header starts, from 1."""
    cells: list[str]
    """The header's cells, as the file spells them."""

    @property
    def headings(self) -> list[str]:
        """The cells, without the empty ones that a spreadsheet leaves at the end."""
        headings = list(map(unguarded, self.cells))
        while not headings[-1].strip():
            headings.pop()
        return headings

    @property
    def names(self) -> list[str]:
        return [column_name(heading) or f"column_{place}" for place, heading in enumerate(self.headings, 1)]


def find_header(file: TextFile, head: list[str], prompt_columns: Collection[str]) -> Header | None:
    csv.field_size_limit(max(LARGEST_ROW, csv.field_size_limit()))
    # With one column nothing tells the separator, and the file's name decides.
    separators = "\t" + _SEPARATORS if ".tsv" in file.path.name.lower() else _SEPARATORS
    return best_header((_first_records(head, separator) for separator in separators), prompt_columns)


def best_header(readings: Iterable[Sequence[Header]], prompt_columns: Collection[str]) -> Header | None:
    """Return the first full row that names a prompt column, or else the first full row. A title is not full.

    Each reading is a table's first rows that are not empty, as one separator cuts them.
    """
    candidates = []
    for records in readings:
        widths = Counter(len(record.cells) for record in records)
        for record in records:
            names = [column_name(unguarded(cell)) for cell in record.cells if cell.strip()]
            names_a_prompt = any(name in prompt_columns for name in names)
            agreeing = widths[len(record.cells)] if len(names) > 1 else 0
            # A row is fuller than its header by one cell where pandas has written its index.
            fullness = len(names) + (not record.cells[0].strip())
            candidates.append(((names_a_prompt, agreeing, fullness), record))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _first_records(head: list[str], separator: str) -> list[Header]:
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    records, line = [], 1
    with suppress(csv.Error):
        for cells in islice(reader, RECORDS_SEARCHED):
            if any(map(str.strip, cells)):
                records.append(Header(separator, line, cells))
            line = reader.line_num + 1
    return records


def read_table_rows(file: TextFile, header: Header) -> Iterator[Row]:
    """A row's number is the line at which it starts. Each of its fields is text or None."""
    advice = f"put those that hold {header.separator!r} in quotes"
    return rows_of_records(file.path, header, islice(_records(file, header), 1, None), advice, file.remarks)


def rows_of_records(
    path: Path, header: Header, records: Iterable[tuple[int, list[str] | str]], advice: str, remarks: Counter[str]
) -> Iterator[Row]:
    """A record is its cells, or why it has none. `advice` is for a row with more cells than the header."""
    last = None
    for row in _rows(_column_names(path, header), header, records, advice):
        if last:
            yield last
        last = row
    if last and _is_of_totals(last):
        remarks[f"row of totals at the end of {path.name} was skipped"] += 1
    elif last:
        yield last


def _is_of_totals(row: Row) -> bool:
    label, *sums = [cell.strip() for cell in row.fields.values() if cell] or [""]
    return bool(_TOTAL.fullmatch(label) and sums) and not any(map(str.isalpha, "".join(sums)))


def _rows(
    names: list[str], header: Header, records: Iterable[tuple[int, list[str] | str]], advice: str
) -> Iterator[Row]:
    for number, cells in records:
        if isinstance(cells, str):
            yield Row(number, {}, cells)
        elif not any(map(str.strip, cells)) or _repeats(header, cells):
            continue
        elif any(map(str.strip, cells[len(names) :])):
            yield Row(number, {}, f"it has more cells than the header; {advice}")
        elif len(cells) < len(names):
            yield Row(number, {}, "it has fewer cells than the header")
        else:
            texts = (unguarded(cell) if cell.strip() else None for cell in cells)
            yield Row(number, dict(zip(names, texts, strict=False)))


def _repeats(header: Header, cells: list[str]) -> bool:
    """Files that were joined together have a header at each joint."""
    return cells[1:] == header.cells[1:] and cells[0].removeprefix("\ufeff").strip('"') == header.cells[0]


def _column_names(path: Path, header: Header) -> list[str]:
    names = header.names
    if repeated := next((name for name, uses in Counter(names).items() if uses > 1), None):
        raise BadInput(f"{path}, line {header.line}: two columns are named {repeated!r}. Rename one.")
    return names


def _records(file: TextFile, header: Header) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each record from the header on: its line, and its cells or the reason why it has none."""
    number, taken, lines = header.line, list[str](), file.lines()
    if titles := sum(bool(line and line.strip(f" \n{header.separator}")) for line in islice(lines, number - 1)):
        file.remarks[f"lines above the header of {file.path.name} were skipped"] += titles

    def noted_lines() -> Iterator[str]:
        size = 0
        for line in lines:
            size = len(line or "") + (size if taken else 0)
            if line is None or size > LARGEST_ROW:
                raise BadInput(f"{file.path}, line {number}: {TOO_LARGE}, or a quote in it is never closed.")
            taken.append(line)
            yield line

    reader = csv.reader(noted_lines(), delimiter=header.separator, skipinitialspace=True, strict=True)
    is_padded = False
    while True:
        try:
            cells = next(reader)
            if len(taken) > 1 and header.separator == "\t" and {line.count("\t") + 1 for line in taken} == {len(cells)}:
                file.remarks[f"rows of {file.path.name} {_MAYBE_MERGED}"] += 1
            if number == header.line:
                is_padded = _with_leading_spaces(cells, taken, header.separator) != cells
            yield number, cells if is_padded else _with_leading_spaces(cells, taken, header.separator)
        except StopIteration:
            return
        except csv.Error:
            if len(taken) > 1:  # The open quote may have swallowed other rows.
                raise BadInput(
                    f"{file.path}, line {number}: a quote that opens in this row is not closed at the end of a "
                    'cell. A quote within a quoted cell is written "".'
                ) from None
            # Many programs write TSV with no quoting at all.
            yield number, taken[0].removesuffix("\n").split("\t") if header.separator == "\t" else _STRAY_QUOTE
        number += len(taken)
        taken.clear()


def _with_leading_spaces(cells: list[str], lines: list[str], separator: str) -> list[str]:
    """Programs write indented text without quotes. Only a space before a quote is surely padding."""
    exact = next(csv.reader(lines, delimiter=separator))
    return exact if [cell.lstrip(" ") for cell in exact] == [cell.lstrip(" ") for cell in cells] else cells

"""Reads and copies the rows of Excel workbooks. A sheet's table follows the rules of a CSV file."""

import io
import re
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import islice, repeat
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from filterloop.data.io.rows import LARGEST_ROW, Row, RowRef, missing_row, output_positions
from filterloop.data.io.tables import RECORDS_SEARCHED, Header, best_header, rows_of_records
from filterloop.data.io.text_files import open_seekable
from filterloop.errors import BadInput

# Quoted text, escaped characters, padding, colours and locales say nothing of the number.
_DECORATION = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]')
_FRACTION = re.compile(r"[?#]/[?#\d]")

SIGNATURE = b"PK\x03\x04"
# openpyxl's streaming mode reports neither merged cells nor formulas beside their results.
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell\s+ref="([A-Z]+\d+:[A-Z]+\d+)"')
_FORMULA = re.compile(rb"<(?:\w+:)?f[\s/>]")
_NOT_COMPUTED = re.compile(rb'fullCalcOnLoad="(?:1|true)"')
_NO_RESULT = "is a formula without a result; open the file in a spreadsheet and save it"
_MAYBE_NO_DATE = "were read as dates, but a spreadsheet also makes one of a typed 1/2; if so, format the column as text"

# XML cannot hold control characters, so Excel spells them as _x001B_.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f]")
_NO_TIME = datetime(1980, 1, 1)


class Cell(NamedTuple):
    value: Any = None
    number_format: str = "General"
    problem: str | None = None
    """Why the cell's value cannot be trusted."""

    @property
    def text(self) -> str:
        match self.value:
            case None:
                return ""
            case str():
                return self.value
            case bool():
                return str(self.value).upper()
            case int() | float():
                return _number(self.value, self._code)
            case datetime() if self.value.time() != time():
                return self.value.isoformat(" ")
            case date():
                return self.value.isoformat()[:10]
        return _clock(self.value, self._code)

    @property
    def may_be_mistaken_for_a_date(self) -> bool:
        """A spreadsheet turns a typed 1/2 or 3-4 into a date, which it shows without the year or the day."""
        return isinstance(self.value, date) and not {"y", "d"} <= set(self._code)

    @property
    def _code(self) -> str:
        return _DECORATION.sub("", self.number_format.lower()).partition(";")[0]


@dataclass(frozen=True)
class Sheet:
    path: Path
    name: str
    header: Header
    others: list[str]
    """The names of the other sheets that are not empty."""

    @classmethod
    def of(cls, path: Path, prompt_columns: Collection[str]) -> Self:
        """Choose the one visible sheet with a prompt column, or else the only one that is not empty."""
        with _opened(path) as file:
            sheets = _load(file, data_only=True).worksheets
            found = {sheet.title: header for sheet in sheets if (header := _header(sheet, prompt_columns))}
        visible = [sheet.title for sheet in sheets if sheet.title in found and sheet.sheet_state == "visible"]
        fitting = [name for name in visible if set(found[name].names) & set(prompt_columns)] or visible
        if not fitting:
            raise BadInput(f"{path} has no visible sheet with anything in its first {RECORDS_SEARCHED} rows.")
        if len(fitting) > 1:
            raise BadInput(
                f"{path} has several sheets that may hold the rows: {', '.join(map(repr, fitting))}. "
                "Hide the others, or save each as a file of its own."
            )
        [name] = fitting
        return cls(path, name, found[name], [other for other in found if other != name])

    def rows(self, remarks: Counter[str]) -> Iterator[Row]:
        if self.others:
            names = ", ".join(map(repr, self.others))
            remarks[f"sheets of {self.path.name} were skipped ({names}), and {self.name!r} was read"] = len(self.others)
        return rows_of_records(self.path, self.header, self._records(remarks), "give each column a heading", remarks)

    def cells(self) -> Iterator[tuple[int, list[Cell]]]:
        """Yield each row with its number. A cell that is merged over several rows is in each of them."""
        from openpyxl.utils import range_boundaries

        with _opened(self.path) as file:
            sheet, archive = _load(file, data_only=True)[self.name], zipfile.ZipFile(file)
            source = archive.read(sheet._worksheet_path)
            merges, has_formulas = defaultdict(list), bool(_FORMULA.search(source))
            for left, top, _, bottom in (range_boundaries(span.decode()) for span in _MERGED.findall(source)):
                merges[top].append((left - 1, bottom))
            del source
            # Programs that compute nothing store 0 for each result, and ask the spreadsheet to compute it.
            books = (name for name in archive.namelist() if name.endswith("workbook.xml"))
            doubts_zeros = any(_NOT_COMPUTED.search(archive.read(name)) for name in books)
            formulas = _rows(_load(file, data_only=False)[self.name]) if has_formulas else repeat(())
            merged: dict[int, tuple[Cell, int]] = {}
            for number, (stored, typed) in enumerate(zip(_rows(sheet), formulas, strict=False), 1):
                cells = [*map(_cell, stored), *[Cell()] * (len(self.header.cells) - len(stored))]
                for place, cell in enumerate(typed):
                    if cell.data_type == "f" and _lacks_result(stored[place], doubts_zeros=doubts_zeros):
                        cells[place] = Cell(problem=f"its cell {cell.coordinate} {_NO_RESULT}")
                if number > self.header.line:
                    merged |= {
                        place: (cells[place], end) for place, end in merges.get(number, ()) if place < len(cells)
                    }
                is_filled = any(cell.value is not None for cell in cells)
                for place, (cell, end) in merged.items():
                    if is_filled and number <= end and place < len(cells):
                        cells[place] = cell
                yield number, cells

    def _records(self, remarks: Counter[str]) -> Iterator[tuple[int, list[str] | str]]:
        for number, cells in self.cells():
            texts = [cell.text for cell in cells]
            if number < self.header.line and any(map(str.strip, texts)):
                remarks[f"lines above the header of {self.path.name} were skipped"] += 1
            if number > self.header.line:
                for name, cell in zip(self.header.names, cells, strict=False):
                    if cell.may_be_mistaken_for_a_date:
                        remarks[f"cells under {name!r} in {self.path.name} {_MAYBE_NO_DATE}"] += 1
                yield number, next((cell.problem for cell in cells if cell.problem), texts)


def copy_sheet_rows(sheets: Sequence[Sheet], picks: Sequence[RowRef], spool: IO[bytes], target: IO[bytes]) -> None:
    """Each cell keeps its value and number format, and text never becomes a formula."""
    import openpyxl
    from openpyxl.writer.excel import ExcelWriter

    header = sheets[0].header
    rows = [[Cell(text) for text in header.cells[: len(header.names)]], *_picked(sheets, picks)]
    book = openpyxl.Workbook(write_only=True)
    page = book.create_sheet(sheets[0].name)
    for row in rows:
        page.append([_written(page, cell) for cell in row])
    # Neither the workbook nor the archive's members get a time, so that equal rows give equal files.
    book.properties.created = book.properties.modified = _NO_TIME
    ExcelWriter(book, zipfile.ZipFile(spool, "w")).save()
    with zipfile.ZipFile(spool) as dated, zipfile.ZipFile(content := io.BytesIO(), "w") as undated:
        for name in dated.namelist():
            undated.writestr(zipfile.ZipInfo(name), dated.read(name), zipfile.ZIP_DEFLATED)
    target.write(content.getvalue())


def _number(value: float, code: str) -> str:
    """Format a number by the cell's format code, but never round it to the displayed decimals."""
    # Spreadsheets keep 15 digits, so 0.1 + 0.2 is 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if "%" in code:
        return f"{(number * 100).normalize():f}%"
    if _FRACTION.search(code) and abs((fraction := Fraction(number).limit_denominator(9999)) - value) < 1e-12:
        return str(fraction)
    return f"{number:f}".zfill(len(code) if set(code) == {"0"} else 0)


def _clock(value: time | timedelta, code: str) -> str:
    if isinstance(value, time):
        value = datetime.combine(date.min, value) - datetime.min
    minutes, seconds = divmod(abs(value).total_seconds(), 60)
    hours, minutes = divmod(int(minutes), 60)
    sign = "-" if value < timedelta() else ""
    end = f":{seconds:06.3f}".rstrip("0").removesuffix(".") if seconds or "s" in code else ""
    if "am/pm" in code:
        return f"{(hours - 1) % 12 + 1}:{minutes:02}{end} {'AM' if hours < 12 else 'PM'}"
    if "h" not in code and end:
        return f"{sign}{hours * 60 + minutes}{end}"
    return f"{sign}{hours:0{2 if 'hh' in code else 1}}:{minutes:02}{end}"


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with open_seekable(path) as file:
        try:
            parts = zipfile.ZipFile(file).infolist()
            if not any(part.filename.startswith("xl/") and part.filename.endswith("workbook.xml") for part in parts):
                raise BadInput(
                    f"{path} is a zip archive, and no .xlsx workbook. Unpack an archive. Save a spreadsheet as CSV "
                    "or .xlsx."
                )
            # All of a workbook's text is held in memory.
            if sum(part.file_size for part in parts) > LARGEST_ROW:
                raise BadInput(f"{path} is larger than {LARGEST_ROW >> 20} MiB when unzipped. Save it as CSV.")
            yield file
        except BadInput:
            raise
        except Exception as error:  # zip, XML and each kind of cell have errors of their own
            raise BadInput(
                f"{path} is not a text file, and as an .xlsx workbook it is cut short or damaged: {error}. "
                "Save a spreadsheet as CSV or .xlsx."
            ) from None


def _load(file: IO[bytes], *, data_only: bool) -> Any:
    import openpyxl  # The import is slow, and other formats do not need it.

    # openpyxl warns of styles and extensions that it would lose in saving.
    warnings.filterwarnings("ignore", module=r"openpyxl\.")
    return openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some programs state a wrong size, and the rows beyond it would be lost.
    yield from sheet.iter_rows()


def _header(sheet: Any, prompt_columns: Collection[str]) -> Header | None:
    rows = [[_cell(cell).text for cell in row] for row in islice(_rows(sheet), RECORDS_SEARCHED)]
    width = max(map(len, rows), default=0)
    records = [Header(",", number, row + [""] * (width - len(row))) for number, row in enumerate(rows, 1)]
    return best_header([[record for record in records if any(map(str.strip, record.cells))]], prompt_columns)


def _cell(stored: Any) -> Cell:
    if (value := stored.value) is None:
        return Cell()
    if stored.data_type == "e":
        return Cell(problem=f"its cell {stored.coordinate} holds the error {value}")
    if isinstance(value, str) and ("_x" in value or "\r" in value):
        from openpyxl.utils.escape import unescape

        # Excel stores a carriage return as _x000D_. Line ends become those of text files.
        value = re.sub("\r\n?", "\n", unescape(value))
    return Cell(value, stored.number_format)


def _lacks_result(stored: Any, *, doubts_zeros: bool) -> bool:
    """A result that is empty text has a type, and no value."""
    return bool(stored.data_type != "str" if stored.value is None else doubts_zeros and stored.value == 0)


def _picked(sheets: Sequence[Sheet], picks: Sequence[RowRef]) -> list[list[Cell]]:
    """Return the picked rows, with their columns in the order of the first sheet."""
    rows: list[list[Cell]] = [[] for _ in picks]
    for place, sheet in enumerate(sheets):
        positions, order = output_positions(picks, place), list(map(sheet.header.names.index, sheets[0].header.names))
        for number, cells in sheet.cells():
            if number in positions:
                if problem := next((cell.problem for cell in cells if cell.problem), None):
                    raise BadInput(f"{sheet.path}, row {number}: {problem}.")
                rows[positions.pop(number)] = [cells[column] for column in order]
        if positions:
            raise missing_row(sheet.path, positions)
    return rows


def _written(page: Any, cell: Cell) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if isinstance(cell.value, str):
        written = WriteOnlyCell(page, _CONTROL.sub(lambda found: f"_x{ord(found[0]):04X}_", cell.value))
        # openpyxl would store =A1 as a formula. The prefix keeps it text when someone edits the cell.
        written.quotePrefix, written.data_type = written.data_type != "s", "s"
    else:
        written = WriteOnlyCell(page, cell.value)
    written.number_format = cell.number_format
    return written

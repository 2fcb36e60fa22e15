"""Reads the rows of any data file. The format is detected from the content, and the name only breaks ties."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from filterloop.data.formats.layouts import PROMPT_COLUMNS
from filterloop.data.io import columnar, workbooks
from filterloop.data.io.columnar import ColumnarFile
from filterloop.data.io.json_files import is_json, is_json_list, read_json_rows
from filterloop.data.io.rows import Row
from filterloop.data.io.tables import Header, find_header, read_table_rows
from filterloop.data.io.text_files import TextFile, open_decompressed, uncompressed_name
from filterloop.data.io.workbooks import Sheet
from filterloop.errors import BadInput

Kind = Literal["parquet", "arrow", "json", "jsonl", "table"]

_START_BYTES = 1024


class DataFile:
    def __init__(self, path: Path, mapped_columns: Collection[str] = ()) -> None:
        self.path = path
        self.kind: Kind = "table"
        self.header: Header | None = None
        self.columnar: ColumnarFile | None = None
        self.sheet: Sheet | None = None
        self._remarks: Counter[str] = Counter()
        prompt_columns = {*PROMPT_COLUMNS, *mapped_columns}
        with open_decompressed(path) as file:
            start = file.read(_START_BYTES)
        if container := next((name for mark, name in columnar.SIGNATURES.items() if start.startswith(mark)), None):
            self.columnar = ColumnarFile(path, container)
            self.kind = "parquet" if container == "parquet" else "arrow"
        elif start.startswith(workbooks.SIGNATURE):
            self.sheet = Sheet.of(path, prompt_columns)
            self.header = self.sheet.header
        else:
            self._text = TextFile.of(path)
            _require_text(self._text, start)
            self._head = self._text.head()
            if _is_table(path, self._head):
                self.header = find_header(self._text, self._head, prompt_columns)
            self.kind = "table" if self.header else "json" if is_json_list(self._head) else "jsonl"

    @property
    def warnings(self) -> list[str]:
        """The assumptions that the last call of `rows` had to make."""
        return [f"{count} {remark}." for remark, count in self._remarks.items()]

    def rows(self, remarks: Counter[str] | None = None) -> Iterator[Row]:
        """A table's cells come as text, for `read_cells` to convert. `remarks` counts the assumptions made."""
        self._remarks = remarks = Counter() if remarks is None else remarks
        if self.columnar:
            return self.columnar.rows()
        if self.sheet:
            return self.sheet.rows(remarks)
        text = replace(self._text, remarks=remarks)
        return read_table_rows(text, self.header) if self.header else read_json_rows(text, self._head)


def _require_text(file: TextFile, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"{file.path} only points to a file in Git LFS. Fetch that with `git lfs pull`.")
    if b"\0" in start and not file.is_wide:
        raise BadInput(
            f"{file.path} is not a text file: it holds a NUL byte. Data must be parquet, Arrow, JSON, JSON Lines, "
            "CSV, TSV or .xlsx. Save a spreadsheet as CSV or .xlsx without a password, and unpack an archive."
        )


def _is_table(path: Path, head: list[str]) -> bool:
    lines = [line.strip() for line in head if line.strip()]
    suffix = uncompressed_name(path).suffix
    if not lines or suffix in (".json", ".jsonl", ".ndjson"):
        return False
    if suffix in (".csv", ".tsv"):
        # A title in quotes, or a year, is JSON too.
        is_a_structure = lines[0].startswith(("{", "[")) and is_json(lines[0])
        return not (lines[0] == "[" or lines[0].startswith(('{"', '[{"')) or is_a_structure)
    return not any(line.startswith(("{", "[")) for line in lines)

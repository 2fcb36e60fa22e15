"""The rows of any data file. Its content tells its kind, and its name only settles doubts."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

from filterloop.data.fields import PROMPT_KEYS
from filterloop.data.json_files import is_json, is_json_list, read_json_rows
from filterloop.data.parquet import is_parquet, read_parquet_rows
from filterloop.data.rows import Row
from filterloop.data.tables import Header, find_header, read_table_rows
from filterloop.data.text_files import TextFile
from filterloop.errors import BadInput

Kind = Literal["parquet", "json", "jsonl", "table"]


class DataFile:
    def __init__(self, path: Path, mapped_columns: Collection[str] = ()) -> None:
        self._text = TextFile(path)
        self._head: list[str] = []
        self.path = path
        self.kind: Kind = "parquet"
        self.header: Header | None = None
        if is_parquet(path):
            return
        self._head = self._text.head()
        if self._head and self._head[0].startswith("version https://git-lfs"):
            raise BadInput(f"{path} only points to a file in Git LFS. Fetch that with `git lfs pull`.")
        if _is_table(path, self._head):
            self.header = find_header(self._text, self._head, {*PROMPT_KEYS, "sentence", *mapped_columns})
        self.kind = "table" if self.header else "json" if is_json_list(self._head) else "jsonl"

    def rows(self, remarks: Counter[str] | None = None) -> Iterator[Row]:
        """A table's cells are text, which `read_cells` gives its meaning. `remarks` counts what had to be assumed."""
        if self.kind == "parquet":
            return read_parquet_rows(self.path)
        text = self._text if remarks is None else TextFile(self.path, remarks)
        return read_table_rows(text, self.header) if self.header else read_json_rows(text, self._head)


def _is_table(path: Path, head: list[str]) -> bool:
    lines = [line.strip() for line in head if line.strip()]
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not lines or suffix in (".json", ".jsonl", ".ndjson"):
        return False
    if suffix in (".csv", ".tsv"):
        # A title in quotes, or a year, is JSON too.
        is_a_structure = lines[0].startswith(("{", "[")) and is_json(lines[0])
        return not (lines[0] == "[" or lines[0].startswith(('{"', '[{"')) or is_a_structure)
    return not any(line.startswith(("{", "[")) for line in lines)

"""Records on disk. Each file carries a format version, and none is pickled."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict, field_validator

from filterloop.errors import BadInput
from filterloop.files import replacing, write_text

FORMAT_VERSION = 1
_VERSION_KEY = b"filterloop.format_version"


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


def write_table(path: Path, table: pa.Table, *, values_repeat: bool = True) -> None:
    """Looking for repeated values takes most of the time where there are few."""
    with replacing(path) as temporary:
        stamped = table.replace_schema_metadata({_VERSION_KEY: str(FORMAT_VERSION)})
        pq.write_table(stamped, temporary, use_dictionary=values_repeat)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]], schema: pa.Schema) -> None:
    write_table(path, pa.Table.from_pylist(list(rows), schema))


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    with pq.ParquetFile(path) as file:
        _require_known(int(file.schema_arrow.metadata[_VERSION_KEY]))
        return file.read(columns)

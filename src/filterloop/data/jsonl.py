"""Reading JSON Lines files, and JSON lists, however they were saved."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filterloop.errors import BadInput

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Row:
    number: int
    fields: dict[str, Any]
    problem: str | None = None


def read_rows(path: Path) -> Iterator[Row]:
    """Every row of the file. One that cannot be parsed comes with its problem, so that it is not lost silently."""
    text = read_text(path)
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith("[") and error.msg != "Extra data":
            raise BadInput(f"{path}, line {error.lineno}: this JSON list is malformed: {error.msg}.") from None
    except (ValueError, RecursionError):
        pass
    else:
        yield from (
            _row(number, value) for number, value in enumerate(whole if isinstance(whole, list) else [whole], 1)
        )
        return
    # Not splitlines(), which also breaks at characters that JSON strings may hold.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        # Files that were joined together carry a byte-order mark at each joint.
        if line := line.strip().removeprefix("\ufeff"):
            try:
                yield _row(number, json.loads(line))
            except (ValueError, RecursionError) as error:
                yield Row(number, {}, f"not valid JSON ({getattr(error, 'msg', error)})")


def _row(number: int, value: object) -> Row:
    return Row(number, value) if isinstance(value, dict) else Row(number, {}, "not a JSON object")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"Cannot read {path}: {error}") from None
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:1024]:
        raise BadInput(f"{path} is not a text file. Data must be parquet, or JSON Lines or a JSON list in UTF-8.")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not {error.encoding.upper()} text. Save it as UTF-8.") from None

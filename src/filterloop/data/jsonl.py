"""Reading JSON Lines files, and JSON lists, however they were saved."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Generator, Iterable, Iterator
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
    lines = _lines(path)
    first = next((line for line in lines if line.strip()), "")
    lines.close()
    if first.lstrip().startswith("{") and not any(row.problem for row in _line_rows([first])):
        # JSON Lines are never held whole, since each may have a video in it.
        yield from _line_rows(_lines(path))
        return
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
    yield from _line_rows(_lines(path))


def _line_rows(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        # Files that were joined together carry a byte-order mark at each joint.
        if line := line.strip().removeprefix("\ufeff"):
            try:
                yield _row(number, json.loads(line))
            except (ValueError, RecursionError) as error:
                yield Row(number, {}, f"not valid JSON ({getattr(error, 'msg', error)})")


def _row(number: int, value: object) -> Row:
    return Row(number, value) if isinstance(value, dict) else Row(number, {}, "not a JSON object")


def read_text(path: Path) -> str:
    return "".join(_lines(path))


def _lines(path: Path) -> Generator[str, None, None]:
    try:
        with path.open("rb") as stored:
            file = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
            start = file.read(1024)
            file.seek(0)
            encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), "utf-8-sig")
            if encoding == "utf-8-sig" and b"\0" in start:
                raise BadInput(
                    f"{path} is not a text file. Data must be parquet, or JSON Lines or a JSON list in UTF-8."
                )
            number, text = 0, io.TextIOWrapper(file, encoding)
            try:
                for line in text:
                    number += 1
                    yield line
            except UnicodeDecodeError as error:
                number += 1 + error.object.count(b"\n", 0, error.start)
                raise BadInput(
                    f"{path}, line {number}: this is not {error.encoding.upper()} text. Save it as UTF-8."
                ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"Cannot read {path}: {error}") from None

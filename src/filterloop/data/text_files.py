"""The text of a data file, however it was saved, and never more of it at once than one row may have."""

import codecs
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from filterloop.data.rows import LARGEST_ROW
from filterloop.errors import BadInput

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PIECE_CHARACTERS = 1 << 20
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
# Accents come in ones and twos. Whole words of such bytes are another script, in an encoding of its own.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xa1-\xff]{4}")


@contextmanager
def open_unzipped(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as stored:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=stored)) if stored.peek(2).startswith(b"\x1f\x8b") else stored
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"Cannot read {path}: {error}") from None


@dataclass(frozen=True)
class TextFile:
    path: Path
    remarks: Counter[str] = field(default_factory=Counter)
    """Counts what was assumed in reading it. Each reads as a sentence after its count."""

    def head(self, characters: int = _PIECE_CHARACTERS) -> list[str]:
        """Its first lines, by which its kind is told. The last may be cut short."""
        lines, size = [], 0
        with closing(TextFile(self.path).pieces()) as pieces:
            while size < characters and (piece := next(pieces, "")):
                lines.append(piece)
                size += len(piece)
        return lines

    def lines(self) -> Iterator[str | None]:
        """None stands for a line that is longer than any row may be."""
        held: list[str] = []
        size = 0
        for piece in self.pieces():
            if size <= LARGEST_ROW:
                held.append(piece)
                size += len(piece)
                if size > LARGEST_ROW:
                    held = []
                    yield None
            if piece.endswith("\n"):
                if held:
                    yield "".join(held)
                held, size = [], 0
        if held:
            yield "".join(held)

    def pieces(self) -> Generator[str, None, None]:
        """Its lines, with long ones in several pieces."""
        with open_unzipped(self.path) as file:
            start = file.read(1024)
            file.seek(0)
            if encoding := next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None):
                try:
                    yield from _pieces(io.TextIOWrapper(file, encoding))
                except UnicodeDecodeError:
                    raise BadInput(f"{self.path} is cut short or damaged as {encoding.upper()} text.") from None
            elif b"\0" in start:
                raise BadInput(
                    f"{self.path} is not a text file: it holds a NUL byte. Data must be parquet, JSON, JSON Lines, "
                    "CSV or TSV. Save a spreadsheet as CSV, and text as UTF-8."
                )
            else:
                text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
                yield from self._in_one_encoding(_pieces(text), is_utf8=start.startswith(codecs.BOM_UTF8))

    def _in_one_encoding(self, pieces: Iterator[str], *, is_utf8: bool) -> Iterator[str]:
        """The first line beyond ASCII decides between UTF-8 and Windows-1252."""
        number, first_in_windows_1252 = 1, None
        for piece in pieces:
            if not piece.isascii():
                if _NOT_UTF8.search(piece):
                    first_in_windows_1252 = first_in_windows_1252 or number
                    piece = self._as_windows_1252(piece, number)
                else:
                    is_utf8 = True
                if is_utf8 and first_in_windows_1252:
                    raise BadInput(
                        f"{self.path}, line {first_in_windows_1252}: this is not UTF-8 text, though other parts of "
                        "the file are. Save all of it as UTF-8."
                    )
            number += piece.endswith("\n")
            yield piece

    def _as_windows_1252(self, piece: str, number: int) -> str:
        content = piece.encode(errors="surrogateescape")
        if _NOT_WESTERN.search(content) or not _NOT_UTF8.sub("", piece).isascii():
            raise BadInput(f"{self.path}, line {number}: this is not UTF-8 or Windows-1252 text. Save it as UTF-8.")
        self.remarks[f"lines of {self.path.name} are not UTF-8, and were read as Windows-1252"] += 1
        return content.decode("cp1252")


def _pieces(text: IO[str]) -> Iterator[str]:
    return iter(lambda: text.readline(_PIECE_CHARACTERS), "")

"""Opens data files in any supported compression and encoding, and holds at most one row's worth of their text."""

import bz2
import gzip
import importlib
import io
import lzma
import re
import shutil
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import filterfalse, islice, takewhile
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple, Self

from filterloop.data.io.rows import LARGEST_ROW
from filterloop.errors import BadInput
from filterloop.faults import is_disk_full

_PIECE_CHARACTERS = 1 << 20
_SAMPLE_BLOCKS, _BLOCK_BYTES = 64, 256
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
# Windows-1252 takes nearly any bytes. Text in another script comes out as long runs of accents.
_NOT_WESTERN = re.compile("[^\\x00-\\x7f\xa0]{4}")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    remarks: Counter[str] = field(default_factory=Counter)
    """Counts the assumptions made in reading the file. Each key completes a sentence that starts with its count."""

    @classmethod
    def of(cls, path: Path) -> Self:
        import chardet  # Most commands read no data file, and need not import it.

        # ASCII blocks do not reveal the encoding, and may fill gigabytes before the first accent.
        with open_decompressed(path) as file:
            blocks = filterfalse(bytes.isascii, iter(lambda: file.read(_BLOCK_BYTES), b""))
            sample = b"".join(islice(blocks, _SAMPLE_BLOCKS))
        return cls(path, str(chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]))

    @property
    def is_wide(self) -> bool:
        return self.encoding in ("utf-16", "utf-32")

    def head(self, characters: int = _PIECE_CHARACTERS) -> list[str]:
        """Return the first lines, from which the format is detected. The last may be cut short."""
        lines, size = [], 0
        with closing(replace(self, remarks=Counter()).pieces()) as pieces:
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
        """Yield the lines, with long ones in several pieces."""
        try:
            for piece in self._decoded(self.encoding, "strict"):
                if self.encoding == "cp1252" and not piece.isascii():
                    if _NOT_WESTERN.search(piece):
                        raise self._refusal("this is not UTF-8 or Windows-1252 text")
                    # In a file that mixes encodings, the UTF-8 parts would be garbled without an error.
                    if not piece.encode("cp1252").decode(errors="ignore").isascii():
                        raise self._refusal("this is not UTF-8 text, though other parts of the file are")
                    self.remarks[f"lines of {self.path.name} are not UTF-8, and were read as Windows-1252"] += 1
                yield piece
        except UnicodeError:
            if self.is_wide:
                raise BadInput(f"{self.path} is cut short or damaged as {self.encoding.upper()} text.") from None
            raise self._refusal(
                "this is not UTF-8 or Windows-1252 text, or the file mixes encodings or is cut short"
            ) from None

    def _decoded(self, encoding: str, errors: str) -> Iterator[str]:
        with open_decompressed(self.path) as file, io.TextIOWrapper(file, encoding, errors) as text:
            yield from iter(lambda: text.readline(_PIECE_CHARACTERS), "")

    def _refusal(self, cause: str) -> BadInput:
        """Name the first line that is not UTF-8."""
        before = takewhile(lambda piece: not _ESCAPED_BYTE.search(piece), self._decoded("utf-8", "surrogateescape"))
        line = 1 + sum(piece.endswith("\n") for piece in before)
        return BadInput(f"{self.path}, line {line}: {cause}. Save all of it as UTF-8.")


def uncompressed_name(path: PurePath) -> PurePath:
    """Return the lower-case name without a compression suffix: `rows.csv` for `Rows.CSV.gz`."""
    name = PurePath(path.name.lower())
    return name.with_suffix("") if name.suffix in _CODECS else name


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    faults: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
    try:
        with path.open("rb") as stored:
            if (codec := _codec_of(stored.peek())) is _CODECS[".zst"]:
                faults += (_zstd().ZstdError,)
            yield codec.reader(stored) if codec else stored
    except faults as error:
        if isinstance(error, OSError) and is_disk_full(error):
            raise
        # Only the system's errors have a number.
        cause = "" if getattr(error, "errno", None) else ", which is cut short or damaged"
        raise BadInput(f"Cannot read {path}{cause}: {error}") from None


@contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """Decompress to a temporary file, since seeking backwards in a compressed stream restarts it."""
    with open_decompressed(path) as file, path.open("rb") as stored:
        if not _codec_of(stored.peek()):
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


@contextmanager
def open_compressing(path: Path, suffix: str) -> Iterator[IO[bytes]]:
    """A suffix that names no compression gives a plain file."""
    codec = _CODECS.get(suffix.lower())
    with path.open("wb") as file, codec.writer(file) if codec else file as target:
        yield target


def _zstd() -> Any:
    """Import zstd on demand, since intake runs in the trainer's environment, which seldom has the backport."""
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


class _Codec(NamedTuple):
    signature: bytes
    """A pattern for a file's first bytes."""
    reader: Callable[[IO[bytes]], Any]
    writer: Callable[[IO[bytes]], Any]


_CODECS = {
    # The header gets no name or time, so that equal rows give equal files.
    ".gz": _Codec(rb"\x1f\x8b", gzip.open, lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0)),
    ".bz2": _Codec(rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open, lambda file: bz2.open(file, "wb")),  # noqa: SIM115
    ".xz": _Codec(rb"\xfd7zXZ\x00", lzma.open, lambda file: lzma.open(file, "wb")),  # noqa: SIM115
    # pzstd begins with a frame that readers skip.
    ".zst": _Codec(
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda file: _zstd().open(file),
        lambda file: _zstd().open(file, "wb"),
    ),
}


def _codec_of(start: bytes) -> _Codec | None:
    return next((codec for codec in _CODECS.values() if re.match(codec.signature, start)), None)

"""File helpers. Writes are atomic, so that a reader never sees half a file."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        flush(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def is_partial(path: Path) -> bool:
    """Whether the path is a temporary file of `replacing`."""
    return bool(_PARTIAL.fullmatch(path.name))


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty temporary folder, which becomes `path` if the block succeeds and `path` has no files.

    Its name is fixed, so that what a killed attempt has left goes with the next.
    """
    remove(temporary := path.with_name(f".{path.name}.partial"))
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for file in filter(Path.is_file, temporary.rglob("*")):
            flush(file)
        temporary.rename(path)
    finally:
        remove(temporary)


def flush(file: Path) -> None:
    with file.open("rb") as written:
        os.fsync(written.fileno())


def remove_partial(folder: Path) -> None:
    """Remove what killed writers have left in a folder."""
    for path in sorted(folder.rglob(".*.partial")):
        remove(path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    with replacing(Path(target)) as temporary:
        try:
            os.link(source, temporary)
        except OSError:
            shutil.copy2(source, temporary)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def expand_home(path: str | Path) -> Path:
    """As in a shell, `~name` stays if there is no such user. Path's own method raises, without naming the path."""
    return Path(os.path.expanduser(path))  # noqa: PTH111

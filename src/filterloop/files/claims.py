"""Keeping a folder from being removed while any process may still read from it."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TextIO


@cache
def claim_until_exit(folder: Path) -> TextIO:
    """Claim the folder, after any removal that is under way. The cache keeps the lock's file open."""
    file = _lock_file(folder)
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


@contextmanager
def if_unclaimed(folder: Path) -> Iterator[bool]:
    """Yield whether the folder is unclaimed. If so, nobody can claim it until the block ends."""
    with _lock_file(folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def was_ever_claimed(folder: Path) -> bool:
    return _lock_path(folder).exists()


def _lock_file(folder: Path) -> TextIO:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return _lock_path(folder).open("a+", encoding="utf-8")


def _lock_path(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")

"""Digests of values and of files."""

import hashlib
import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filterloop.files import write_text
from filterloop.files.mounts import mount_of, mount_of_device


class _Note(NamedTuple):
    digest: str
    ctime: str
    links: str


def canonical_json(value: object) -> str:
    """Equal values give the same text, whatever the order of their keys."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def digest_of(value: object) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()


def file_digest(path: Path, notes: Path | None = None, remember_from_bytes: int = 0) -> str:
    """With a folder of notes, a file of that size or more is read again only when its size or times change."""
    status = path.stat()
    if notes is None or status.st_size < remember_from_bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    note, ctime, links = _note(status, notes), str(status.st_ctime_ns), str(status.st_nlink)
    noted = _read_note(note)
    # A copy that keeps size and time still moves the inode's time. So does a new hard link, which changes no byte.
    is_current = noted and (noted.ctime == ctime or noted.links != links)
    digest = noted.digest if noted and is_current else file_digest(path)
    if noted != (digest, ctime, links):
        with suppress(OSError):  # a note only saves time
            write_text(note, f"{digest} {ctime} {links}")
    return digest


def refresh_digest(path: Path, notes: Path) -> None:
    """Read a file again whose digest is remembered, so that the next answer is that of its bytes."""
    note = _note(path.stat(), notes)
    if (noted := _read_note(note)) and noted.digest != file_digest(path):
        note.unlink(missing_ok=True)


def _note(status: os.stat_result, notes: Path) -> Path:
    """A note is named by inode and not by path, so that renaming a folder does not make us read its files again."""
    return notes / f"{_file_system_name(status.st_dev, notes)}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}.2"


def _read_note(note: Path) -> _Note | None:
    try:
        return _Note(*note.read_text("utf-8").split())
    except (OSError, ValueError, TypeError):
        return None


def _file_system_name(device: int, notes: Path) -> str:
    """Return a name on which all readers of these notes agree. Device numbers differ from host to host."""
    if (mount := mount_of_device(device)).has_shared_inodes:
        return digest_of(mount.source)[:16]
    return f"{socket.gethostname()}-{device}" if mount_of(notes).is_network else str(device)


def remembered(note: Path, find_out: Callable[[], str]) -> str:
    """A note only saves time, so it is no fault if it cannot be read or written."""
    with suppress(OSError):
        return note.read_text("utf-8")
    text = find_out()
    with suppress(OSError):
        write_text(note, text)
    return text

"""Digests of values and of files."""

import hashlib
import json
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filterloop.files import write_text
from filterloop.files.mounts import mount_of, mount_of_device


def canonical_json(value: object) -> str:
    """The same text for equal values, whatever the order of their keys."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def digest_of(value: object) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()


def file_digest(path: Path, notes: Path | None = None, remember_from_bytes: int = 0) -> str:
    """With a folder of notes, a file of that size or more is read again only when its size or time changes."""
    status = path.stat()
    if notes is None or status.st_size < remember_from_bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    # By inode, not path, so that a rename does not make us read the file again.
    note = notes / f"{_file_system_name(status.st_dev, notes)}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"
    return remembered(note, lambda: file_digest(path))


def _file_system_name(device: int, notes: Path) -> str:
    """The same for all who read these notes. A device's number is not: each host gives out its own."""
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

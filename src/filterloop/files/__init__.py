"""Writing files so that a reader never sees half of one."""

import hashlib
import json
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filterloop.files.mounts import mount_of, mount_of_device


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


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Likewise an empty folder. Its name is fixed, so that what a killed attempt has left goes with the next."""
    remove(temporary := path.with_name(f".{path.name}.partial"))
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for file in filter(Path.is_file, temporary.rglob("*")):
            flush(file)
        remove(path)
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
    if path.is_dir():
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


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested values under dotted names."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value

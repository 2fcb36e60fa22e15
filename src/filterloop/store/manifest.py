"""The list of a stage's files, written last, by which a damaged output is told from a whole one."""

from pathlib import Path

from pydantic import ValidationError

from filterloop.records.stored import Document, Record
from filterloop.store.digests import Digests

_NAME = "manifest.json"


class Entry(Record):
    size: int
    sha256: str


class Manifest(Document):
    files: dict[str, Entry]


def write_manifest(folder: Path, digests: Digests) -> None:
    files = {
        file.relative_to(folder).as_posix(): Entry(size=file.stat().st_size, sha256=digests.file(file))
        for file in sorted(folder.rglob("*"))
        if file.is_file()
    }
    Manifest(files=files).write(folder / _NAME)


def find_damage(folder: Path, digests: Digests) -> str | None:
    try:
        manifest = Manifest.read(folder / _NAME)
    except (OSError, ValidationError):
        return "its manifest is missing or unreadable"
    for name, entry in manifest.files.items():
        file = folder / name
        if not file.is_file():
            return f"{name} is missing"
        if file.stat().st_size != entry.size or digests.file(file) != entry.sha256:
            return f"{name} has changed"
    return None

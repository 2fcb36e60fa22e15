"""The list of a stage's files, written last, by which a damaged output is told from a whole one."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from pydantic import Field, ValidationError

from filterloop.files import remove_partial
from filterloop.records.stored import Document, Record
from filterloop.store.home import STAGE_FOLDER

_NAME = "manifest.json"
# What NFS makes of a file that is removed while it is open. It goes by itself.
_NFS_REMNANT = re.compile(r"\.nfs[0-9a-f]+")


class Digests(Protocol):
    def file(self, path: Path) -> str: ...


class Entry(Record):
    size: int
    sha256: str


class Manifest(Document):
    files: dict[str, Entry]
    freed: list[str] = Field([])
    """The files that `gc` has removed, whose absence is not damage."""


def write_manifest(folder: Path, digests: Digests) -> None:
    remove_partial(folder)
    files = {
        file.relative_to(folder).as_posix(): Entry(size=file.stat().st_size, sha256=digests.file(file))
        for file in sorted(folder.rglob("*"))
        if file.is_file() and file != folder / _NAME and not _NFS_REMNANT.fullmatch(file.name)
    }
    Manifest(files=files).write(folder / _NAME)


def find_damage(folder: Path, digests: Digests) -> str | None:
    try:
        manifest = Manifest.read(folder / _NAME)
    except (OSError, ValidationError):
        return "its manifest is missing or unreadable"
    for name, entry in manifest.files.items():
        if (folder / name).is_file():
            if digests.file(folder / name) != entry.sha256:
                return f"{name} has changed"
        elif name not in manifest.freed:
            return f"{name} is missing"
    return None


def find_damage_in(folder: Path, part: Path, digests: Digests, suffixes: Collection[str]) -> str | None:
    """Check one file or subfolder of a stage. An added file with one of the `suffixes` is damage too."""
    try:
        manifest = Manifest.read(folder / _NAME)
    except (OSError, ValidationError):
        return "its manifest is missing or unreadable"
    listed = {folder / name: entry for name, entry in manifest.files.items() if (folder / name).is_relative_to(part)}
    present = {part} if part.is_file() else {file for file in part.rglob("*") if file.suffix in suffixes}
    for file in sorted({*listed, *present}):
        name = file.relative_to(folder)
        if file not in listed:
            return f"{name} has been added"
        if not file.is_file():
            return f"{name} is missing"
        if digests.file(file) != listed[file].sha256:
            return f"{name} has changed"
    return None


def stage_holding(path: Path) -> Path | None:
    """The published stage that a path lies in, in this store or in another."""
    stages = (folder for folder in path.parents if folder.parent.name == "stages")
    return next((folder for folder in stages if STAGE_FOLDER.fullmatch(folder.name)), None)


def recorded_digest(file: Path) -> str:
    """The digest of a published file, also after it has been freed."""
    folder = next(parent for parent in file.parents if (parent / _NAME).is_file())
    return Manifest.read(folder / _NAME).files[file.relative_to(folder).as_posix()].sha256


def listed_files(folder: Path, pattern: str) -> list[Path]:
    """The stage's own files that match. What a user has added, or moved away behind a link, is not among them."""
    if not (matches := sorted(folder.glob(pattern))):
        return []
    try:
        listed = Manifest.read(folder / _NAME).files
    except (OSError, ValidationError):
        return []
    names = (file.relative_to(folder) for file in matches)
    real = folder.resolve()
    return [folder / name for name in names if name.as_posix() in listed and (real / name).resolve() == real / name]


def freed_files(folder: Path) -> dict[Path, str]:
    """Return the digest of each freed file that has not been put back."""
    manifest = Manifest.read(folder / _NAME)
    gone = (name for name in manifest.freed if name in manifest.files and not (folder / name).exists())
    return {folder / name: manifest.files[name].sha256 for name in gone}


def free(folder: Path, names: Collection[str]) -> None:
    """Remove some files of a published stage, which still counts as whole."""
    manifest = Manifest.read(folder / _NAME)
    freed = sorted({*manifest.freed, *names})
    manifest.model_copy(update={"freed": freed}).write(folder / _NAME)
    for name in names:
        (folder / name).unlink(missing_ok=True)

"""A disk cache of decoded frames and media metadata. Any entry may be lost, and several processes share it."""

import os
import re
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock

from filterloop.config.schema import RolloutSpec
from filterloop.files import is_partial, replacing, write_text
from filterloop.files.hashing import digest_of, file_digest, remembered
from filterloop.records.media import MediaAccess

Arrays = Mapping[str, Any]

_REMEMBER_FROM_BYTES = 256 << 10
_DISK_BLOCK_BYTES = 4096
_ENTRY = re.compile(r"[0-9a-f]{64}\.npz")
# Eviction lists every file, so it frees more than is needed.
_SHARE_LEFT_AFTER_MAKING_ROOM = 0.9


@dataclass(frozen=True)
class MediaCache:
    folder: Path | None
    """Without a folder, nothing is cached."""
    limit_bytes: float = 0

    @classmethod
    def of(cls, config: RolloutSpec, access: MediaAccess) -> Self:
        return cls(access.cache, config.media.cache_gb * 1e9)

    def digest(self, file: Path) -> str | None:
        """Return None unless the path is a readable file."""
        # Unlike Path's method, this does not raise for a name that no file could have.
        if not (os.path.isfile(file) and os.access(file, os.R_OK)):  # noqa: PTH113
            return None
        return file_digest(file, self.folder and self.folder / "digests", _REMEMBER_FROM_BYTES)

    def note(self, key: object, make: Callable[[], str]) -> str:
        """Cache a short text that is slow to compute. Notes are never evicted."""
        return remembered(self.folder / "notes" / digest_of(key), make) if self.folder else make()

    def holds(self, key: object) -> bool:
        """Whether `arrays` would find this key in the cache now."""
        return (file := self._file(key)) is not None and os.access(file, os.R_OK)

    def arrays(self, key: object, make: Callable[[], Arrays]) -> Arrays:
        if (file := self._file(key)) is None:
            return make()
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), file.open("rb") as stored:
            found = dict(np.load(stored))
            with suppress(OSError):  # the cache may be read-only
                os.utime(file)
            return found
        made = make()
        size = sum(np.asarray(array).nbytes for array in made.values()) + _DISK_BLOCK_BYTES
        # A full disk is no reason to lose frames that are already decoded.
        with suppress(OSError):
            if self._reserve(file.parent, size):
                with replacing(file) as temporary, temporary.open("wb") as output:
                    np.savez(output, **made)
        return made

    def _file(self, key: object) -> Path | None:
        return self.folder and self.folder / "frames" / f"{digest_of(key)}.npz"

    def _reserve(self, folder: Path, size: int) -> bool:
        """The tally is raised before a file is written, so a crash can only make it too high."""
        if size > self.limit_bytes:
            return False
        folder.mkdir(parents=True, exist_ok=True)
        tally = folder.with_suffix(".bytes")
        with FileLock(folder.with_suffix(".lock")):
            used = int(tally.read_text()) if tally.exists() else self.limit_bytes
            if used + size > self.limit_bytes:
                used = _evict_down_to(folder, _SHARE_LEFT_AFTER_MAKING_ROOM * self.limit_bytes - size)
            write_text(tally, str(int(used + size)))
        return True


def _evict_down_to(folder: Path, size: float) -> int:
    """Return the bytes that are left. The user's own files in the folder are neither counted nor deleted."""
    entries = []
    for file in (entry for entry in folder.iterdir() if _ENTRY.fullmatch(entry.name) or is_partial(entry)):
        with suppress(FileNotFoundError):
            entries.append((file.stat().st_mtime_ns, file.stat().st_size, file))
    used = sum(length for _, length, _ in entries)
    for _, length, file in sorted(entries):
        if used <= size:
            break
        file.unlink(missing_ok=True)
        used -= length
    return used

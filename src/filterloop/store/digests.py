"""Content digests. Those of large files are remembered, so that each is read once."""

import hashlib
from pathlib import Path

from filterloop.errors import BadInput
from filterloop.files import canonical_json, write_text
from filterloop.records.checkpoints import Checkpoint

# Smaller files are always read, so that even an edit within one tick of the clock is seen.
_REMEMBER_FROM_BYTES = 8 << 20
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".txt", ".model", ".jinja", ".tiktoken", ".py")


def digest_of(value: object) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()


class Digests:
    def __init__(self, memory: Path) -> None:
        self._memory = memory

    def file(self, path: Path) -> str:
        try:
            status = path.stat()
            if status.st_size < _REMEMBER_FROM_BYTES:
                return _read_and_hash(path)
            # By inode, not path, so that publishing by rename does not make us read a checkpoint again.
            note = self._memory / f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"
            if not note.exists():
                write_text(note, _read_and_hash(path))
            return note.read_text()
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}.") from None

    def model(self, folder: Path) -> str:
        files = [file for file in folder.iterdir() if file.suffix in _MODEL_SUFFIXES and file.is_file()]
        return digest_of({file.name: self.file(file) for file in files})

    def weights(self, checkpoint: Checkpoint) -> str:
        model = self.model(checkpoint.model)
        return digest_of([model, self.model(checkpoint.adapter)]) if checkpoint.adapter else model


def _read_and_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

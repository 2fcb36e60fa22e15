"""Content digests. Those of large files are remembered, so that each is read once."""

import time
from contextlib import suppress
from pathlib import Path

from filterloop.errors import BadInput, InputChanged
from filterloop.files.hashing import digest_of, file_digest
from filterloop.records.checkpoints import Checkpoint, Critic
from filterloop.store.adapters import ADAPTER_CONFIG, portable_settings
from filterloop.store.gc.freed import freed_digests
from filterloop.store.home import Home

# Smaller files are always read, so that even an edit within one tick of the clock is seen.
_REMEMBER_FROM_BYTES = 8 << 20
_POLL_SECONDS = 1
MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".txt", ".model", ".jinja", ".tiktoken", ".py")


class Digests:
    """One run's file digests. Raises InputChanged if a user's file changes, so that no run mixes two versions."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._first_seen: dict[Path, str] = {}
        self._last_seen_at: dict[Path, float] = {}
        self._watched: list[Path] = []
        self.model_folders: set[Path] = set()

    def file(self, path: Path) -> str:
        now = time.time()
        try:
            digest = self._digest(path)
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
        if self._home.holds(path):
            return digest
        if self._first_seen.setdefault(path, digest) != digest:
            changed = InputChanged(
                f"{path} was edited during the run. `filterloop resume` computes again what depends on it; with "
                "--from-round N it keeps the rounds before N. Or undo the edit and resume, from the last progress "
                "that was kept before it."
            )
            changed.unchanged_until = self._last_seen_at[path]
            raise changed
        self._last_seen_at[path] = now
        return digest

    def watch_files_seen_so_far(self) -> None:
        self._watched = list(self._first_seen)

    def require_watched_files_unchanged(self) -> None:
        for path in self._watched:
            if time.time() - self._last_seen_at[path] >= _POLL_SECONDS:
                with suppress(BadInput):  # some editors remove a file as they save it
                    self.file(path)

    def model(self, folder: Path) -> str:
        self.model_folders.add(folder)
        files = [file for file in folder.iterdir() if file.suffix in MODEL_SUFFIXES and file.is_file()]
        return digest_of({file.name: self.file(file) for file in files} | freed_digests(folder))

    def weights(self, checkpoint: Checkpoint | Critic) -> str:
        model = self.model(checkpoint.model)
        return digest_of([model, self.model(checkpoint.adapter)]) if checkpoint.adapter else model

    def _digest(self, path: Path) -> str:
        if path.name == ADAPTER_CONFIG:
            with suppress(ValueError):
                return digest_of(portable_settings(path))
        return file_digest(path, self._home.folder / "digests", _REMEMBER_FROM_BYTES)

"""The folder that holds everything filterloop stores."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from filterloop.errors import BadInput


@dataclass(frozen=True)
class Home:
    folder: Path

    @classmethod
    def locate(cls) -> Self:
        return cls(Path(os.environ.get("FILTERLOOP_HOME") or ".filterloop").expanduser().resolve())

    def subfolder(self, name: str) -> Path:
        path = self.folder / name
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(
                f"Cannot create {path}: {error.strerror}. Set FILTERLOOP_HOME to a writable folder."
            ) from None
        return path

    def lock(self, name: str) -> Path:
        return self.subfolder("locks") / f"{name}.lock"

    def is_locked(self, name: str) -> bool:
        with suppress(Timeout), FileLock(self.lock(name), blocking=False):
            return False
        return True

    def holds(self, path: Path) -> bool:
        return any(path.is_relative_to(self.folder / name) for name in ("stages", "work"))

    @property
    def media_cache(self) -> Path:
        return self.folder / "media"

    @property
    def database(self) -> Path:
        return self.folder / "mlflow" / "mlflow.db"

    @property
    def artifacts(self) -> Path:
        return self.folder / "mlflow" / "artifacts"

    @property
    def own_tracking_uri(self) -> str:
        self.subfolder("mlflow")
        return f"sqlite:///{self.database}"

    @property
    def tracking_uri(self) -> str:
        return os.environ.get("MLFLOW_TRACKING_URI") or self.own_tracking_uri

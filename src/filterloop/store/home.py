"""The folder that holds everything filterloop stores."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from filterloop.errors import BadInput
from filterloop.files import expand_home

STAGE_FOLDER = re.compile(r"[a-z_]+-[0-9a-f]{16}(-[0-9a-f]{8}(\.fetched)?)?")
"""A stage folder's name has the stage and its key, and once it is published also its MLflow run."""


@dataclass(frozen=True)
class Home:
    folder: Path

    @classmethod
    def locate(cls) -> Self:
        return cls(expand_home(os.environ.get("FILTERLOOP_HOME") or ".filterloop").resolve())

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
        """Whether the path is in a stage's folder. The user's own files may lie beside those folders."""
        return bool(STAGE_FOLDER.fullmatch(self.entry_holding(path) or ""))

    def through_links(self, path: Path) -> Path:
        """Return the store's own spelling of a path that leads into a stage, and any other path as it is."""
        if self.holds(path):
            return path
        real, stages = path.resolve(), self.folder / "stages"
        return stages / real.relative_to(stages.resolve()) if real.is_relative_to(stages.resolve()) else path

    def entry_holding(self, path: Path) -> str | None:
        """The name of whatever lies directly in stages/ or work/ and holds the path."""
        for parent in (self.folder / "stages", self.folder / "work"):
            if path.is_relative_to(parent):
                return next(iter(path.relative_to(parent).parts), None)
        return None

    @property
    def latest_start(self) -> Path:
        """Each run rewrites this file as it starts, so that `gc` need not keep reading every run's record."""
        return self.folder / "locks" / "latest-start"

    @property
    def media_cache(self) -> Path:
        return self.folder / "media"

    @property
    def downloads(self) -> Path:
        return self.folder / "downloads"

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

    @property
    def is_tracked_by_server(self) -> bool:
        return self.tracking_uri.startswith(("http", "databricks"))

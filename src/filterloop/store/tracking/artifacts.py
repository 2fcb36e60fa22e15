"""A stage's files as the artifacts of its MLflow run: hard links, uploads, or references to a shared folder."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from filterloop.config.operation import StoreConfig
from filterloop.files import link_or_copy
from filterloop.records.stored import Document
from filterloop.store.digests import Digests

if TYPE_CHECKING:
    from filterloop.store.tracking.mlflow import Tracking

_REFERENCES = "references.json"


class _References(Document):
    shared_folder: Path
    files: dict[str, str]
    """For each file of the stage that was not uploaded, its name in that folder."""


class Artifacts:
    def __init__(self, tracking: "Tracking", settings: StoreConfig, digests: Digests) -> None:
        self._tracking = tracking
        self._shared = Path(settings.shared_folder) if settings.shared_folder else None
        self._upload_limit_bytes = settings.upload_limit_mb * 1e6
        self._digests = digests

    def attach(self, run_id: str, folder: Path) -> None:
        if local := self._tracking.local_artifacts(run_id):
            _link_tree(folder, local)
            return
        referenced = {}
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            name = file.relative_to(folder)
            if self._shared and file.stat().st_size > self._upload_limit_bytes:
                referenced[name.as_posix()] = self._digests.file(file) + file.suffix
                link_or_copy(file, self._shared / referenced[name.as_posix()])
            else:
                self._tracking.upload(run_id, file, name.parent)
        if self._shared and referenced:
            with tempfile.TemporaryDirectory() as scratch:
                _References(shared_folder=self._shared, files=referenced).write(Path(scratch, _REFERENCES))
                self._tracking.upload(run_id, Path(scratch, _REFERENCES), Path())

    def fetch(self, run_id: str, folder: Path) -> None:
        """Fetch the files that are available. The caller checks them against the manifest."""
        folder.mkdir(parents=True)
        if local := self._tracking.local_artifacts(run_id):
            if local.is_dir():
                _link_tree(local, folder)
            return
        self._tracking.download(run_id, folder)
        with suppress(FileNotFoundError, ValidationError):
            references = _References.read(folder / _REFERENCES)
            (folder / _REFERENCES).unlink()
            for name, stored in references.files.items():
                if (folder / name).resolve().is_relative_to(folder):
                    # This machine may have the folder under another name.
                    link_or_copy((self._shared or references.shared_folder) / Path(stored).name, folder / name)


def _link_tree(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    for file in filter(Path.is_file, source.rglob("*")):
        link_or_copy(file, target / file.relative_to(source))

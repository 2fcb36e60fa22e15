"""Stage outputs: found by key through MLflow, built in a work folder, published by rename, and never changed."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from filterloop.files import write_text
from filterloop.records.jobs import JobFolder
from filterloop.records.stored import FORMAT_VERSION
from filterloop.store.digests import Digests, digest_of
from filterloop.store.home import Home
from filterloop.store.manifest import find_damage, write_manifest
from filterloop.store.tracking import Tracking


@dataclass(frozen=True)
class Key:
    stage: str
    version: int
    inputs: Mapping[str, Any]

    @property
    def digest(self) -> str:
        return digest_of(vars(self))


@dataclass(frozen=True)
class Workspace:
    """Where a stage is computed. It outlasts a failure, so that its logs can be read and its chunks reused."""

    folder: Path
    mlflow_run: str

    @property
    def output(self) -> Path:
        return self.folder / "output"

    def job(self, name: str) -> JobFolder:
        return JobFolder(self.output / "jobs" / name)


@dataclass(frozen=True)
class Published:
    folder: Path
    mlflow_run: str


class StageCache:
    def __init__(self, home: Home, tracking: Tracking, digests: Digests, say: Callable[[str], None]) -> None:
        self._home = home
        self._tracking = tracking
        self._digests = digests
        self._say = say

    @contextmanager
    def reserved(self, key: Key) -> Iterator[None]:
        """Keep other runs from computing the same stage. The lock ends with its process."""
        lock = FileLock(self._home.lock(key.digest[:32]))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            self._say(f"Waiting for another run, which is computing the same {key.stage} stage.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def find(self, key: Key) -> Published | None:
        for run_id in self._tracking.finished_with_key(key.digest):
            folder = self._published_folder(key, run_id)
            if damage := find_damage(folder, self._digests):
                fetched = self._work_folder(key) / "fetched"
                shutil.rmtree(fetched, ignore_errors=True)
                self._tracking.fetch(run_id, fetched)
                if find_damage(fetched, self._digests):
                    self._say(f"The stored {key.stage} stage in {folder} is not used: {damage}.")
                    shutil.rmtree(fetched)
                    continue
                shutil.rmtree(folder, ignore_errors=True)
                fetched.rename(folder)
                shutil.rmtree(self._work_folder(key))
            return Published(folder, run_id)
        return None

    def compute(self, key: Key, title: str, loop: str, build: Callable[[Workspace], None]) -> Published:
        run_id = self._tracking.start_stage(title, key.digest, key.inputs, loop)
        workspace = Workspace(self._work_folder(key), run_id)
        try:
            shutil.rmtree(workspace.output, ignore_errors=True)
            described = {"format_version": FORMAT_VERSION, **vars(key)}
            write_text(workspace.output / "key.json", json.dumps(described, indent=1, sort_keys=True))
            build(workspace)
            write_manifest(workspace.output, self._digests)
            folder = workspace.output.rename(self._published_folder(key, run_id))
            self._tracking.attach(run_id, folder)
        except BaseException:
            self._tracking.end(run_id, succeeded=False)
            raise
        self._tracking.end(run_id, succeeded=True)
        shutil.rmtree(workspace.folder)
        return Published(folder, run_id)

    def _work_folder(self, key: Key) -> Path:
        return self._home.subfolder("work") / f"{key.stage}-{key.digest[:16]}"

    def _published_folder(self, key: Key, run_id: str) -> Path:
        # With the run in its name, computing a key again never overwrites what an earlier loop points to.
        return self._home.subfolder("stages") / f"{key.stage}-{key.digest[:16]}-{run_id[:8]}"

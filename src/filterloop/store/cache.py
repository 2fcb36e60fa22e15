"""Stage outputs: found by key through MLflow, built in a work folder, published by rename, and never changed."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from filelock import FileLock, Timeout

from filterloop.config.operation import StoreConfig
from filterloop.errors import FilterloopError, InputChanged, StopRequested
from filterloop.files import write_text
from filterloop.files.hashing import digest_of
from filterloop.records.jobs import JobFolder
from filterloop.records.stored import FORMAT_VERSION
from filterloop.store.digests import Digests
from filterloop.store.file_systems import require_locks
from filterloop.store.home import Home
from filterloop.store.manifest import find_damage, write_manifest
from filterloop.store.tracking.artifacts import Artifacts

if TYPE_CHECKING:
    from filterloop.store.tracking.mlflow import Tracking

KEY_FILE = "key.json"
_FILE_TIME_SLACK_SECONDS = 2


@dataclass(frozen=True)
class Key:
    stage: str
    version: int
    inputs: Mapping[str, Any]

    @classmethod
    def read(cls, stage_folder: Path) -> Self:
        stored = json.loads((stage_folder / KEY_FILE).read_bytes())
        return cls(stored["stage"], stored["version"], stored["inputs"])

    @property
    def digest(self) -> str:
        return digest_of(vars(self))

    @property
    def name(self) -> str:
        """The name of the stage's work folder and lock."""
        return f"{self.stage}-{self.digest[:16]}"


@dataclass(frozen=True)
class Workspace:
    """Where a stage is computed. It outlasts a failure, so that the next attempt goes on from what is there."""

    folder: Path
    mlflow_run: str

    @property
    def output(self) -> Path:
        return self.folder / "output"

    def job(self, name: str) -> JobFolder:
        """Return a new job folder, so that the logs of earlier attempts are kept."""
        return next(job for job in self._attempts(name) if not job.folder.exists())

    def latest_job(self, name: str) -> JobFolder | None:
        return next(reversed(list(takewhile(lambda job: job.folder.exists(), self._attempts(name)))), None)

    def _attempts(self, name: str) -> Iterator[JobFolder]:
        return (JobFolder(self.output / "jobs" / (f"{name}.{n}" if n > 1 else name)) for n in count(1))

    def discard_files_since(self, moment: float) -> None:
        """Remove the files written since `moment`, except the jobs' logs and the key."""
        for file in filter(Path.is_file, sorted(self.folder.rglob("*"))):
            is_record = file.is_relative_to(self.output / "jobs") or file.name == KEY_FILE
            if not is_record and file.stat().st_mtime >= moment - _FILE_TIME_SLACK_SECONDS:
                file.unlink()


@dataclass(frozen=True)
class Published:
    folder: Path
    mlflow_run: str


class StageCache:
    def __init__(
        self, home: Home, settings: StoreConfig, tracking: "Tracking", digests: Digests, say: Callable[[str], None]
    ) -> None:
        if settings.shared_folder:
            require_locks(Path(settings.shared_folder), "store.shared_folder")
        self._home = home
        self._settings = settings
        self._tracking = tracking
        self._artifacts = Artifacts(tracking, settings, digests)
        self._digests = digests
        self._say = say

    @contextmanager
    def reserved(self, key: Key, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Keep other runs from computing the same stage, and `gc` from removing it. A lock ends with its process."""
        files = [self._home.lock(key.name)]
        if self._settings.shared_folder:
            files.append(Path(self._settings.shared_folder, "shared-locks", files[0].name))
        with ExitStack() as held:
            for lock in map(FileLock, files):
                for attempt in count():
                    with suppress(Timeout):
                        held.enter_context(lock.acquire(timeout=0.5))
                        break
                    if attempt == 0:
                        self._say(f"Waiting for another run, which is at the same {key.stage} stage.")
                    while_waiting()
            yield

    def find(self, key: Key, since: float = 0, is_current: Callable[[Path], bool] = bool) -> Published | None:
        """Find a result whose computing began at `since` or later, and whose folder passes `is_current`."""
        for run_id, has_finished in self._tracking.runs_with_key(key.digest, since):
            published = Published(self._published_folder(key, run_id), run_id)
            if has_finished:
                if not (damage := self.restore(published)):
                    if is_current(published.folder):
                        return published
                elif published.folder.exists():
                    self._say(f"The stored {key.stage} stage in {published.folder} is not used: {damage}.")
            elif not find_damage(published.folder, self._digests) and is_current(published.folder):
                # Its run ended between publishing it and telling MLflow.
                return self._record(key, published)
        return None

    def restore(self, published: Published) -> str | None:
        """Fetch a stage from MLflow unless it is here and whole. Return what is wrong if that does not help."""
        if not (damage := find_damage(published.folder, self._digests)):
            return None
        fetched = self._home.subfolder("work") / f"{published.folder.name}.fetched"
        shutil.rmtree(fetched, ignore_errors=True)
        try:
            self._artifacts.fetch(published.mlflow_run, fetched)
            if find_damage(fetched, self._digests):
                return damage
            shutil.rmtree(published.folder, ignore_errors=True)
            fetched.rename(published.folder)
            return None
        finally:
            shutil.rmtree(fetched, ignore_errors=True)

    def compute(self, key: Key, title: str, loop: str, build: Callable[[Workspace], None]) -> Published:
        run_id = self._tracking.start_stage(title, key.digest, key.inputs, loop)
        workspace = Workspace(self.work_folder(key), run_id)
        try:
            described = {"format_version": FORMAT_VERSION, **vars(key)}
            write_text(workspace.output / KEY_FILE, json.dumps(described, indent=1, sort_keys=True))
            build(workspace)
            write_manifest(workspace.output, self._digests)
            return self._record(key, Published(workspace.output.rename(self._published_folder(key, run_id)), run_id))
        except Exception as error:
            if isinstance(error, InputChanged):
                workspace.discard_files_since(error.unchanged_until)
            with suppress(FilterloopError):
                self._tracking.end(run_id, "KILLED" if isinstance(error, StopRequested) else "FAILED")
            raise

    def work_folder(self, key: Key) -> Path:
        return self._home.subfolder("work") / key.name

    def unfinished_output(self, key: Key) -> Path:
        return Workspace(self.work_folder(key), mlflow_run="").output

    def discard_progress(self, key: Key) -> None:
        shutil.rmtree(self.work_folder(key), ignore_errors=True)

    def _record(self, key: Key, published: Published) -> Published:
        self._artifacts.attach(published.mlflow_run, published.folder)
        self._tracking.end(published.mlflow_run, "FINISHED")
        self.discard_progress(key)
        return published

    def _published_folder(self, key: Key, run_id: str) -> Path:
        # With the run in its name, computing a key again never overwrites what an earlier loop points to.
        return self._home.subfolder("stages") / f"{key.name}-{run_id[:8]}"

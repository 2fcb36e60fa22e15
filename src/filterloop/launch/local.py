"""Running jobs on this machine."""

import hashlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filterloop
from filterloop.launch.processes import Process
from filterloop.privacy import LOOPBACK_ONLY, NO_USAGE_REPORTS
from filterloop.records.jobs import JobFolder


@dataclass(frozen=True)
class Resources:
    python: str | None = None
    processes: int = 1
    gpus: Sequence[str] = ()
    threads: int | None = None
    """Per process."""


class LocalHandle:
    def __init__(self, processes: list[Process]) -> None:
        self._processes = processes

    def poll(self) -> int | None:
        """None while the job runs; then 0, or the status of a process that failed."""
        statuses = [process.poll() for process in self._processes]
        return next((status for status in statuses if status), None if None in statuses else 0)

    def cancel(self) -> None:
        for process in self._processes:
            process.ask_to_end()
        for process in self._processes:
            process.end()


class LocalLauncher:
    def __init__(self, links: Path) -> None:
        """`links` is a folder in which this package can be offered to other interpreters."""
        self._links = links

    def submit(self, job: JobFolder, resources: Resources) -> LocalHandle:
        command, environment = self.invocation(resources.python, "filterloop.workers")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(resources.gpus)
        if resources.threads:
            environment.setdefault("OMP_NUM_THREADS", str(resources.threads))
        count = str(resources.processes)
        ranks = [
            {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            for rank in range(resources.processes)
        ]
        # A lone worker must not take itself for a rank of whatever started us.
        environment = {name: value for name, value in environment.items() if name not in ranks[0]}
        return LocalHandle(
            [
                Process([*command, str(job.job)], environment | (rank if len(ranks) > 1 else {}), job.log)
                for rank in ranks
            ]
        )

    def invocation(self, python: str | None, module: str) -> tuple[list[str], dict[str, str]]:
        """The command and environment that run one of our modules."""
        defaults = {
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            # Matrix products then give the same floats with any number of threads, and so of shards.
            "MKL_CBWR": "AUTO,STRICT",
        }
        environment = defaults | NO_USAGE_REPORTS | LOOPBACK_ONLY | dict(os.environ)
        if python:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [self._own_code(), os.environ.get("PYTHONPATH")]))
        # -P: a folder called kernels or tasks in the working directory must not shadow a library.
        return [python or sys.executable, "-P", "-m", module], environment

    def _own_code(self) -> str:
        """A folder that holds only filterloop, so that another interpreter runs this version with its own libraries."""
        package = Path(filterloop.__file__).parent
        folder = self._links / hashlib.sha256(bytes(package)).hexdigest()[:12]
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / "filterloop").symlink_to(package)
        return str(folder)

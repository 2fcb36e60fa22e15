"""Running jobs on this machine."""

import hashlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filterloop
from filterloop.launch.forking import ForkedProcess, ForkServer
from filterloop.launch.processes import Process
from filterloop.privacy import LOOPBACK_ONLY, NO_USAGE_REPORTS
from filterloop.records.jobs import JobFolder

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Resources:
    python: str | None = None
    processes: int = 1
    gpus: Sequence[str] = ()
    threads: int | None = None
    """Per process."""


class LocalHandle:
    def __init__(self, processes: list[Process | ForkedProcess]) -> None:
        self._processes = processes

    def poll(self) -> int | None:
        """None while the job runs; then 0, or the status of a process that failed."""
        statuses = [process.poll() for process in self._processes]
        # The highest is a signal or a full disk, if there was one. The other ranks then only failed for want of it.
        return max(filter(None, statuses), key=abs, default=None if None in statuses else 0)

    def cancel(self) -> None:
        for process in self._processes:
            process.ask_to_end()
        for process in self._processes:
            process.end()


class LocalLauncher:
    def __init__(self, links: Path) -> None:
        """`links` is a folder in which this package can be offered to other interpreters."""
        self._links = links
        self._fork_servers: dict[str | None, ForkServer] = {}

    def submit(self, job: JobFolder, resources: Resources, grace_seconds: float) -> LocalHandle:
        count = resources.processes
        shared = {"CUDA_VISIBLE_DEVICES": ",".join(resources.gpus)}
        if resources.threads:
            shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(resources.threads)
        ranks = [dict(zip(_RANK_VARIABLES, map(str, (rank, rank, count, count)), strict=True)) for rank in range(count)]
        variables = [shared | rank for rank in ranks] if count > 1 else [shared]
        return LocalHandle([self._start(job, resources, own, grace_seconds) for own in variables])

    def close(self) -> None:
        for server in self._fork_servers.values():
            server.stop()

    def _start(
        self, job: JobFolder, resources: Resources, variables: dict[str, str], grace_seconds: float
    ) -> Process | ForkedProcess:
        if resources.gpus or sys.platform != "linux":
            command, environment = self.invocation(resources.python, "filterloop.workers")
            return Process([*command, str(job.job)], environment | variables, job.log, grace_seconds)
        server = self._fork_servers.get(resources.python)
        if server is None or not server.is_alive:
            command, environment = self.invocation(resources.python, "filterloop.workers.fork_server")
            server = ForkServer(command, environment | {"CUDA_VISIBLE_DEVICES": ""}, job.log)
            self._fork_servers[resources.python] = server
        return server.fork(job, variables, grace_seconds)

    def invocation(self, python: str | None, module: str) -> tuple[list[str], dict[str, str]]:
        """The command and environment that run one of our modules."""
        defaults = {
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            # Matrix products then give the same floats with any number of threads, and so of shards.
            "MKL_CBWR": "AUTO,STRICT",
        }
        # A worker must not take itself for a rank of whatever started us.
        inherited = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
        environment = defaults | NO_USAGE_REPORTS | LOOPBACK_ONLY | inherited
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

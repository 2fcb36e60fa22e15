"""Asking SLURM. None of this needs its accounting database."""

import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filterloop.errors import BadInput, FilterloopError, MayPass

_TIMEOUT_SECONDS = 120
_FINAL = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_OUTAGE = re.compile(r"unable to contact|socket timed out|connect failure|zero bytes|temporarily", re.IGNORECASE)


def without_our_allocation() -> dict[str, str]:
    """SLURM's commands take their defaults from the variables of the job that they are run in."""
    ours = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SINFO_")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours) or name == "SLURM_CONF"}


@contextmanager
def outside_our_allocation(also_without: set[str]) -> Iterator[None]:
    """For a library that runs those commands. submitit's own way also drops SLURM_CONF."""
    kept = without_our_allocation().keys() - also_without
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - kept}
    try:
        yield
    finally:
        os.environ.update(hidden)


def ask_slurm(*command: str) -> str:
    if not shutil.which(command[0]):
        raise BadInput(f"compute.launcher is slurm, but this machine has no `{command[0]}`.")
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, env=without_our_allocation()
        )
    except subprocess.TimeoutExpired:
        raise MayPass(f"SLURM did not answer `{command[0]}` in {_TIMEOUT_SECONDS} s.") from None
    if done.returncode:
        raise refusal(command[0], done.stderr)
    return done.stdout


def refusal(program: str, complaint: str) -> BadInput | MayPass:
    if _OUTAGE.search(complaint):
        return MayPass(f"SLURM did not answer `{program}`: {complaint.strip()}")
    return BadInput(f"SLURM refused `{program}`: {complaint.strip()}\nCheck compute.sbatch and compute.processes.")


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str
    reason: str
    script: Path

    @property
    def has_ended(self) -> bool:
        return self.state in _FINAL


def _list_jobs() -> dict[str, QueuedJob]:
    lines = ask_slurm("squeue", "--me", "--all", "--noheader", "--states=all", "--format=%i|%T|%r|%o").splitlines()
    rows = (line.split("|", 3) for line in lines if line.count("|") >= 3)
    return {job_id: QueuedJob(job_id, state, reason, Path(script)) for job_id, state, reason, script in rows}


class Queue:
    """The user's jobs. One call answers for all of them, however many ask."""

    def __init__(self) -> None:
        self._jobs: dict[str, QueuedJob] = {}
        self._fault: FilterloopError | None = None
        self._asked_at = -float("inf")
        self._asking = threading.Lock()

    def jobs(self, at_most_seconds_old: float) -> dict[str, QueuedJob]:
        with self._asking:
            if time.monotonic() - self._asked_at >= at_most_seconds_old:
                try:
                    self._jobs, self._fault = _list_jobs(), None
                except FilterloopError as fault:
                    self._fault = fault
                self._asked_at = time.monotonic()
            if self._fault:
                raise self._fault
            return self._jobs

    def last_known(self, job_id: str, at_most_seconds_old: float) -> QueuedJob | None:
        """Jobs go on while the controller is away."""
        with suppress(FilterloopError):
            self.jobs(at_most_seconds_old)
        return self._jobs.get(job_id)

    def note_submitted(self, job_id: str, script: Path) -> None:
        with self._asking:
            self._jobs = self._jobs | {job_id: QueuedJob(job_id, "PENDING", "None", script)}

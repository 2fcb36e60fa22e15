"""A share is the part of a job that one supervisor runs on one machine. Launchers differ in how they start it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from filterloop.devices import DeviceType
from filterloop.files import write_text
from filterloop.launch.processes import Invoker, forwarded_variables
from filterloop.launch.protocol import Resources, worst_status
from filterloop.records.jobs import JobFolder
from filterloop.records.machines import Device
from filterloop.records.stored import Record

ENDED = 128 + signal.SIGTERM
SPARE_SECONDS = 15
"""The time beyond its grace period for a share to notice that it should end, and to report that it has."""
SUPERVISOR = [sys.executable, "-P", "-m", "filterloop.launch.supervisor"]


class Share(Record):
    folder: Path
    command: list[str]
    variables: dict[str, str]
    directory: Path = Field(default_factory=Path.cwd)
    grace_seconds: float = 0
    threads: int | None = None

    index: int = 0
    shares: int = 1
    hosts: int = 1
    attempt: int = 0
    """A scheduler may start the same job again."""
    address: str | None = None
    """The address at which the other hosts reach the first. The default is its host name."""

    world: int = 1
    first_rank: int = 0
    processes: int = 1
    first_local_rank: int = 0
    local_world: int = 1

    device: DeviceType | None = None
    """None leaves all devices visible, and `cpu` none."""
    devices_needed: int = 0
    candidates: list[Device] = Field([])
    """The devices to take free ones from. If there are none, a scheduler has made the right ones visible."""

    fork_server: int | None = None
    """The descriptor of a socket that the supervisor inherits. Workers are forked there, in place of `command`."""


@dataclass(frozen=True)
class Control:
    """The files through which a job's supervisors hear from the orchestrator and from each other."""

    job: JobFolder

    @property
    def folder(self) -> Path:
        # Such names are left out when a stage is published.
        return self.job.folder / ".control.partial"

    @property
    def waiting(self) -> Path:
        return self.folder / "waiting"

    def of_attempt(self, attempt: int, name: str) -> Path:
        return self.folder / f"{name}.{attempt}"

    def status_file(self, share: int) -> Path:
        return self.folder / f"status.{share}"

    def ask_to_end(self) -> None:
        with suppress(OSError):
            (self.folder / "end").touch()

    def is_asked_to_end(self, attempt: int) -> bool:
        """Listing the folder makes NFS look again. If it is gone, so is the stage."""
        try:
            return not {"end", f"failed.{attempt}"}.isdisjoint(file.name for file in self.folder.iterdir())
        except OSError:
            return True

    def note_status(self, share: int, attempt: int, status: int) -> None:
        with suppress(OSError):  # the disk may be full, or the stage gone
            if self.folder.is_dir():
                write_text(self.status_file(share), str(status))
                if status and not (first := self.of_attempt(attempt, "failed")).exists():
                    write_text(first, str(share))

    def statuses(self) -> list[int]:
        return [int(text) for file in self.folder.glob("status.*") if (text := read_if_there(file))]

    def verdict(self, statuses: Sequence[int | None]) -> int | None:
        """Like `worst_status`, without the shares that were ended only because another had failed."""
        if not any(statuses):
            return worst_status(statuses)
        first = int(read_if_there(self.status_file(self._first_to_fail())) or 0)
        return worst_status([first, *(status for status in statuses if status != ENDED)]) or ENDED

    def first_failure_log(self) -> Path:
        return self.job.log_of(self._first_to_fail())

    def _first_to_fail(self) -> int:
        """Return the share that failed first, which made the others fail."""
        failures = sorted(self.folder.glob("failed.*"), key=lambda file: int(file.suffix[1:]))
        return int(read_if_there(failures[-1]) or 0) if failures else 0


def read_if_there(file: Path) -> str | None:
    try:
        return file.read_text("utf-8")
    except FileNotFoundError:
        return None


def whole_job(invoker: Invoker, job: JobFolder, resources: Resources, grace_seconds: float) -> Share:
    """Return the whole job as one share, and make its control folder."""
    Control(job).folder.mkdir(parents=True, exist_ok=True)
    command, variables = invoker.in_stage(resources.stage, resources.python, "filterloop.workers", os.fspath(job.job))
    return Share(
        folder=job.folder,
        command=command,
        variables=variables,
        grace_seconds=grace_seconds,
        threads=resources.threads,
        world=resources.processes,
        processes=resources.processes,
        local_world=resources.processes,
        device=resources.device,
        devices_needed=0 if resources.device == "cpu" else resources.processes * resources.devices_each,
    )


def shares_by_node(invoker: Invoker, job: JobFolder, resources: Resources, grace_seconds: float) -> list[Share]:
    """Return a share for each node. The shares hold passed-on variables, and so must not be stored."""
    whole, counts = whole_job(invoker, job, resources, grace_seconds), [count for _, count in resources.nodes]
    return [
        whole.model_copy(
            update={
                "variables": whole.variables | forwarded_variables(resources.stage),
                "index": index,
                "shares": len(counts),
                "hosts": len(counts),
                "first_rank": sum(counts[:index]),
                "processes": count,
                "local_world": count,
                "devices_needed": whole.devices_needed // whole.world * count,
                "candidates": list(node.devices),
            }
        )
        for index, (node, count) in enumerate(resources.nodes)
    ]


class SupervisedJob:
    """A job whose supervisors are started by commands that last as long as they do, such as ssh and srun."""

    def __init__(self, starts: Sequence[tuple[list[str], Share]], environment: dict[str, str] | None = None) -> None:
        self.starts = starts
        first = starts[0][1]
        self._control = Control(JobFolder(first.folder))
        self._grace_seconds = first.grace_seconds
        self._commands = [_start(command, share, environment) for command, share in starts]

    def poll(self) -> int | None:
        return self._control.verdict(self.statuses())

    def statuses(self) -> list[int | None]:
        statuses = [command.poll() for command in self._commands]
        for index, status in enumerate(statuses):
            # A supervisor that was lost, or never started, could not say so.
            if status and not self._control.status_file(index).exists():
                self._control.note_status(index, 0, status)
        return statuses

    def wait(self) -> None:
        for command in self._commands:
            command.wait()

    def waiting_for(self) -> str | None:
        return read_if_there(self._control.waiting)

    def cancel(self) -> None:
        if None not in self.statuses():
            return
        # The file also reaches a supervisor whose connection has broken.
        self._control.ask_to_end()
        deadline = time.monotonic() + self._grace_seconds + SPARE_SECONDS
        for command in self._commands:
            assert command.stdin is not None
            with suppress(OSError):
                command.stdin.close()
        for command in self._commands:
            try:
                command.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                command.kill()
                command.wait()


def _start(command: list[str], share: Share, environment: dict[str, str] | None) -> subprocess.Popen[bytes]:
    log = JobFolder(share.folder).log_of(share.index)
    with log.open("ab") as output:
        started = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
            pass_fds=() if share.fork_server is None else [share.fork_server],
        )
    assert started.stdin is not None
    with suppress(BrokenPipeError):  # its status and its log say why
        started.stdin.write(share.model_dump_json().encode() + b"\n")
        started.stdin.flush()
    return started

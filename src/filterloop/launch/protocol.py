"""What a launcher is asked for, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from filterloop.config.compute import StageCompute
from filterloop.devices import DeviceChoice, DeviceType
from filterloop.records.jobs import JobFolder
from filterloop.records.machines import Device, Interpreter


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    slots: int | None
    """The number of devices, or without devices the number of processes that fit. None means no limit."""
    devices: Sequence[Device] = ()
    """The node's devices. Empty if a scheduler hands them out."""


@dataclass(frozen=True)
class Survey:
    """The interpreter and hardware that a stage's workers will find."""

    interpreter: Interpreter
    device: DeviceType
    """The kind of device that the workers compute on."""
    reserved: DeviceType
    """The kind of device that a slot reserves. A cluster may declare devices that torch does not see."""
    nodes: Sequence[Node]
    usual_slots: int
    """The number of slots that `auto` takes."""
    devices: Sequence[Device] = ()
    """The devices that the workers may get, as far as they can be seen from here."""
    unusable: str | None = None
    """Why a device that is present does not work."""


@dataclass(frozen=True)
class Resources:
    python: str | None = None
    processes: int = 1
    device: DeviceType = "cpu"
    devices_each: int = 1
    threads: int | None = None
    """The number of threads for each process."""
    stage: StageCompute = field(default_factory=StageCompute)
    nodes: Sequence[tuple[Node, int]] = ()
    """Where the processes would fit, and how many on each. A scheduler may know better."""


class Handle(Protocol):
    def poll(self) -> int | None:
        """None while the job waits or runs; then 0, or the status of a process that failed.

        Raise FilterloopError for a fault that no status tells, such as a lost node.
        """
        ...

    def waiting_for(self) -> str | None:
        """Why the job has not begun, in words that follow "waits for"."""
        ...

    def cancel(self) -> None:
        """End the job, with time to keep its progress. Return once nothing of it runs."""
        ...


class Launcher(Protocol):
    def survey(self, python: str | None, stage: StageCompute, wanted: DeviceChoice = "auto") -> Survey: ...

    def require(self, resources: Resources) -> None:
        """Raise BadInput if the resources can never be had, although the survey has room for them."""
        ...

    def submit(self, job: JobFolder, resources: Resources, grace_seconds: float) -> Handle: ...

    def attach(self, job: JobFolder, resources: Resources, grace_seconds: float) -> Handle | None:
        """The job, if it has outlived the orchestrator that submitted it. Its folder is all that has to be stored."""
        ...

    def close(self) -> None: ...


def worst_status(statuses: Sequence[int | None]) -> int | None:
    """Prefer the highest status, which is a signal or a full disk. The other ranks failed as a result of it."""
    return max(filter(None, statuses), key=abs, default=None if None in statuses else 0)

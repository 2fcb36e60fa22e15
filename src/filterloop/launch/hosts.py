"""Running jobs on a fixed set of hosts: over ssh from a DeepSpeed hostfile, or inside a scheduler's allocation."""

import re
import shlex
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from filterloop.config.compute import ComputeConfig, StageCompute
from filterloop.devices import DeviceChoice
from filterloop.errors import BadInput, RetryableError
from filterloop.launch.probing import Prober, choose_device, why_unusable
from filterloop.launch.processes import Invoker, log_tail
from filterloop.launch.protocol import Handle, Node, Resources, Survey
from filterloop.launch.shares import Share, SupervisedJob, shares_by_node
from filterloop.privacy import is_loopback
from filterloop.records.jobs import JobFolder

_LINE = re.compile(r"(?P<host>\w[\w.:@%-]*)(?:\s+slots\s*=\s*(?P<slots>\d+))?", re.ASCII)
_SSH_FAILED = 255
# The first value of an option counts, so the user's own come before these.
_SSH_OPTIONS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15", "-oServerAliveCountMax=4"]


class HostsLauncher(Invoker, ABC):
    def __init__(self, links: Path, slots: Mapping[str, int | None]) -> None:
        """A host with no number of slots offers all its devices."""
        super().__init__(links)
        self._slots = slots
        self._prober = Prober(self, links)

    @abstractmethod
    def start(self, shares: list[tuple[str, Share]]) -> SupervisedJob:
        """Start a supervisor for each share on its host."""

    def survey(self, python: str | None, stage: StageCompute, wanted: DeviceChoice = "auto") -> Survey:
        found = self._prober.on_nodes(list(self._slots), python, stage, self._run_and_wait)
        present = [kind for interpreter in found.values() for kind in interpreter.devices]
        unusable = why_unusable(found, wanted)
        device = choose_device(wanted, present, "torch sees no {} on any host", unusable)
        nodes = []
        for name, interpreter in found.items():
            devices = interpreter.devices.get(device, [])[: self._slots[name]]
            nodes.append(Node(name, interpreter.cores, self._slots[name] if device == "cpu" else len(devices), devices))
        usual = sum(1 if node.slots is None else node.slots for node in nodes)
        seen = [one for node in nodes for one in node.devices]
        return Survey(next(iter(found.values())), device, device, nodes, usual, seen, unusable)

    def require(self, resources: Resources) -> None:
        return None

    def submit(self, job: JobFolder, resources: Resources, grace_seconds: float) -> Handle:
        shares = zip(resources.nodes, shares_by_node(self, job, resources, grace_seconds), strict=True)
        return self.start([(node.name, share) for (node, _), share in shares])

    def attach(self, job: JobFolder, resources: Resources, grace_seconds: float) -> None:
        """There is never a job to attach to, since the workers end with the orchestrator."""
        return

    def close(self) -> None:
        return None

    def _run_and_wait(self, host: str, share: Share) -> None:
        self.start([(host, share)]).wait()


def read_hostfile(file: Path) -> dict[str, int | None]:
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"compute.hostfile: cannot read {file}: {getattr(error, 'strerror', error)}.") from None
    slots: dict[str, int | None] = {}
    for number, line in enumerate(lines, 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(entry)):
            raise BadInput(f"{file}, line {number}: {entry!r} should look like `node1 slots=8`.")
        if match["host"] in slots:
            raise BadInput(f"{file}, line {number}: {match['host']} is listed twice.")
        slots[match["host"]] = int(match["slots"]) if match["slots"] else None
    if not (usable := {host: count for host, count in slots.items() if count != 0}):
        raise BadInput(f"{file} names no host with a slot.")
    return usable


class HostfileLauncher(HostsLauncher):
    def __init__(self, links: Path, settings: ComputeConfig) -> None:
        assert settings.hostfile
        super().__init__(links, read_hostfile(Path(settings.hostfile)))
        self._ssh = [*shlex.split(settings.ssh), *_SSH_OPTIONS]
        if not shutil.which(self._ssh[0]):
            raise BadInput(f"compute.ssh: there is no program {self._ssh[0]!r}.")

    def start(self, shares: list[tuple[str, Share]]) -> SupervisedJob:
        command, variables = self.invocation(None, "filterloop.launch.supervisor")
        remote = shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *command])
        first = {"address": self._address_of(shares[0][0]) if len(shares) > 1 else None}
        return _SshJob([([*self._ssh, host, remote], share.model_copy(update=first)) for host, share in shares])

    def _address_of(self, host: str) -> str | None:
        """A hostfile may hold aliases that only our ssh knows."""
        printed = subprocess.run([*self._ssh, "-G", host], capture_output=True, text=True).stdout
        address = next(iter(re.findall(r"^hostname (\S+)", printed, re.MULTILINE)), host.rpartition("@")[2])
        return None if is_loopback(address) else str(address)


class _SshJob(SupervisedJob):
    def poll(self) -> int | None:
        for (command, share), status in zip(self.starts, self.statuses(), strict=True):
            if status == _SSH_FAILED:
                raise RetryableError(
                    f"ssh lost {command[-2]}.\n{log_tail(JobFolder(share.folder).log_of(share.index))}"
                )
        return super().poll()

"""Running jobs on known hosts that have no scheduler of their own, or whose scheduler has given them to us."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from filterloop.config.compute import StageCompute
from filterloop.devices import DeviceChoice
from filterloop.launch.invocation import Invoker
from filterloop.launch.probing import Prober, choose_device, why_unusable
from filterloop.launch.protocol import Handle, Node, Resources, Survey
from filterloop.launch.shares import Share, by_node
from filterloop.launch.supervised import SupervisedJob
from filterloop.records.jobs import JobFolder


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
        found = self._prober.on_nodes(list(self._slots), python, stage, self._run_to_its_end)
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
        shares = zip(resources.nodes, by_node(self, job, resources, grace_seconds), strict=True)
        return self.start([(node.name, share) for (node, _), share in shares])

    def attach(self, job: JobFolder, resources: Resources, grace_seconds: float) -> None:
        """Its workers end with the orchestrator."""
        return

    def close(self) -> None:
        return None

    def _run_to_its_end(self, host: str, share: Share) -> None:
        self.start([(host, share)]).wait()

"""Running jobs on this machine."""

import sys
from pathlib import Path

from filterloop.config.compute import StageCompute
from filterloop.devices import DeviceChoice
from filterloop.launch.forking import ForkedJob, ForkServer
from filterloop.launch.invocation import NO_DEVICES, Invoker, rank_variables, thread_limit, worker_environment
from filterloop.launch.probing import Prober, choose_device
from filterloop.launch.protocol import Handle, Node, Resources, Survey
from filterloop.launch.shares import whole_job
from filterloop.launch.supervised import SUPERVISOR, SupervisedJob
from filterloop.records.jobs import JobFolder


class LocalLauncher(Invoker):
    def __init__(self, links: Path) -> None:
        super().__init__(links)
        self._prober = Prober(self, links)
        self._fork_servers: dict[object, ForkServer] = {}

    def survey(self, python: str | None, stage: StageCompute, wanted: DeviceChoice = "auto") -> Survey:
        found = self._prober.here(python, stage)
        device = choose_device(wanted, list(found.devices), "torch sees no {}")
        devices = found.devices.get(device, [])
        node = Node("this machine", found.cores, len(devices) or None, devices)
        return Survey(found, device, device, [node], usual_slots=len(devices) or 1)

    def require(self, resources: Resources) -> None:
        pass

    def submit(self, job: JobFolder, resources: Resources, grace_seconds: float) -> Handle:
        if resources.device == "cpu" and sys.platform == "linux":
            return self._fork(job, resources, grace_seconds)
        share = whole_job(self, job, resources, grace_seconds)
        devices = self._prober.here(resources.python, resources.stage).devices.get(resources.device, [])
        return SupervisedJob([(SUPERVISOR, share.model_copy(update={"candidates": devices}))])

    def attach(self, job: JobFolder, resources: Resources, grace_seconds: float) -> None:
        """Its workers end with the orchestrator."""

    def close(self) -> None:
        for server in self._fork_servers.values():
            server.stop()

    def _fork(self, job: JobFolder, resources: Resources, grace_seconds: float) -> ForkedJob:
        command, variables = self.in_stage(resources.stage, resources.python, "filterloop.workers.fork_server")
        environment = worker_environment(variables | NO_DEVICES)
        key = resources.python, resources.stage.surroundings
        server = self._fork_servers.get(key)
        if server is None or not server.is_alive:
            server = self._fork_servers[key] = ForkServer(command, environment, job.log)
        count, threads = resources.processes, thread_limit(resources.threads, environment)
        ranks = (rank_variables(rank, rank, count, count) for rank in range(count))
        return ForkedJob([server.fork(job, threads | rank, grace_seconds) for rank in ranks])

"""Running jobs on this machine."""

from pathlib import Path

from filterloop.config.compute import StageCompute
from filterloop.devices import DeviceChoice
from filterloop.launch.local.forking import ForkedJob, ForkedProcess, ForkServer, can_be_forked, is_forked_with_vllm
from filterloop.launch.probing import Prober, choose_device, why_unusable
from filterloop.launch.processes import NO_DEVICES, Invoker, rank_variables, thread_limit, worker_environment
from filterloop.launch.protocol import Handle, Node, Resources, Survey
from filterloop.launch.shares import SUPERVISOR, SupervisedJob, whole_job
from filterloop.records.jobs import JobFolder, read_job
from filterloop.records.machines import Device


class LocalLauncher(Invoker):
    def __init__(self, links: Path) -> None:
        super().__init__(links)
        self._prober = Prober(self, links)
        self._fork_servers: dict[object, ForkServer] = {}

    def survey(self, python: str | None, stage: StageCompute, wanted: DeviceChoice = "auto") -> Survey:
        found = self._prober.here(python, stage)
        unusable = why_unusable({"this machine": found}, wanted)
        device = choose_device(wanted, list(found.devices), "torch sees no {}", unusable)
        devices = found.devices.get(device, [])
        node = Node("this machine", found.cores, len(devices) or None, devices)
        return Survey(found, device, device, [node], len(devices) or 1, devices, unusable)

    def require(self, resources: Resources) -> None:
        pass

    def submit(self, job: JobFolder, resources: Resources, grace_seconds: float) -> Handle:
        server = self._fork_server(job, resources) if can_be_forked(resources) else None
        if server and resources.device == "cpu":
            count, threads = resources.processes, thread_limit(resources.threads, server.environment)
            ranks = (threads | rank_variables(rank, rank, count, count) for rank in range(count))
            return ForkedJob([ForkedProcess(server.control, job, rank, grace_seconds) for rank in ranks])
        share = whole_job(self, job, resources, grace_seconds)
        here = {"candidates": self._devices(resources), "fork_server": server.control.fileno() if server else None}
        return SupervisedJob([(SUPERVISOR, share.model_copy(update=here))])

    def attach(self, job: JobFolder, resources: Resources, grace_seconds: float) -> None:
        """There is never a job to attach to, since the workers end with the orchestrator."""

    def close(self) -> None:
        for server in self._fork_servers.values():
            server.stop()

    def _devices(self, resources: Resources) -> list[Device]:
        if resources.device == "cpu":
            return []
        return self._prober.here(resources.python, resources.stage).devices.get(resources.device, [])

    def _fork_server(self, job: JobFolder, resources: Resources) -> ForkServer:
        stage, python, device = resources.stage, resources.python, resources.device
        arguments = [device, "vllm"] if is_forked_with_vllm(read_job(job.job), self._devices(resources)) else [device]
        server = self._fork_servers.get(key := (python, stage.surroundings, *arguments))
        if server is None or not server.is_alive:
            command, variables = self.in_stage(stage, python, "filterloop.workers.fork_server", *arguments)
            environment = worker_environment(variables | (NO_DEVICES if device == "cpu" else {}))
            server = self._fork_servers[key] = ForkServer(command, environment, job.log)
        return server

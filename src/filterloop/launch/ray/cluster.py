"""Running each share of a job as a Prefect task on a Ray cluster, with the resources that it needs."""

import contextvars
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

import ray
from httpx import HTTPError
from prefect import get_client
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext, SettingsContext
from prefect.exceptions import PrefectException
from prefect.settings import get_current_settings
from prefect.states import Crashed
from prefect_ray import RayTaskRunner
from prefect_ray.context import remote_options
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from filterloop.config.compute import ComputeConfig, StageCompute
from filterloop.devices import ACCELERATORS, DeviceChoice, DeviceType
from filterloop.errors import BadInput, FilterloopError, RetryableError, StageFailed
from filterloop.launch.probing import Prober, choose_device, why_unusable
from filterloop.launch.processes import Invoker
from filterloop.launch.protocol import Handle, Node, Resources, Survey
from filterloop.launch.ray.task import stand_in_flow, supervise, worker_task
from filterloop.launch.shares import ENDED, SPARE_SECONDS, Control, Share, read_if_there, shares_by_node
from filterloop.privacy import is_loopback
from filterloop.records.jobs import JobFolder

_SECONDS_BETWEEN_LISTING_NODES = 2


@dataclass(frozen=True)
class RayTask:
    reference: Any
    prefect_id: UUID | None


class RayLauncher(Invoker):
    def __init__(self, links: Path, settings: ComputeConfig) -> None:
        super().__init__(links)
        self._prober = Prober(self, links)
        self._open = ExitStack()
        if not ray.is_initialized():
            _connect(settings.ray_address)
            self._open.callback(ray.shutdown)
        self._runner: RayTaskRunner = self._open.enter_context(RayTaskRunner())
        self._listed: tuple[float, dict[str, dict[str, Any]]] = -float("inf"), {}

    def survey(self, python: str | None, stage: StageCompute, wanted: DeviceChoice = "auto") -> Survey:
        living = self._living_nodes()
        declared = [device for device in ACCELERATORS if any(_slots(node, device) for node in living.values())]
        reserved = choose_device(wanted, declared, "no Ray node declares a {}")
        nodes = [Node(name, _slots(node, "cpu"), _slots(node, reserved)) for name, node in living.items()]
        if not (nodes := [node for node in nodes if node.slots]):
            raise BadInput("No Ray node declares a CPU.")
        self._require_prefect_within_reach(nodes)
        found = self._prober.on_nodes([node.name for node in nodes], python, stage, self._run_and_wait)
        present = [reserved for interpreter in found.values() if reserved in interpreter.devices]
        unusable = why_unusable(found, wanted) if reserved != "cpu" else None
        device = choose_device(wanted, present, "torch sees no {} on any Ray node", unusable)
        usual = len(nodes) if reserved == "cpu" else sum(node.slots or 0 for node in nodes)
        seen = [one for interpreter in found.values() for one in interpreter.devices.get(device, [])]
        return Survey(found[nodes[0].name], device, reserved, nodes, usual, seen, unusable)

    def require(self, resources: Resources) -> None:
        pass

    def submit(self, job: JobFolder, resources: Resources, grace_seconds: float) -> Handle:
        first = {"address": _address_of(resources.nodes[0][0].name)}
        # Ray makes the devices visible that it has given to the task.
        shares = [share.model_copy(update=first) for share in shares_by_node(self, job, resources, grace_seconds)]
        resource = _resource(resources.device)
        amounts = [share.devices_needed or share.processes for share in shares]
        group, strategies = None, ["SPREAD"]
        if len(shares) > 1:
            # All or nothing, or two jobs could each hold a node and wait for the other's.
            bundles = [{resource: float(amount)} for amount in amounts]
            bundles[0][f"node:{first['address']}"] = 0.001
            group = placement_group(bundles, strategy="STRICT_SPREAD")
            strategies = [PlacementGroupSchedulingStrategy(group, share.index) for share in shares]
        tasks = [
            self._start(share, _demand(resource, amount) | {"scheduling_strategy": strategy})
            for share, amount, strategy in zip(shares, amounts, strategies, strict=True)
        ]

        def still_fits() -> bool:
            living = self._living_nodes()
            if group:
                return all(node.name in living for node, _ in resources.nodes)
            return any(_slots(node, resources.device) >= amounts[0] for node in living.values())

        return RayJob(job, tasks, group, still_fits, grace_seconds)

    def attach(self, job: JobFolder, resources: Resources, grace_seconds: float) -> None:
        """Ray ends the tasks of a driver that has died."""

    def close(self) -> None:
        self._open.close()

    def _start(self, share: Share, options: dict[str, Any]) -> RayTask:
        # Retries are ours, and a process that has held a device is not used again.
        options |= {"max_retries": 0, "max_calls": 1}
        if (flow_run := FlowRunContext.get()) is None:
            return RayTask(ray.remote(**options)(supervise).remote(share.model_dump_json()), None)
        settings = SettingsContext.get()
        name = f"{share.folder.name} on Ray" + (f", node {share.index}" if share.shares > 1 else "")

        def submit() -> RayTask:
            assert settings is not None
            light = flow_run.model_copy(update={"flow": stand_in_flow, "parameters": {}})
            with settings.model_copy(), light, remote_options(**options):
                named = worker_task.with_options(task_run_name=name)
                future = self._runner.submit(named, {"share": share.model_dump_json()})
            return RayTask(future.wrapped_future, future.task_run_id)

        # In an empty context, so that the stage's own task is not sent along either.
        return contextvars.Context().run(submit)

    def _run_and_wait(self, name: str, share: Share) -> None:
        there = NodeAffinitySchedulingStrategy(self._living_nodes()[name]["NodeID"], soft=False)
        remote = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(supervise)
        try:
            if ray.get(remote.remote(share.model_dump_json())) and not JobFolder(share.folder).log.stat().st_size:
                raise BadInput(f"The Ray node {name} does not see {share.folder.parent}. All nodes must share it.")
        except ray.exceptions.RayTaskError as error:
            raise BadInput(f"The Python of the Ray node {name} needs filterloop[ray]: {error}") from None
        except ray.exceptions.RayError as error:
            raise RetryableError(f"Ray lost the node {name}: {error}") from None

    def _living_nodes(self) -> dict[str, dict[str, Any]]:
        if time.monotonic() - self._listed[0] > _SECONDS_BETWEEN_LISTING_NODES:
            living = {f"{n['NodeManagerAddress']} ({n['NodeID'][:6]})": n for n in ray.nodes() if n["Alive"]}
            self._listed = time.monotonic(), dict(sorted(living.items()))
        return self._listed[1]

    def _require_prefect_within_reach(self, nodes: list[Node]) -> None:
        host = urlsplit(get_current_settings().api.url or "").hostname
        others = {_address_of(node.name) for node in nodes} - {ray.util.get_node_ip_address()}
        if FlowRunContext.get() and others and (not host or is_loopback(host)):
            raise BadInput(
                f"The Ray node {min(others)} cannot report to a Prefect server on this machine's loopback. Start "
                "`filterloop up --host ADDRESS` with an address that it reaches, or set PREFECT_API_URL."
            )


def _connect(address: str) -> None:
    problem = f"compute.ray_address is {address}, but no Ray cluster answers there. `ray status` shows whether one runs"
    on_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray itself would try for many minutes
            parts = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise BadInput(f"{problem}: {error}") from None
    finally:
        if on_main_thread:  # Ray's own handler would hide a Cancel from Prefect
            signal.signal(signal.SIGTERM, handler)


def _address_of(node_name: str) -> str:
    return node_name.partition(" ")[0]


def _resource(device: DeviceType) -> str:
    return ACCELERATORS[device].ray_resource if device in ACCELERATORS else "CPU"


def _slots(node: dict[str, Any], device: DeviceType) -> int:
    return int(node["Resources"].get(_resource(device), 0))


def _demand(resource: str, amount: int) -> dict[str, Any]:
    """A task that has devices reserves no CPU, of which a node may declare fewer."""
    named = {"CPU": "num_cpus", "GPU": "num_gpus"}
    return {"num_cpus": 0} | ({named[resource]: amount} if resource in named else {"resources": {resource: amount}})


class RayJob:
    def __init__(
        self,
        job: JobFolder,
        tasks: Sequence[RayTask],
        group: PlacementGroup | None,
        still_fits: Callable[[], bool],
        grace_seconds: float,
    ) -> None:
        self._job = job
        self._tasks = tasks
        self._group = group
        self._still_fits = still_fits
        self._grace_seconds = grace_seconds
        self._statuses: list[int | None] = [None] * len(tasks)
        self._fault: FilterloopError | None = None

    def poll(self) -> int | None:
        self._collect()
        if self._fault:
            raise self._fault
        if self.waiting_for() and not self._still_fits():
            raise RetryableError("The Ray cluster has lost the nodes that this job was waiting for.")
        return Control(self._job).verdict(self._statuses)

    def waiting_for(self) -> str | None:
        return "Ray to find room and start it" if None in self._statuses and not self._has_begun(0) else None

    def cancel(self) -> None:
        self._collect()
        if None in self._statuses:
            Control(self._job).ask_to_end()
        deadline = time.monotonic() + self._grace_seconds + SPARE_SECONDS
        while time.monotonic() < deadline and any(map(self._has_begun, self._unfinished())):
            time.sleep(0.1)
            self._collect()
        for index in self._unfinished():
            ray.cancel(self._tasks[index].reference, force=True)
            self._close(index, "It was cancelled.")
        self._release()

    def _has_begun(self, index: int) -> bool:
        return self._job.log_of(index).exists()

    def _unfinished(self) -> list[int]:
        return [index for index, status in enumerate(self._statuses) if status is None]

    def _collect(self) -> None:
        for index in self._unfinished():
            if ray.wait([self._tasks[index].reference], timeout=0)[0]:
                try:
                    outcome = ray.get(self._tasks[index].reference)
                    if isinstance(outcome, State):
                        # The task's process ends with it, perhaps before its last event has reached Prefect.
                        self._report(index, State(type=outcome.type, name=outcome.name, message=outcome.message))
                    self._statuses[index] = self._status(index, outcome)
                except Exception as error:
                    is_lost = isinstance(error, RayError) and not isinstance(error, RayTaskError)
                    self._fault = self._fault or (
                        RetryableError(
                            f"Ray lost the task of {self._job.folder.name}: {str(error).partition(chr(10))[0]}"
                        )
                        if is_lost
                        else StageFailed(f"The task of {self._job.folder.name} failed on its Ray node: {error}")
                    )
                    self._close(index, str(self._fault))
        if not self._unfinished():
            self._release()

    def _status(self, index: int, outcome: int | State[None]) -> int:
        if isinstance(outcome, int):
            return outcome
        if noted := read_if_there(Control(self._job).status_file(index)):
            return int(noted)
        if not outcome.is_completed():
            raise StageFailed(str(outcome.message))
        return 0 if outcome.name == "Completed" else ENDED

    def _close(self, index: int, cause: str) -> None:
        """A task whose process is gone would stay Running in Prefect."""
        self._statuses[index] = ENDED
        self._report(index, Crashed(message=cause))

    def _report(self, index: int, state: State[Any]) -> None:
        if prefect_id := self._tasks[index].prefect_id:
            with suppress(HTTPError, PrefectException), get_client(sync_client=True) as client:
                client.set_task_run_state(prefect_id, state, force=True)

    def _release(self) -> None:
        if self._group:
            remove_placement_group(self._group)
            self._group = None

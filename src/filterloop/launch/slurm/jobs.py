"""Running each job as a SLURM job of its own, through submitit. Such a job outlives a killed orchestrator."""

import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, JobPaths

from filterloop.config.compute import StageCompute
from filterloop.devices import DeviceChoice
from filterloop.errors import BadInput, FilterloopError, RetryableError, StageFailed
from filterloop.launch.probing import Prober, choose_device
from filterloop.launch.processes import Invoker, log_tail
from filterloop.launch.protocol import Handle, Node, Resources, Survey
from filterloop.launch.shares import SPARE_SECONDS, Control, whole_job
from filterloop.launch.slurm.commands import (
    UNBIND_GPUS,
    UNSET_JWT,
    Queue,
    QueuedJob,
    SlurmNode,
    as_arguments,
    ask_slurm,
    grace_within_time_limit,
    nodes_of,
    outside_our_allocation,
    overriding_variables,
    refusal,
    require_usable_time,
    sbatch_options,
    srun_options,
)
from filterloop.launch.slurm.task import run_task
from filterloop.records.jobs import JobFolder, read_job

_POLL_SECONDS = 10
_NEVER_RUNS = re.compile(r"Partition(Config|TimeLimit)|BadConstraints|Invalid|NeverSatisfied|PerJob")
# A controller that has just started, or is being configured, may give such a reason for a while.
_UNSCHEDULABLE_SECONDS = 120


class SlurmLauncher(Invoker):
    def __init__(self, links: Path) -> None:
        super().__init__(links)
        self._prober = Prober(self, links)
        self._queue = Queue()
        self._partitions: dict[object, list[SlurmNode]] = {}

    def survey(self, python: str | None, stage: StageCompute, wanted: DeviceChoice = "auto") -> Survey:
        """The libraries are read here, so that a cached run does not wait in the queue."""
        found = self._nodes(stage)
        device = choose_device(wanted, [kind for n in found for kind in n.devices], "the partition has no {}")
        nodes = [Node(n.name, n.cores, n.cores if device == "cpu" else n.devices.get(device, 0)) for n in found]
        usual = 1 if device == "cpu" else max(node.slots or 0 for node in nodes)
        return Survey(self._prober.here(python, stage), device, device, nodes, usual)

    def require(self, resources: Resources) -> None:
        options = sbatch_options(resources, 0)
        require_usable_time(options, self._nodes(resources.stage))
        ask_slurm("sbatch", "--test-only", *as_arguments(options), "--wrap=true")

    def submit(self, job: JobFolder, resources: Resources, grace_seconds: float) -> Handle:
        if left := self.attach(job, resources, grace_seconds):  # by a run whose work was discarded, with its folder
            left.cancel()
        sbatch = partial(self._sbatch, job, resources, grace_seconds)
        return SlurmJob(sbatch(), job, self._queue, sbatch, grace_seconds)

    def attach(self, job: JobFolder, resources: Resources, grace_seconds: float) -> Handle | None:
        """Find the job by the path of its script, which SLURM knows from the moment that it takes the job."""
        sbatch = partial(self._sbatch, job, resources, grace_seconds)
        for queued in self._queue.jobs(at_most_seconds_old=1).values():
            if not queued.has_ended and queued.script.parent == submitit_folder(job):
                found = SlurmJob(queued.id, job, self._queue, sbatch, grace_seconds)
                if JobPaths(submitit_folder(job), queued.id).submitted_pickle.exists():
                    return found
                found.cancel()  # its submitter died before it had told the job what to do
        return None

    def close(self) -> None:
        pass

    def _nodes(self, stage: StageCompute) -> list[SlurmNode]:
        partition = stage.sbatch.get("partition") or os.environ.get("SBATCH_PARTITION")
        if partition not in self._partitions:
            self._partitions[partition] = nodes_of(partition)
        return self._partitions[partition]

    def _sbatch(self, job: JobFolder, resources: Resources, grace_seconds: float) -> str:
        warning = grace_seconds
        if read_job(job.job).config.recovery.grace_seconds == "auto":
            warning = grace_within_time_limit(grace_seconds, resources.stage.sbatch, self._nodes(resources.stage))
        options = {"job-name": f"filterloop-{job.folder.name}", **sbatch_options(resources, warning)}
        # A job that is submitted anew counts its attempts from 0 again.
        shutil.rmtree(Control(job).folder, ignore_errors=True)
        share = whole_job(self, job, resources, grace_seconds)
        executor = submitit.SlurmExecutor(submitit_folder(job), python=shlex.join([sys.executable, "-P"]))
        # Without `time`, submitit would ask for five minutes.
        executor.update_parameters(
            time=None,
            wckey=None,
            setup=[UNSET_JWT, UNBIND_GPUS] if "gpus-per-task" in options else [UNSET_JWT],
            stderr_to_stdout=True,
            additional_parameters={name.replace("-", "_"): value for name, value in options.items()},
            srun_args=srun_options(options),
        )
        try:
            with outside_our_allocation(also_without=overriding_variables(options)):
                job_id: str = executor.submit(run_task, share.model_dump_json()).job_id
        except FailedJobError as error:
            raise refusal("sbatch", str(error)) from None
        self._queue.note_submitted(job_id, submitit_folder(job) / "script")
        return job_id


class SlurmJob:
    def __init__(
        self, job_id: str, job: JobFolder, queue: Queue, submit_again: Callable[[], str], grace_seconds: float
    ) -> None:
        self._id = job_id
        self._job = job
        self._control = Control(job)
        self._queue = queue
        self._submit_again = submit_again
        self._grace_seconds = grace_seconds
        self._is_cancelled = False
        self._last_schedulable = time.monotonic()
        self._seen: QueuedJob | None = None

    def poll(self) -> int | None:
        if (queued := self._poll_queue()) and not queued.has_ended:
            if not (queued.state == "PENDING" and _NEVER_RUNS.search(queued.reason)):
                self._last_schedulable = time.monotonic()
            elif time.monotonic() - self._last_schedulable > _UNSCHEDULABLE_SECONDS:
                raise BadInput(f"SLURM will never start job {self._id}: {queued.reason}. Check compute.sbatch.")
            return None
        state = queued.state if queued else None
        if state == "COMPLETED":
            return 0
        if self._is_cancelled:
            return -signal.SIGTERM
        if state == "PREEMPTED":  # by a cluster that does not requeue
            self._id, self._seen = self._submit_again(), None
            return None
        statuses = self._control.statuses()
        if (state == "FAILED" and any(statuses)) or (state is None and statuses):
            return self._control.verdict(statuses)
        raise self._failure(state)

    def waiting_for(self) -> str | None:
        queued = self._poll_queue()
        if not queued or queued.has_ended or queued.state in ("RUNNING", "COMPLETING"):
            return None
        return f"SLURM, as job {self._id}" + ("" if queued.reason == "None" else f" ({queued.reason})")

    def cancel(self) -> None:
        if self._has_ended():
            return
        self._is_cancelled = True
        # scancel would leave it only the cluster's KillWait to keep its progress.
        self._control.ask_to_end()
        self._wait_until(lambda: self._has_ended() or self.waiting_for() is not None)
        if not self._has_ended():
            with suppress(FilterloopError):
                ask_slurm("scancel", self._id)
            self._wait_until(self._has_ended)

    def _poll_queue(self) -> QueuedJob | None:
        """The controller is asked rarely, except when the job's files show that its answer has changed."""
        if self._seen and self._seen.has_ended:
            return self._seen
        seems_to_run = self._job.heartbeat.exists() and not self._control.status_file(0).exists()
        is_stale = self._seen and (self._seen.state == "PENDING") == seems_to_run
        self._seen = self._queue.last_known(self._id, 1 if is_stale or self._is_cancelled else _POLL_SECONDS)
        return self._seen

    def _has_ended(self) -> bool:
        return not (queued := self._poll_queue()) or queued.has_ended

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._grace_seconds + SPARE_SECONDS
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.2)

    def _failure(self, state: str | None) -> FilterloopError:
        kind = StageFailed if state in ("CANCELLED", "DEADLINE", "OUT_OF_MEMORY", "FAILED") else RetryableError
        ending = f"ended as {state}" if state else "has vanished"
        advice = " Ask for more with compute.sbatch.mem." if state == "OUT_OF_MEMORY" else ""
        own_log = JobPaths(submitit_folder(self._job), self._id, 0).stdout
        return kind(f"SLURM job {self._id} {ending}.{advice}\n{log_tail(own_log)}")


def submitit_folder(job: JobFolder) -> Path:
    return (Control(job).folder / "submitit").resolve()

"""SLURM's commands: reading the queue and partitions, and building sbatch options. None needs accounting."""

import math
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filterloop.devices import ACCELERATORS, DeviceType
from filterloop.errors import BadInput, FilterloopError, RetryableError
from filterloop.launch.protocol import Resources
from filterloop.launch.workers import LEAST_GRACE_SECONDS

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
_JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SINFO_")
# These say which controller to ask, and who asks. They describe no job.
_CONNECTION = re.compile(r"SLURM_(CONF|CONF_SERVER|JWT|SACK_\w+)")
# srun would offer the token to the nodes, which take none, and no step would start.
UNSET_JWT = "unset SLURM_JWT"
_OUTAGE = re.compile(r"unable to contact|socket timed out|connect failure|zero bytes|temporarily", re.IGNORECASE)
Options = dict[str, str | int | bool]
_RESERVED_OPTIONS = {
    "array": "each shard is a job",
    "ntasks": "set compute.processes",
    "no-requeue": "set `requeue: false`",
    "signal": "set recovery.grace_seconds",
    "wait": "the loop waits for its jobs",
    "wrap": "set compute.setup",
}
_SECONDS_TO_REQUEUE = 30
_EARLIEST_WARNING_SECONDS = 65535
# The job asks for GPUs by task, so that each node gets as many as it has tasks. Its step asks for their sum, since
# NCCL must see the GPUs of a node's other ranks. With --gpu-bind=none, SLURM 22.05 would not say which those are.
UNBIND_GPUS = "unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND"


@dataclass(frozen=True)
class SlurmNode:
    name: str
    cores: int
    devices: Mapping[DeviceType, int]
    most_minutes: float
    default_minutes: float = math.inf


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str
    reason: str
    script: Path

    @property
    def has_ended(self) -> bool:
        return self.state in _FINAL


def environment_for(program: str) -> dict[str, str]:
    """Drop the variables of the job that we run in, from which SLURM's commands would take their defaults."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_JOB_PREFIXES) or _CONNECTION.fullmatch(name)
    }
    if program == "srun":
        variables.pop("SLURM_JWT", None)
    if cluster := _cluster_for(program):
        variables["SLURM_CLUSTERS"] = cluster
    return variables


def _cluster_for(program: str) -> str | None:
    """Only sbatch reads SBATCH_CLUSTERS, but the other commands must look where it has sent the job."""
    if not (name := next(filter(os.environ.get, ("SLURM_CLUSTERS", "SBATCH_CLUSTERS")), None)):
        return None
    cluster = os.environ[name]
    if program in ("srun", "scontrol"):  # they work on our allocation, wherever its submitter's variable points
        cluster = os.environ.get("SLURM_CLUSTER_NAME", cluster)
    if "," in cluster or cluster.lower() == "all":
        raise BadInput(f"{name} is {cluster}, but a job's id holds in one cluster only. Set it to the one to use.")
    return cluster


@contextmanager
def outside_our_allocation(also_without: set[str]) -> Iterator[None]:
    """Hide our job's variables from a library that runs sbatch. submitit's own way also drops SLURM_CONF."""
    kept = environment_for("sbatch").keys() - also_without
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
            command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, env=environment_for(command[0])
        )
    except subprocess.TimeoutExpired:
        raise RetryableError(f"SLURM did not answer `{command[0]}` in {_TIMEOUT_SECONDS} s.") from None
    if done.returncode:
        raise refusal(command[0], done.stderr)
    # With SLURM_CLUSTERS, some versions name the cluster in spite of --noheader.
    return re.sub(r"\ACLUSTER: .*\n", "", done.stdout)


def refusal(program: str, complaint: str) -> BadInput | RetryableError:
    if _OUTAGE.search(complaint):
        hint = "\nIt also hangs up on a SLURM_JWT that has expired or is wrong." if "SLURM_JWT" in os.environ else ""
        return RetryableError(f"SLURM did not answer `{program}`: {complaint.strip()}{hint}")
    return BadInput(f"SLURM refused `{program}`: {complaint.strip()}\nCheck compute.sbatch and compute.processes.")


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
        """Fall back on the last answer, since jobs go on while the controller is down."""
        with suppress(FilterloopError):
            self.jobs(at_most_seconds_old)
        return self._jobs.get(job_id)

    def note_submitted(self, job_id: str, script: Path) -> None:
        with self._asking:
            self._jobs = self._jobs | {job_id: QueuedJob(job_id, "PENDING", "None", script)}


def nodes_of(partition: object) -> list[SlurmNode]:
    """Return the nodes of the named partitions, or else of the default one."""
    nodes: dict[str, SlurmNode] = {}
    for line in ask_slurm("sinfo", "--all", "--noheader", "--Node", "--format=%N|%c|%P|%G|%l|%L").splitlines():
        name, cores, its_partition, gres, limit, default = line.split("|")
        if its_partition.rstrip("*") in str(partition).split(",") if partition else its_partition.endswith("*"):
            longest = max(minutes(limit), nodes[name].most_minutes if name in nodes else 0)
            nodes[name] = SlurmNode(name, int(cores), count_devices(gres), longest, min(longest, minutes(default)))
    if not nodes:
        problem = f"has no partition {partition!r}" if partition else "has no default partition"
        raise BadInput(f"SLURM {problem}. `sinfo` lists those that compute.sbatch.partition can name.")
    return list(nodes.values())


def count_devices(gres: str) -> dict[DeviceType, int]:
    """Parse a GRES string such as `gpu:a100:4(S:0-1),gpu:h100:2`."""
    entries = [entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(",")]
    counts = {
        device: sum(int(entry[-1]) if entry[-1].isdecimal() else 1 for entry in entries if entry[0] == kind.slurm_gres)
        for device, kind in ACCELERATORS.items()
    }
    return {device: count for device, count in counts.items() if count}


def minutes(time: object) -> float:
    """Parse [days-]hours:minutes:seconds and SLURM's shorter forms. Anything else, and 0, is no limit."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time))):
        return math.inf
    parts = [int(part) for part in match[2].split(":")]
    units = (60, 1, 1 / 60) if match[1] or len(parts) == 3 else (1, 1 / 60)
    return 1440 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False)) or math.inf


def require_usable_time(options: Options, nodes: list[SlurmNode]) -> None:
    """sbatch takes a job that is too long for its partition, and leaves it pending."""
    asked, most = minutes(options.get("time")), max(node.most_minutes for node in nodes)
    if most < asked < math.inf and not options.keys() & {"qos", "time-min"}:
        raise BadInput(f"compute.sbatch.time is {options['time']}, but the partition allows {most:g} minutes.")


def grace_within_time_limit(grace_seconds: float, options: Options, nodes: list[SlurmNode]) -> float:
    """Cap the grace period: a job is signalled that long before its limit, and must make progress first."""
    limit = minutes(options["time"]) if "time" in options else min(node.default_minutes for node in nodes)
    return min(grace_seconds, max(LEAST_GRACE_SECONDS, 60 * limit / 3))


def sbatch_options(resources: Resources, grace_seconds: float) -> Options:
    """The user's options override the defaults here."""
    own = resources.stage.sbatch
    for name in own.keys() & _RESERVED_OPTIONS.keys():
        raise BadInput(f"compute.sbatch: {name} cannot be set here; {_RESERVED_OPTIONS[name]}.")
    options: Options = {
        "ntasks": resources.processes,
        "nodes": f"1-{resources.processes}",
        "use-min-nodes": True,
        "requeue": True,
        # The warning of the time limit.
        "signal": f"USR2@{min(_EARLIEST_WARNING_SECONDS, round(grace_seconds) + _SECONDS_TO_REQUEUE)}",
    }
    if resources.device != "cpu":
        if not any(name.startswith(("gpus", "gres", "tres-per")) and name != "gres-flags" for name in own):
            gres, each = ACCELERATORS[resources.device].slurm_gres, resources.devices_each
            options |= {"gpus-per-task": each} if gres == "gpu" else {"tres-per-task": f"gres/{gres}:{each}"}
        if resources.threads and "cpus-per-gpu" not in own:
            options["cpus-per-task"] = resources.threads
    options |= own
    if options["requeue"] is False:
        options["no-requeue"] = True
    return {name: value for name, value in options.items() if value is not False}


def srun_options(options: Options) -> list[str]:
    # A task that ends must not have the others killed while they keep their progress.
    arguments = ["--kill-on-bad-exit=0", "--wait=0", "--export=ALL"]
    if "cpus-per-task" in options:  # srun does not inherit it in every version
        arguments.append(f"--cpus-per-task={options['cpus-per-task']}")
    if each := str(options.get("gpus-per-task", "")).rpartition(":")[2]:
        arguments.append(f"--gpus={int(each) * int(options['ntasks'])}")
    return arguments


def overriding_variables(options: Options) -> set[str]:
    """sbatch lets these beat the options in a script, which is where submitit puts ours."""
    irregular = {"time": "timelimit", "mem": "mem-per-node"}
    return {f"SBATCH_{irregular.get(name, name)}".upper().replace("-", "_") for name in options}


def as_arguments(options: Options) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]

"""Running jobs as steps of the SLURM allocation that we are in."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from filterloop.devices import ACCELERATORS
from filterloop.errors import BadInput
from filterloop.launch.hosts import HostsLauncher
from filterloop.launch.shares import SUPERVISOR, Share, SupervisedJob
from filterloop.launch.slurm.commands import ask_slurm, count_devices, environment_for

# Each step sees all that the job has on its node. The supervisors share that out.
_STEP = ["--nodes=1", "--ntasks=1", "--overlap", "--whole", "--export=ALL", "--quiet", "--job-name=filterloop"]


def is_in_allocation() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


class AllocationLauncher(HostsLauncher):
    def __init__(self, links: Path) -> None:
        if not is_in_allocation():
            raise BadInput("compute.slurm_allocation is `inside`, but this is not run by sbatch or salloc.")
        self._step_options = dict(_step_options(job := os.environ["SLURM_JOB_ID"]))
        if not self._step_options:
            raise BadInput(f"SLURM_JOB_ID is {job}, but that job has no nodes. Unset it to submit jobs.")
        super().__init__(links, dict.fromkeys(self._step_options))

    def start(self, shares: list[tuple[str, Share]]) -> SupervisedJob:
        starts = [(["srun", *self._step_options[host], *_STEP, *SUPERVISOR], share) for host, share in shares]
        return SupervisedJob(starts, environment_for("srun"))


def _step_options(job: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each host's srun options. They name its devices, since what a step inherits varies by job."""
    for part in ask_slurm("scontrol", "--details", "show", "job", job).strip().split("\n\n"):
        group = [f"--het-group={offset}" for offset in re.findall(r"\bHetJobOffset=(\d+)", part)]
        gres_of = {
            host: gres
            for hosts, gres in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", part, re.MULTILINE)
            for host in ask_slurm("scontrol", "show", "hostnames", hosts).split()
        }
        for host, gres in gres_of.items():
            devices = [
                f"--gpus={count}" if device == "cuda" else f"--gres={ACCELERATORS[device].slurm_gres}:{count}"
                for device, count in count_devices(gres).items()
            ]
            # With --nodelist, SLURM 22.05 gives a step no more GPUs than the job's first node has.
            others = ",".join(other for other in gres_of if other != host)
            yield host, [f"--jobid={job}", *group, *([f"--exclude={others}"] if others else []), *devices]

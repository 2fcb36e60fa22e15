"""Running jobs as steps of the SLURM allocation that we are in."""

import os
from pathlib import Path

from filterloop.config.compute import ComputeConfig
from filterloop.errors import BadInput
from filterloop.launch.hosts import HostsLauncher
from filterloop.launch.shares import Share
from filterloop.launch.slurm_commands import ask_slurm, without_our_allocation
from filterloop.launch.supervised import SUPERVISOR, SupervisedJob


def is_in_allocation() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID") and os.environ.get("SLURM_JOB_NODELIST"))


class AllocationLauncher(HostsLauncher):
    def __init__(self, links: Path, settings: ComputeConfig) -> None:
        if not is_in_allocation():
            raise BadInput("compute.slurm_allocation is `inside`, but this is not run by sbatch or salloc.")
        self._job_of = _jobs_by_host()
        super().__init__(links, settings, dict.fromkeys(self._job_of))

    def start(self, shares: list[tuple[str, Share]]) -> SupervisedJob:
        def step(host: str) -> list[str]:
            # Each step sees all that the job has on its node. The supervisors share that out.
            where = [f"--jobid={self._job_of[host]}", f"--nodelist={host}", "--nodes=1", "--ntasks=1"]
            return ["srun", *where, "--overlap", "--export=ALL", "--quiet", "--job-name=filterloop", *SUPERVISOR]

        return SupervisedJob([(step(host), share) for host, share in shares], without_our_allocation())


def _jobs_by_host() -> dict[str, str]:
    """The parts of a heterogeneous job each have an id of their own."""
    parts = [f"_HET_GROUP_{part}" for part in range(int(os.environ.get("SLURM_HET_SIZE", "0")))] or [""]
    return {
        host: os.environ[f"SLURM_JOB_ID{part}"]
        for part in parts
        for host in ask_slurm("scontrol", "show", "hostnames", os.environ[f"SLURM_JOB_NODELIST{part}"]).split()
    }

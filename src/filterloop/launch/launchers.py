"""Opening the launcher that `compute.launcher` names, and cancelling the jobs that a dead run has left."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from pydantic import ValidationError

from filterloop import plugins
from filterloop.config.compute import ComputeConfig
from filterloop.config.operation import Grace
from filterloop.errors import BadInput, did_you_mean
from filterloop.launch.hosts import HostfileLauncher
from filterloop.launch.local.launcher import LocalLauncher
from filterloop.launch.protocol import Launcher, Resources
from filterloop.launch.slurm.allocation import AllocationLauncher, is_in_allocation
from filterloop.launch.workers import LEAST_GRACE_SECONDS, grace_seconds_of
from filterloop.records.jobs import JobFolder, read_job

_BUILT_IN = ("local", "hostfile", "ray", "slurm")
_SETTINGS_OF_A_LAUNCHER = {"launcher", "hostfile", "ssh", "ray_address", "slurm_allocation"}
_MOST_AT_ONCE = 64


class Launchers:
    """The open launchers. There may be several, since rounds can differ in where they run."""

    def __init__(self, links: Path) -> None:
        self._links = links
        self._open: dict[str, Launcher] = {}

    def get(self, settings: ComputeConfig) -> Launcher:
        if (key := settings.model_dump_json(include=_SETTINGS_OF_A_LAUNCHER)) not in self._open:
            self._open[key] = _open(self._links, settings)
        return self._open[key]

    def for_left_jobs(self, settings: ComputeConfig) -> Launcher | None:
        """Return the launcher that can find a dead run's jobs, or None if no job can outlive such a run."""
        if settings.launcher == "slurm" and settings.slurm_allocation != "inside" and find_spec("submitit"):
            # Whether or not we are in an allocation, the run may have been outside one.
            return self.get(settings.model_copy(update={"slurm_allocation": "submit"}))
        return self.get(settings) if plugins.is_reference(settings.launcher) else None

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


def _open(links: Path, settings: ComputeConfig) -> Launcher:
    match settings.launcher:
        case "local":
            return LocalLauncher(links)
        case "hostfile":
            return HostfileLauncher(links, settings)
        case "ray":
            _require_extra("ray", "prefect_ray")
            from filterloop.launch.ray.cluster import RayLauncher

            return RayLauncher(links, settings)
        case "slurm" if settings.slurm_allocation == "inside" or (
            settings.slurm_allocation == "auto" and is_in_allocation()
        ):
            return AllocationLauncher(links)
        case "slurm":
            _require_extra("slurm", "submitit")
            from filterloop.launch.slurm.jobs import SlurmLauncher

            return SlurmLauncher(links)
        case name if plugins.is_reference(name):
            launcher: Launcher = plugins.load(name)(links, settings)
            return launcher
        case name:
            raise BadInput(f"compute.launcher: there is no launcher {name!r}. {did_you_mean(name, _BUILT_IN)}")


def _require_extra(extra: str, module: str) -> None:
    if not find_spec(module):
        raise BadInput(f"compute.launcher is {extra}, which needs filterloop's `{extra}` extra: {module} is missing.")


def cancel_left_jobs(output: Path, launcher: Launcher, grace_seconds: Grace) -> int:
    """Cancel the jobs of the stage with this output folder, and return their number."""
    jobs = map(JobFolder, output.glob("jobs/*"))
    found = (launcher.attach(job, Resources(), _grace_of(job, grace_seconds)) for job in jobs)
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        return len(list(pool.map(lambda handle: handle.cancel(), filter(None, found))))


def _grace_of(folder: JobFolder, setting: Grace) -> float:
    if setting != "auto":
        return setting
    try:
        return grace_seconds_of(read_job(folder.job), setting)
    except (OSError, ValidationError):  # its run died before it had written the job
        return LEAST_GRACE_SECONDS

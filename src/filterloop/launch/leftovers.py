"""Jobs that have outlived the run which submitted them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import ValidationError

from filterloop.config.operation import Grace
from filterloop.launch.grace import LEAST_GRACE_SECONDS, grace_seconds_of
from filterloop.launch.protocol import Launcher, Resources
from filterloop.records.jobs import JobFolder, read_job

_MOST_AT_ONCE = 64


def cancel_left_jobs(output: Path, launcher: Launcher, grace_seconds: Grace) -> int:
    """Those of the stage with this output folder. Returns how many there were."""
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

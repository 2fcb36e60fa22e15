"""Jobs that have outlived the run which submitted them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filterloop.launch.protocol import Launcher, Resources
from filterloop.records.jobs import JobFolder

_MOST_AT_ONCE = 64


def cancel_left_jobs(output: Path, launcher: Launcher, grace_seconds: float) -> int:
    """Those of the stage with this output folder. Returns how many there were."""
    found = (launcher.attach(JobFolder(folder), Resources(), grace_seconds) for folder in output.glob("jobs/*"))
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        return len(list(pool.map(lambda handle: handle.cancel(), filter(None, found))))

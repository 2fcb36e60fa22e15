"""`filterloop stop`. It goes through the run's folder, so it works however the run was started."""

import sys
import time
from contextlib import closing
from pathlib import Path

from filterloop.config.loading import for_round, load_config
from filterloop.errors import BadInput
from filterloop.launch.launchers import Launchers, cancel_left_jobs
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder

_POLL_SECONDS = 0.2


def _cancel_jobs_left_by(run: RunFolder) -> int:
    """Unless another run has taken them over."""
    stage, home = next(reversed(run.summary().stages), None), Home.locate()
    if not (stage and stage.path and stage.state == "failed") or home.is_locked(Path(stage.path).parent.name):
        return 0
    config = for_round(load_config(str(run.config)), stage.round)
    with closing(Launchers(home.subfolder("links"))) as launchers:
        launcher = launchers.for_left_jobs(config.compute)
        return cancel_left_jobs(Path(stage.path), launcher, config.recovery.grace_seconds) if launcher else 0


def stop_run(run: RunFolder) -> None:
    if (summary := run.summary()).state != "running":
        if count := _cancel_jobs_left_by(run):
            print(f"Run {run.name} had ended, but {count} of its jobs had not. They have now.", file=sys.stderr)
            return
        raise BadInput(f"Run {run.name} is not running: its state is {summary.state_text}.")
    run.stop_request.touch()
    print(f"Waiting for run {run.name} to keep its progress and stop.", file=sys.stderr)
    while run.is_alive():
        time.sleep(_POLL_SECONDS)

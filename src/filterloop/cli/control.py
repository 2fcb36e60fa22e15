"""`filterloop logs` and `filterloop stop`. They go through the run's folder, so they work however it was started."""

import sys
import time
from contextlib import closing
from pathlib import Path

from filterloop.config.loading import for_round, load_config
from filterloop.errors import BadInput
from filterloop.launch.launchers import Launchers
from filterloop.launch.leftovers import cancel_left_jobs
from filterloop.report.text import printable
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder

_POLL_SECONDS = 0.2


def show_logs(run: RunFolder, *, follow: bool, workers: bool) -> None:
    shown: dict[int, int] = {}
    while True:
        is_last_look = not (follow and run.is_alive())
        for log in _worker_logs(run) if workers else [run.log]:
            _show_new_lines(log, shown, f"{_writer_of(log)}: " if workers else "")
        if is_last_look:
            return
        time.sleep(_POLL_SECONDS)


def _worker_logs(run: RunFolder) -> list[Path]:
    """Those of the latest stage that has any."""
    found = (sorted(Path(s.path).glob("jobs/*/worker*.log")) for s in reversed(run.summary().stages) if s.path)
    return next(filter(None, found), [])


def _writer_of(log: Path) -> str:
    share = log.stem.partition(".")[2]
    return f"{log.parent.name} part {share}" if share else log.parent.name


def _show_new_lines(log: Path, shown: dict[int, int], prefix: str) -> None:
    try:
        # By inode, because a stage's logs move when it is published.
        identity = log.stat().st_ino
        with log.open("rb") as file:
            file.seek(shown.get(identity, 0))
            lines = [line for line in file if line.endswith(b"\n")]
    except FileNotFoundError:
        return
    shown[identity] = shown.get(identity, 0) + sum(map(len, lines))
    for line in lines:
        print(prefix + printable(line.decode(errors="replace").rstrip("\r\n")), flush=True)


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
    if (state := run.summary().state) != "running":
        if count := _cancel_jobs_left_by(run):
            print(f"Run {run.name} had ended, but {count} of its jobs had not. They have now.", file=sys.stderr)
            return
        raise BadInput(f"Run {run.name} is not running: its state is {state}.")
    run.stop_request.touch()
    print(f"Waiting for run {run.name} to keep its progress and stop.", file=sys.stderr)
    while run.is_alive():
        time.sleep(_POLL_SECONDS)

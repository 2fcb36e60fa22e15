"""`filterloop logs` and `filterloop stop`. They go through the run's folder, so they work however it was started."""

import sys
import time
from pathlib import Path

from filterloop.errors import BadInput
from filterloop.report.text import printable
from filterloop.store.runs import RunFolder

_POLL_SECONDS = 0.2


def show_logs(run: RunFolder, *, follow: bool, workers: bool) -> None:
    shown: dict[object, int] = {}
    while True:
        is_last_look = not (follow and run.is_alive())
        for log in _worker_logs(run) if workers else [run.log]:
            _show_new_lines(log, shown, f"{log.parent.name}: " if workers else "")
        if is_last_look:
            return
        time.sleep(_POLL_SECONDS)


def _worker_logs(run: RunFolder) -> list[Path]:
    """Those of the latest stage that has any."""
    found = (sorted(Path(s.path).glob("jobs/*/worker.log")) for s in reversed(run.summary().stages) if s.path)
    return next(filter(None, found), [])


def _show_new_lines(log: Path, shown: dict[object, int], prefix: str) -> None:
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


def stop_run(run: RunFolder) -> None:
    if (state := run.summary().state) != "running":
        raise BadInput(f"Run {run.name} is not running: its state is {state}.")
    run.stop_request.touch()
    print(f"Waiting for run {run.name} to keep its progress and stop.", file=sys.stderr)
    while run.is_alive():
        time.sleep(_POLL_SECONDS)

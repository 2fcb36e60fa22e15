"""`filterloop logs`: a run's log, or its workers' logs."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from filterloop.cli.options import named_run, traceback_option
from filterloop.report.text import printable

if TYPE_CHECKING:
    from filterloop.store.runs import RunFolder


_POLL_SECONDS = 0.2


@click.command()
@click.argument("run", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.option("--workers", is_flag=True, help="Show what the latest stage's workers print instead.")
@traceback_option
def logs(run: str | None, follow: bool, workers: bool) -> None:
    """Show a run's log."""
    show_logs(named_run(run), follow=follow, workers=workers)


def show_logs(run: "RunFolder", *, follow: bool, workers: bool) -> None:
    from filterloop.runtime.ui.logs import latest_worker_logs, writer_of

    shown: dict[int, int] = {}
    while True:
        is_last_look = not (follow and run.is_alive())
        for log in latest_worker_logs(run.summary()) if workers else [run.log]:
            _show_new_lines(log, shown, f"{writer_of(log)}: " if workers else "", is_last=is_last_look)
        if is_last_look:
            return
        time.sleep(_POLL_SECONDS)


def _show_new_lines(log: Path, shown: dict[int, int], prefix: str, *, is_last: bool) -> None:
    try:
        # By inode, because a stage's logs move when it is published.
        identity = log.stat().st_ino
        with log.open("rb") as file:
            file.seek(shown.get(identity, 0))
            lines = [line for line in file if is_last or line.endswith(b"\n")]
    except FileNotFoundError:
        return
    shown[identity] = shown.get(identity, 0) + sum(map(len, lines))
    for line in b"".join(lines).splitlines():
        print(prefix + printable(line.decode(errors="replace")), flush=True)

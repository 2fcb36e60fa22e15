"""`filterloop gc`: show what can be freed, then free it."""

import json
import sys
from collections.abc import Sequence

import click

from filterloop.errors import BadInput
from filterloop.report.text import printable, size_text
from filterloop.store.garbage import find_garbage, remove_garbage
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder, all_runs, damaged_runs, find_run


def collect(home: Home, forget: Sequence[str], keep: int | None, *, yes: bool, as_json: bool) -> None:
    forgotten = _runs_to_forget(home, forget, keep)
    garbage = find_garbage(home, [run.name for run in forgotten])
    total = sum(item.size for item in garbage)
    lines = [f"{size_text(item.size):>9}  {item.folder.relative_to(home.folder)}: {item.what}" for item in garbage]
    lines += [
        f"No stage can be freed, since {run.damaged_file()} is damaged and that run may need any of them. "
        f"--forget {run.name} gives it up, all but its best model."
        for run in damaged_runs(home)
        if run not in forgotten
    ]
    if forgotten:
        lines.append(f"Runs to forget, all but their best models: {', '.join(run.name for run in forgotten)}.")
    lines.append(f"{size_text(total)} can be freed.")
    if not (forget or keep is not None):
        lines.append("Every run is being kept. To free more, use --forget RUN or --keep N.")
    click.echo(printable("\n".join(lines)), err=as_json)
    freed = 0
    if garbage or forgotten:
        if yes or (sys.stdin.isatty() and click.confirm("Go ahead?", err=True)):
            for run in forgotten:
                run.forgotten_mark.touch()
            freed = remove_garbage(home, garbage)
            click.echo(f"Freed {size_text(freed)}.", err=as_json)
        else:
            click.echo("Nothing was removed. Add --yes to go ahead.", err=True)
    if as_json:
        items = [{"path": str(item.folder), "what": item.what, "bytes": item.size} for item in garbage]
        print(json.dumps({"garbage": items, "bytes": total, "freed_bytes": freed}, indent=1))


def _runs_to_forget(home: Home, names: Sequence[str], keep: int | None) -> list[RunFolder]:
    named = [find_run(home, name) for name in names]
    for run in named:
        if run.is_alive():
            raise BadInput(f"Run {run.name} is running, so it cannot be forgotten.")
    runs = [run for run in all_runs(home) if not run.forgotten_mark.exists()]
    old = [] if keep is None else runs[: max(0, len(runs) - keep)]
    return [run for run in dict.fromkeys([*old, *named]) if not (run.forgotten_mark.exists() or run.is_alive())]

"""`filterloop gc`: showing what can be freed, then freeing it."""

import json

import click

from filterloop.cli.options import is_confirmed, json_option, traceback_option, yes_option
from filterloop.report.text import duration_text, printable, size_text


@click.command()
@click.option("--forget", multiple=True, metavar="RUN", help="Keep nothing of this run but its best model.")
@click.option("--keep", type=click.IntRange(0), metavar="N", help="Forget all but the latest N runs.")
@click.option("--weights", is_flag=True, help="Also free rounds' weights, all but each run's best and latest.")
@yes_option
@json_option
@traceback_option
def gc(forget: tuple[str, ...], keep: int | None, weights: bool, yes: bool, as_json: bool) -> None:
    """Show what no kept run needs, and free it."""
    from filterloop.store.gc.garbage import costs_of_forks, find_garbage, remove_garbage, runs_to_forget
    from filterloop.store.relocation import open_home
    from filterloop.store.runs import damaged_runs

    home = open_home()
    forgotten = runs_to_forget(home, forget, keep)
    found = find_garbage(home, [run.name for run in forgotten])
    garbage = [item for item in found if weights or not item.is_weights]
    total, in_weights = sum(item.size for item in garbage), sum(item.size for item in found if item.is_weights)
    lines = [f"{size_text(item.size):>9}  {item.folder.relative_to(home.folder)}: {item.what}" for item in garbage]
    lines += [
        f"No stage can be freed, since {run.damaged_file()} is damaged and that run may need any of them. "
        f"--forget {run.name} gives it up, all but its best model."
        for run in damaged_runs(home)
        if run not in forgotten
    ]
    if forgotten:
        lines.append(f"Runs to forget, all but their best models: {', '.join(run.name for run in forgotten)}.")
    lines += [
        f"A fork of run {run.name} from round {' or '.join(map(str, rounds))} must then first repeat the "
        f"rounds before it, which took up to {duration_text(seconds)}."
        for run, rounds, seconds in costs_of_forks(home, garbage, forgotten)
    ]
    lines.append(f"{size_text(total)} can be freed.")
    if in_weights and not weights:
        lines.append(
            f"--weights would free {size_text(in_weights)} more: rounds' weights, but the best and the latest."
        )
    if not (forget or keep is not None):
        lines.append("Every run is being kept. To free more, use --forget RUN, --keep N or `filterloop rm RUN`.")
    click.echo(printable("\n".join(lines)), err=as_json)
    freed = 0
    if (garbage or forgotten) and is_confirmed(yes):
        for run in forgotten:
            run.forgotten_mark.touch()
        freed = remove_garbage(home, garbage)
        click.echo(f"Freed {size_text(freed)}.", err=as_json)
    if as_json:
        items = [{"path": str(item.folder), "what": item.what, "bytes": item.size} for item in garbage]
        sizes = {"bytes": total, "freed_bytes": freed, "weights_bytes": in_weights}
        print(json.dumps({"garbage": items, **sizes}, indent=1))

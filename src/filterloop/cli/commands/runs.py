"""Commands that look at runs, stop them, take their results and clear them away."""

from pathlib import Path
from typing import Any

import click

from filterloop.cli.commands.options import guard_option, json_option, named_run, traceback_option

family = click.Group()


@family.command()
@click.argument("run", required=False)
@json_option
@traceback_option
def status(run: str | None, as_json: bool) -> None:
    """Show a run's rounds and stages."""
    from filterloop.report.tables import print_summary

    print_summary(named_run(run).summary(), as_json=as_json)


@family.command()
@click.argument("sample_id")
@click.argument("run", required=False)
@json_option
@traceback_option
def why(sample_id: str, run: str | None, as_json: bool) -> None:
    """Show a sample, each round's evidence on it, and each decision."""
    from filterloop.cli.why import explain_sample

    explain_sample(named_run(run), sample_id, as_json=as_json)


@family.command()
@click.argument("run", required=False)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="The file.  [default: report-RUN.html]")
@click.option(
    "--details",
    type=click.IntRange(0),
    default=1000,
    show_default=True,
    metavar="N",
    help="Samples whose completions are shown.",
)
@click.option(
    "--thumbnails",
    type=click.IntRange(0),
    default=300,
    show_default=True,
    metavar="N",
    help="Those of them whose images and videos are shown.",
)
@json_option
@traceback_option
def report(**options: Any) -> None:
    """Write a run's charts and samples to one HTML file."""
    from filterloop.cli.report import report_run

    report_run(**options)


@family.command()
@click.argument("run", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.option("--workers", is_flag=True, help="Show what the latest stage's workers print instead.")
@traceback_option
def logs(run: str | None, follow: bool, workers: bool) -> None:
    """Show a run's log."""
    from filterloop.cli.logs import show_logs

    show_logs(named_run(run), follow=follow, workers=workers)


@family.command()
@click.argument("run", required=False)
@json_option
@traceback_option
def stop(run: str | None, as_json: bool) -> None:
    """Stop a run so that it can be resumed."""
    from filterloop.cli.stop import stop_run
    from filterloop.report.tables import print_summary

    running = named_run(run)
    stop_run(running)
    print_summary(running.summary(), as_json=as_json)


@family.command()
@click.argument("run", required=False)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="The folder.  [default: export-RUN]")
@click.option("--only", type=click.Choice(["model", "pool"]), help="Leave the other out.")
@click.option(
    "--round",
    "round_number",
    type=click.IntRange(0),
    metavar="N",
    help="The pool for round N.  [default: the last kept]",
)
@click.option("--merge", is_flag=True, help="Fold a LoRA adapter into its base model.")
@guard_option
@json_option
@traceback_option
def export(**options: Any) -> None:
    """Copy out the best model, and a pool in its data's format."""
    from filterloop.cli.export import export_run

    export_run(**options)


@family.command()
@click.option("--forget", multiple=True, metavar="RUN", help="Keep nothing of this run but its best model.")
@click.option("--keep", type=click.IntRange(0), metavar="N", help="Forget all but the latest N runs.")
@click.option("--weights", is_flag=True, help="Also free rounds' weights, all but each run's best and latest.")
@click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
@json_option
@traceback_option
def gc(forget: tuple[str, ...], keep: int | None, weights: bool, yes: bool, as_json: bool) -> None:
    """Show what no kept run needs, and free it."""
    from filterloop.cli.gc import collect
    from filterloop.store.relocation import open_home

    collect(open_home(), forget, keep, weights=weights, yes=yes, as_json=as_json)

"""`filterloop evaluate`: comparing checkpoints and ways of decoding."""

import json
from collections.abc import Sequence
from pathlib import Path

import click

from filterloop.cli.options import json_option, name_option, set_option, traceback_option
from filterloop.cli.run import start
from filterloop.errors import BadInput


@click.command()
@click.argument("config", default="demo-eval")
@set_option
@name_option
@click.option("--rerun", multiple=True, metavar="STAGE", help="Compute a stage although it is cached.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="A new folder for the table, playpen's ARM.val.json and clembench's results.",
)
@click.option("--detach", is_flag=True, help="Run in the background, and print the run's id.")
@json_option
@traceback_option
def evaluate(
    config: str,
    overrides: Sequence[str],
    name: str | None,
    rerun: Sequence[str],
    out: Path | None,
    detach: bool,
    as_json: bool,
) -> None:
    """Compare arms on data sets and dialogue games. CONFIG defaults to demo-eval."""
    from filterloop.api.running import check_request, run_flow
    from filterloop.comparison.evaluation.results import write_results
    from filterloop.report.tables import print_summary
    from filterloop.runtime.request import Request
    from filterloop.store.relocation import open_home

    request, home = Request(config, overrides, rerun=rerun, kind="evaluate", name=name), open_home()
    if out and detach:
        raise BadInput(
            "--out needs the results. Repeat the command with it once the run has ended: all is then cached."
        )
    if out and out.exists() and any(out.iterdir()):
        raise BadInput(f"--out: {out} is not empty, and earlier results would count among the new.")
    if detach:
        start(request, dry_run=False, detach=True, as_json=as_json)
        return
    summary, raise_if_failed = run_flow(check_request(request, home)[0], home)
    if as_json:
        report = summary.evaluation.model_dump(mode="json") if summary.evaluation else {"arms": []}
        print(json.dumps({"run": summary.run, "state": summary.state, "reason": summary.reason} | report, indent=1))
    elif summary.state != "failed":
        print_summary(summary, as_json=False)
    raise_if_failed()
    if out and summary.evaluation:
        write_results(summary, out)

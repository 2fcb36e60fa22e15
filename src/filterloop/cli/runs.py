"""`filterloop runs`, `status`, `diff`, `why` and `stop`."""

import click

from filterloop.cli.options import json_option, named_run, traceback_option


@click.command()
@json_option
@traceback_option
def runs(as_json: bool) -> None:
    """List the runs, the latest last."""
    from filterloop.report.runs import print_runs
    from filterloop.store.relocation import open_home

    print_runs(open_home(), as_json=as_json)


@click.command()
@click.argument("run")
@click.argument("other_run")
@json_option
@traceback_option
def diff(run: str, other_run: str, as_json: bool) -> None:
    """Show how two runs differ in settings and results."""
    from filterloop.comparison.differences import diff_runs
    from filterloop.report.runs import print_diff

    print_diff(diff_runs(named_run(run), named_run(other_run)), as_json=as_json)


@click.command()
@click.argument("run", required=False)
@json_option
@traceback_option
def status(run: str | None, as_json: bool) -> None:
    """Show a run's rounds and stages."""
    from filterloop.report.tables import print_summary

    print_summary(named_run(run).summary(), as_json=as_json)


@click.command()
@click.argument("sample_id")
@click.argument("run", required=False)
@json_option
@traceback_option
def why(sample_id: str, run: str | None, as_json: bool) -> None:
    """Show a sample, each round's evidence on it, and each decision."""
    from filterloop.report.decisions import explain_sample

    explain_sample(named_run(run), sample_id, as_json=as_json)


@click.command()
@click.argument("run", required=False)
@json_option
@traceback_option
def stop(run: str | None, as_json: bool) -> None:
    """Stop a run so that it can be resumed."""
    from filterloop.api.running import stop_run
    from filterloop.report.tables import print_summary

    running = named_run(run)
    stop_run(running)
    print_summary(running.summary(), as_json=as_json)

"""`filterloop rollouts`: what the model wrote in training, and what it earned."""

from typing import Any

import click

from filterloop.cli.options import json_option, named_run, traceback_option


@click.command()
@click.argument("run", required=False)
@click.option(
    "--step",
    type=click.IntRange(1),
    metavar="N",
    help="Only this step, counted from 1 through the whole run as in MLflow's curves.",
)
@click.option("--round", type=click.IntRange(0), metavar="N", help="Only this round. --step then counts within it.")
@click.option("--sample", metavar="ID", help="Only this sample.")
@click.option("--search", metavar="TEXT", help="Only rollouts that hold this text, in any case.")
@click.option("--regex", is_flag=True, help="Read the search as a regular expression.")
@click.option("--in", "within", type=click.Choice(["prompt", "completion"]), help="Search only there.")
@click.option(
    "--limit", type=click.IntRange(0), metavar="N", help="Show the last N.  [default: 64, or all with --json]"
)
@json_option
@traceback_option
def rollouts(
    run: str | None, step: int | None, round: int | None, limit: int | None, as_json: bool, **search: Any
) -> None:
    """Show and search training's prompts, completions, rewards and advantages."""
    from filterloop.report.rollout_listing import Search, print_rollouts

    print_rollouts(named_run(run), round, step, Search.of(**search), limit, as_json=as_json)

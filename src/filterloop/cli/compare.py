"""`filterloop compare`: a config against arms that differ from it in any setting."""

from typing import Any

import click

from filterloop.cli.options import json_option, set_option, traceback_option


@click.command()
@click.argument("config")
@set_option
@click.option(
    "--arm",
    "arms",
    multiple=True,
    metavar="ARM",
    help="A filter policy, KEY=VALUE settings, or both.  [default: none and random]",
)
@click.option("--seeds", type=click.IntRange(2), default=3, show_default=True, help="Runs of each arm.")
@click.option(
    "--by", type=click.Choice(["tokens", "seconds"]), default="tokens", show_default=True, help="What is kept equal."
)
@click.option(
    "--equal-compute/--no-equal-compute",
    default=True,
    show_default=True,
    help="Run each arm until it has spent the config's compute, or for its own rounds.",
)
@click.option("--target", type=click.FloatRange(0, 1), help="Report the compute to reach this validation score.")
@json_option
@traceback_option
def compare(as_json: bool, **options: Any) -> None:
    """Run a config against other settings, with several seeds.

    \b
    filterloop compare mine.yaml --arm train.learning_rate=3e-6 --arm train.learning_rate=1e-5
    filterloop compare mine.yaml --arm none --arm "band train.group_size=16"
    """
    from filterloop.api.running import run_comparison
    from filterloop.report.tables import print_comparison

    print_comparison(run_comparison(**options), as_json=as_json)

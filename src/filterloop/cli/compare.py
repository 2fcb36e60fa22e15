"""`filterloop compare`: a config against control arms."""

from typing import Any

import click

from filterloop.cli.options import json_option, set_option, traceback_option


@click.command()
@click.argument("config")
@set_option
@click.option("--arm", "arms", multiple=True, metavar="POLICY", help="A control.  [default: none and random]")
@click.option("--seeds", type=click.IntRange(2), default=3, show_default=True, help="Runs of each arm.")
@click.option(
    "--by", type=click.Choice(["tokens", "seconds"]), default="tokens", show_default=True, help="What is kept equal."
)
@click.option("--target", type=click.FloatRange(0, 1), help="Report the compute to reach this validation score.")
@json_option
@traceback_option
def compare(as_json: bool, **options: Any) -> None:
    """Run a config against control arms at equal compute."""
    from filterloop.api.running import run_comparison
    from filterloop.report.tables import print_comparison

    print_comparison(run_comparison(**options), as_json=as_json)

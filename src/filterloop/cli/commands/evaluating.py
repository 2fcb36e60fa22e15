"""The command that compares checkpoints and ways of decoding."""

from pathlib import Path
from typing import Any

import click

from filterloop.cli.commands.options import json_option, set_option, traceback_option

family = click.Group()


@family.command()
@click.argument("config", default="demo-eval")
@set_option
@click.option("--rerun", multiple=True, metavar="STAGE", help="Compute a stage although it is cached.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="A new folder for the table, playpen's ARM.val.json and clembench's results.",
)
@click.option("--detach", is_flag=True, help="Run in the background, and print the run's name.")
@json_option
@traceback_option
def evaluate(**options: Any) -> None:
    """Compare arms on data sets and dialogue games. CONFIG defaults to demo-eval."""
    from filterloop.cli.evaluate import evaluate_config

    evaluate_config(**options)

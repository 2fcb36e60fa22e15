"""`filterloop score`: a model's scores on its training samples, for use beside any trainer."""

from collections.abc import Sequence
from pathlib import Path

import click

from filterloop.cli.options import json_option, set_option, traceback_option


@click.command()
@click.argument("config")
@set_option
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Gets the scores, as .jsonl or .parquet.")
@click.option("--rerun", is_flag=True, help="Generate the rollouts again although they are cached.")
@json_option
@traceback_option
def score(config: str, overrides: Sequence[str], out: Path | None, rerun: bool, as_json: bool) -> None:
    """Score a config's model on its training samples."""
    from filterloop.api.running import run_scoring
    from filterloop.report.tables import print_scores

    print_scores(run_scoring(config, overrides, out, rerun=rerun), out, as_json=as_json)

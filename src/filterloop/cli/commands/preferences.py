"""Preference data."""

from pathlib import Path
from typing import Any

import click

from filterloop.cli.commands.options import json_option, traceback_option

family = click.Group()


@family.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="Gets sft/, rm/ and rl/.")
@click.option("--only", multiple=True, type=click.Choice(["sft", "rm", "rl"]), help="Make just this one.")
@click.option("--chosen-only", is_flag=True, help="Leave the rejected replies out of sft.")
@click.option("--copy-to", metavar="URL", help="Also copy the files there, such as s3://BUCKET/FOLDER.")
@click.option("--data-source", metavar="NAME", help="rl's data_source.  [default: a row's own, or FILE's name]")
@click.option("--media-root", metavar="DIRECTORY", help="Where media paths start.  [default: FILE's folder]")
@click.option("--format", "format_name", default="auto", metavar="FILE.py:NAME", help="Rewrites each row first.")
@json_option
@traceback_option
def prepare(**options: Any) -> None:
    """Write preference pairs as verl's sft, rm and rl files.

    FILE may also be a pattern, a URL, or a Hub data set such as Dahoas/full-hh-rlhf.
    """
    from filterloop.cli.prepare import prepare_pairs

    prepare_pairs(**options)

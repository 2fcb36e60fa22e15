"""`filterloop prepare`: the steps of the prepare flow, without the wait for a Prefect server."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from filterloop.cli.options import json_option, traceback_option
from filterloop.report.text import printable

if TYPE_CHECKING:
    from filterloop.records.preferences import Use


@click.command()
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
def prepare(
    files: Sequence[str],
    out: Path,
    only: Sequence["Use"],
    chosen_only: bool,
    copy_to: str | None,
    data_source: str | None,
    media_root: str | None,
    format_name: str,
    as_json: bool,
) -> None:
    # A user's format runs in this process, and its prints must not spoil --json.
    """Write preference pairs as verl's sft, rm and rl files.

    FILE may also be a pattern, a URL, or a Hub data set such as Dahoas/full-hh-rlhf.
    """
    from filterloop.data.preferences.preparing import PairSource, prepare_files
    from filterloop.store.home import Home
    from filterloop.store.remote import Destination

    with redirect_stdout(sys.stderr):
        destination = Destination(copy_to) if copy_to else None
        source = PairSource(files, Home.locate().downloads, format_name, media_root)
        made = prepare_files(source, out, only, chosen_only=chosen_only, data_source=data_source)
        if destination:
            destination.copy(made.out, list(made.files))
            made = made.model_copy(update={"copied_to": copy_to})
    print(made.model_dump_json(indent=1) if as_json else printable("\n".join(made.describe())))

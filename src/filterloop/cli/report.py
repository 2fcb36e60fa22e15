"""`filterloop report`: a run as one HTML file."""

import json
from pathlib import Path
from typing import Any

import click

from filterloop.cli.options import json_option, traceback_option
from filterloop.report.text import size_text


@click.command()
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
@click.option(
    "--rollouts",
    type=click.IntRange(0),
    default=4000,
    show_default=True,
    metavar="N",
    help="Training rollouts that are shown by step.",
)
@json_option
@traceback_option
def report(as_json: bool, **options: Any) -> None:
    """Write a run's charts and samples to one HTML file."""
    from filterloop.report.html.page import write_report
    from filterloop.report.text import sanitize

    source, file = write_report(**options)
    size, left_out = file.stat().st_size, [sanitize(note) for note in source.left_out]
    if as_json:
        print(json.dumps({"run": source.run.name, "path": str(file), "bytes": size, "left_out": left_out}, indent=1))
    else:
        print(sanitize(f"Wrote {file} ({size_text(size)}), on run {source.run.name}."), *left_out, sep="\n  ")

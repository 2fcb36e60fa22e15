"""`filterloop filter`: one filtering step on a file, for use beside any trainer."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from filterloop.cli.options import (
    column_mapping,
    column_option,
    format_option,
    guard_option,
    json_option,
    traceback_option,
)
from filterloop.report.text import printable


@click.command("filter")
@click.argument("file", nargs=-1, required=True, metavar="FILE...")
@click.option("--policy", required=True, metavar="NAME", help="A built-in policy, such as time-r1, or file.py:name.")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="Gets the kept rows, in FILE's format.")
@click.option("--scores", type=click.Path(path_type=Path), help="What `filterloop score --out` wrote for FILE.")
@click.option("--score-column", metavar="NAME", help="Or FILE's own scores.  [default: difficulty / 100, prior_score]")
@format_option
@column_option
@click.option("--max-samples", type=int, help="Keep at most this many.")
@click.option("--low", type=float, help="band keeps scores above this.  [default: 0]")
@click.option("--high", type=float, help="band keeps scores below this.  [default: 1]")
@click.option("--mean", type=float, help="The score that gaussian favours.  [default: 0.3]")
@click.option("--std", type=float, help="The width of gaussian's weights.  [default: 0.2]")
@click.option("--seed", type=click.IntRange(0), default=42, show_default=True, help="For random draws.")
@guard_option
@json_option
@traceback_option
def filter_(format_name: str, columns: Sequence[str], as_json: bool, **options: Any) -> None:
    """Keep the rows of data files that a policy chooses."""
    from filterloop.api import filtering
    from filterloop.curriculum.rules import describe_dropped

    with redirect_stdout(sys.stderr):
        done = filtering.filter(format=format_name, columns=column_mapping(columns), **options)
    if as_json:
        print(json.dumps(vars(done) | {"path": str(done.path)}, indent=1))
        return
    summary = f"Kept {done.kept} of {done.rows} rows in {done.path}. Dropped: {describe_dropped(done.dropped)}."
    print(printable("\n".join([summary, *done.warnings])))

"""`filterloop filter`: one filtering step on a file, for use beside any trainer."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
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
@click.option("--policy", default="adaptive", show_default=True, metavar="NAME", help="Or another, or file.py:name.")
@click.option("--out", type=click.Path(path_type=Path), help="Gets the kept rows, in FILE's format.")
@click.option("--rollouts", multiple=True, metavar="PATTERN", help="A trainer's logs, with a row for each rollout.")
@click.option("--rollout-column", multiple=True, metavar="ROLE=NAME", help="The logs' id, prompt, step and so on.")
@click.option("--score-range", type=(float, float), metavar="LOW HIGH", help="Of the logs' scores.  [default: as seen]")
@click.option("--scores", type=click.Path(path_type=Path), help="What `filterloop score --out` wrote for FILE.")
@click.option("--score-column", metavar="NAME", help="FILE's own scores, or the logs'.  [default: the usual names]")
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
def filter_(
    format_name: str, columns: Sequence[str], rollout_column: Sequence[str], as_json: bool, **options: Any
) -> None:
    """Keep the rows of data files that a policy chooses."""
    from filterloop.api import filtering
    from filterloop.curriculum.rules import describe_dropped
    from filterloop.report.rollout_logs import describe_logs

    options["rollout_columns"] = column_mapping(rollout_column, "--rollout-column")
    with redirect_stdout(sys.stderr):
        done = filtering.filter(format=format_name, columns=column_mapping(columns), **options)
    if as_json:
        print(json.dumps(asdict(done) | {"path": done.path and str(done.path)}, indent=1))
        return
    share = f"{done.kept} of {done.rows} rows"
    summary = f"Kept {share} in {done.path}." if done.path else f"--out FILE would keep {share}."
    lines = [*(describe_logs(done.logs) if done.logs else ()), f"{summary} Dropped: {describe_dropped(done.dropped)}."]
    print(printable("\n".join([*lines, *done.warnings])))

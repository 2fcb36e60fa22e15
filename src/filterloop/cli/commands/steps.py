"""Single steps, for use beside any trainer."""

from pathlib import Path
from typing import Any

import click

from filterloop.cli.commands.options import guard_option, json_option, set_option, traceback_option

family = click.Group()

_format_option = click.option(
    "--format", "format_name", default="auto", metavar="NAME", help="As data.format.  [default: auto]"
)
_column_option = click.option(
    "--column", "columns", multiple=True, metavar="ROLE=NAME", help="As data.columns, one at a time."
)


@family.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@_format_option
@_column_option
@click.option("--media", is_flag=True, help="Also open every image and video.")
@click.option(
    "--media-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where media paths start.  [default: FILE's folder]",
)
@json_option
@traceback_option
def inspect(**options: Any) -> None:
    """Show how data files are read, and what is set aside."""
    from filterloop.cli.inspect import inspect_files

    inspect_files(**options)


@family.command()
@click.argument("file")
@click.option("--reward", required=True, metavar="NAME", help="Such as math, file.py:function, or a reward model.")
@click.option("--mode", metavar="NAME", help="A built-in reward's mode, such as verl.")
@click.option("--option", "options", multiple=True, metavar="KEY=VALUE", help="A keyword argument for the reward.")
@_format_option
@_column_option
@click.option("--concurrency", type=click.IntRange(1), default=1, show_default=True, help="Rows graded at once.")
@click.option("--timeout", type=float, default=60, show_default=True, metavar="SECONDS", help="The limit for one row.")
@json_option
@traceback_option
def grade(**options: Any) -> None:
    """Grade rows that each have a completion and an answer."""
    from filterloop.cli.grade import grade_file

    grade_file(**options)


@family.command()
@click.argument("config")
@set_option
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Gets the scores, as .jsonl or .parquet.")
@click.option("--rerun", is_flag=True, help="Generate the rollouts again although they are cached.")
@json_option
@traceback_option
def score(**options: Any) -> None:
    """Score a config's model on its training samples."""
    from filterloop.cli.score import score_config

    score_config(**options)


@family.command("filter")
@click.argument("file", nargs=-1, required=True, metavar="FILE...")
@click.option("--policy", required=True, metavar="NAME", help="A built-in policy, such as time-r1, or file.py:name.")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="Gets the kept rows, in FILE's format.")
@click.option("--scores", type=click.Path(path_type=Path), help="What `filterloop score --out` wrote for FILE.")
@click.option("--score-column", metavar="NAME", help="Or FILE's own scores.  [default: difficulty / 100, prior_score]")
@_format_option
@_column_option
@click.option("--max-samples", type=int, help="Keep at most this many.")
@click.option("--low", type=float, help="band keeps scores above this.  [default: 0]")
@click.option("--high", type=float, help="band keeps scores below this.  [default: 1]")
@click.option("--mean", type=float, help="The score that gaussian favours.  [default: 0.3]")
@click.option("--std", type=float, help="The width of gaussian's weights.  [default: 0.2]")
@click.option("--seed", type=click.IntRange(0), default=42, show_default=True, help="For random draws.")
@guard_option
@json_option
@traceback_option
def filter_(**options: Any) -> None:
    """Keep the rows of data files that a policy chooses."""
    from filterloop.cli.filter import filter_file

    filter_file(**options)

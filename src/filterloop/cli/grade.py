"""`filterloop grade`: one reward's values for a file of completions, with no model and no config."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from filterloop.cli.options import column_mapping, column_option, format_option, json_option, traceback_option
from filterloop.errors import BadInput
from filterloop.report.text import printable, score_text

if TYPE_CHECKING:
    from filterloop.api.grading import Graded


_REASONS_SHOWN = 5


@click.command()
@click.argument("file")
@click.option("--reward", required=True, metavar="NAME", help="Such as math, file.py:function, or a reward model.")
@click.option("--mode", metavar="NAME", help="A built-in reward's mode, such as verl.")
@click.option("--option", "options", multiple=True, metavar="KEY=VALUE", help="A keyword argument for the reward.")
@format_option
@column_option
@click.option("--concurrency", type=click.IntRange(1), default=1, show_default=True, help="Rows graded at once.")
@click.option("--timeout", type=float, default=60, show_default=True, metavar="SECONDS", help="The limit for one row.")
@json_option
@traceback_option
def grade(
    file: str,
    reward: str,
    mode: str | None,
    options: tuple[str, ...],
    format_name: str,
    columns: tuple[str, ...],
    concurrency: int,
    timeout: float,
    as_json: bool,
) -> None:
    """Grade rows that each have a completion and an answer."""
    from filterloop.api import grading

    arguments = dict(map(_option, options)) | ({} if mode is None else {"mode": mode})
    with redirect_stdout(sys.stderr):
        results = grading.grade(
            file,
            reward,
            options=arguments,
            concurrency=concurrency,
            timeout_seconds=timeout,
            format=format_name,
            columns=column_mapping(columns),
            warn=lambda warning: print(printable(f"Warning: {warning}"), file=sys.stderr),
        )
    if not results:
        raise BadInput(f"{file} has no rows.")
    if as_json:
        ungraded = [{"row": result.row, "reason": result.error} for result in results if result.score is None]
        raw = {"raw": [result.raw for result in results]} if _raw_values(results) else {}
        print(json.dumps({"scores": [result.score for result in results], "ungraded": ungraded} | raw))
    else:
        print("\n".join(f"{result.row}\t{score_text(result.score)}" for result in results))
    print(printable("\n".join(_summary(results))), file=sys.stderr)


def _option(text: str) -> tuple[str, Any]:
    from filterloop.config.yaml_text import parse_yaml

    name, equals, value = text.partition("=")
    if not (name and equals):
        raise BadInput(f"--option {text}: write it as KEY=VALUE.")
    try:
        return name, parse_yaml(value)
    except ValueError as error:
        raise BadInput(f"--option {text}: its value is not valid YAML: {error}") from None


def _raw_values(results: list["Graded"]) -> list[float]:
    return [result.raw for result in results if result.raw is not None]


def _summary(results: list["Graded"]) -> Iterator[str]:
    from statistics import fmean

    from filterloop.records.calibration import Calibration

    scores = [result.score for result in results if result.score is not None]
    yield f"Graded {len(scores)} of {len(results)} rows" + (f", with a mean of {fmean(scores):.3f}." if scores else ".")
    if len(set(raw := _raw_values(results))) > 1:
        fit = Calibration.fit(raw)
        yield f"To spread such replies over 0 to 1: options: {{center: {fit.center:.4g}, scale: {fit.scale:.4g}}}"
    rows_by_reason = defaultdict(list)
    for result in results:
        if result.error:
            rows_by_reason[result.error].append(result.row)
    for reason, rows in sorted(rows_by_reason.items(), key=lambda entry: -len(entry[1]))[:_REASONS_SHOWN]:
        yield f"  {len(rows)} could not be graded, such as row {rows[0]}: {reason}"

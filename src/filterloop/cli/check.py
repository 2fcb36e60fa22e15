"""`filterloop check`."""

import json
import sys

import click

from filterloop.cli.options import json_option, set_option, traceback_option
from filterloop.report.text import printable


@click.command()
@click.argument("config")
@set_option
@click.option("--trial", is_flag=True, help="Also take a few real steps, and project memory, time and disk.")
@click.option("--gpus", metavar="COUNTxGB", help="Check for another machine, such as 8x80: eight GPUs of 80 GB.")
@json_option
@traceback_option
def check(config: str, overrides: tuple[str, ...], trial: bool, gpus: str | None, as_json: bool) -> None:
    """Check a config and its data, print the plan and its memory, and show one prompt."""
    check_config(config, list(overrides), trial=trial, gpus=gpus, as_json=as_json)


def check_config(name: str, overrides: list[str], *, trial: bool, as_json: bool, gpus: str | None = None) -> None:
    from filterloop.api.check import checking

    checked = checking.check(name, overrides, trial=trial, gpus=gpus)
    if not as_json:
        print(printable("\n".join([*checked.lines, *checked.closing])))
        return
    for warning in (line for line in checked.lines if line.lstrip().startswith("Warning")):
        print(warning.strip(), file=sys.stderr)
    print(json.dumps(checked.fields, indent=1))

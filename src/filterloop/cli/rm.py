"""`filterloop rm`: showing what removing runs would free, then removing them."""

import json

import click

from filterloop.cli.options import is_confirmed, json_option, traceback_option, yes_option
from filterloop.report.text import printable, size_text


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@yes_option
@json_option
@traceback_option
def rm(runs: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Remove runs with their models. What other runs need stays."""
    from filterloop.api.removing import find_removal, remove_runs
    from filterloop.report.runs import removal_json, removal_lines
    from filterloop.store.relocation import open_home

    home = open_home()
    removal, freed = find_removal(home, runs), None
    click.echo(printable("\n".join(removal_lines(home, removal))), err=as_json)
    if is_confirmed(yes):
        freed = remove_runs(home, removal)
        click.echo(f"Removed. Freed {size_text(freed)}.", err=as_json)
    if as_json:
        print(json.dumps(removal_json(removal, freed), indent=1))

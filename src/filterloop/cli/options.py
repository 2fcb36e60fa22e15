"""Options and arguments that several commands share."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from filterloop.errors import BadInput

if TYPE_CHECKING:
    from filterloop.store.runs import RunFolder

Command = TypeVar("Command", bound=Callable[..., Any])
WANTS_TRACEBACK = "filterloop.traceback"


def traceback_option(command: Command) -> Command:
    return click.option(
        "--traceback",
        is_flag=True,
        expose_value=False,
        callback=lambda context, _, value: context.meta.update({WANTS_TRACEBACK: value}),
        help="Show where an error was raised.",
    )(command)


def _without_secrets(context: click.Context, option: click.Parameter, overrides: tuple[str, ...]) -> tuple[str, ...]:
    """Overrides become a flow run's parameters, which Prefect stores."""
    from filterloop.config.secrets import may_hold_secrets

    if context.resilient_parsing or not any(map(may_hold_secrets, overrides)):
        return overrides
    from filterloop.config.loading import split_secrets

    storable, secrets = split_secrets(overrides)
    os.environ.update(secrets)
    return tuple(storable)


set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", callback=_without_secrets, help="Change a setting."
)
name_option = click.option("--name", help="A name for the run, which then works wherever RUN does.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document to stdout.")
format_option = click.option(
    "--format", "format_name", default="auto", metavar="NAME", help="As data.format.  [default: auto]"
)
column_option = click.option(
    "--column", "columns", multiple=True, metavar="ROLE=NAME", help="As data.columns, one at a time."
)
guard_option = click.option(
    "--no-formula-guard",
    "guard_formulas",
    is_flag=True,
    callback=lambda context, option, is_given: not is_given,
    help="In CSV and TSV, put no apostrophe before text such as =A1.",
)


def starting_options(command: Command) -> Command:
    options = (
        set_option,
        name_option,
        click.option("--rerun", multiple=True, metavar="STAGE[:ROUND]", help="Compute a stage although it is cached."),
        click.option("--dry-run", is_flag=True, help="List what would be computed, and why."),
        click.option("--detach", is_flag=True, help="Run in the background, and print the run's id."),
        json_option,
        traceback_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


def column_mapping(options: Sequence[str], flag: str = "--column") -> dict[str, str | None]:
    mapping = {}
    for option in options:
        role, equals, column = option.partition("=")
        if not equals:
            raise BadInput(f"{flag} {option!r} should look like prompt=problem.")
        mapping[role.strip()] = None if column in ("", "null") else column
    return mapping


def is_confirmed(yes: bool) -> bool:
    """Ask before a removal if there is a terminal to ask in."""
    if yes or (sys.stdin.isatty() and click.confirm("Go ahead?", err=True)):
        return True
    click.echo("Nothing was removed. Add --yes to go ahead.", err=True)
    return False


def named_run(name: str | None) -> "RunFolder":
    from filterloop.store.relocation import open_home
    from filterloop.store.runs import find_run

    return find_run(open_home(), name)

"""The program: all families of commands, and how an error ends it."""

import io
import os
import sys
from typing import cast

import click

from filterloop.cli.commands import aligning, configs, evaluating, preferences, runs, starting, steps
from filterloop.cli.commands.options import WANTS_TRACEBACK
from filterloop.cli.completion import completing
from filterloop.cli.pipes import outlive_closed_pipes
from filterloop.errors import FilterloopError, explain
from filterloop.faults import is_disk_full
from filterloop.imports import collect_seldom
from filterloop.privacy import turn_off_usage_reports, without_credentials
from filterloop.report.text import printable

_FAMILIES = (
    aligning.family,
    configs.family,
    evaluating.family,
    preferences.family,
    runs.family,
    starting.family,
    steps.family,
)
_NOT_RESUMED = ("compare", "score")
_LONG_RUNNING = ("align", "compare", "evaluate", "resume", "run", "score", "up")
_INTERRUPTED = 130


class _Commands(click.Group):
    """Turns errors into a message and an exit status."""

    def invoke(self, ctx: click.Context) -> None:
        turn_off_usage_reports()
        collect_seldom()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that cannot show a user's text
        try:
            super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            how = "when this is repeated" if ctx.invoked_subcommand in _NOT_RESUMED else "with `filterloop resume`"
            click.echo(f"Interrupted. A run that had begun can go on {how}.", err=True)
            sys.exit(_INTERRUPTED)
        except Exception as error:
            if ctx.meta.get(WANTS_TRACEBACK):
                raise
            error = _unreachable_prefect(error) or error
            hint = (
                "" if isinstance(error, FilterloopError) or is_disk_full(error) else "\nAdd --traceback to see where."
            )
            click.echo(f"Error: {printable(explain(error))}{hint}", err=True)
            sys.exit(getattr(error, "exit_status", 1))


def _unreachable_prefect(error: Exception) -> FilterloopError | None:
    """Prefect's client raises from wherever it is first used, and names no setting."""
    import httpx

    url, cause = os.environ.get("PREFECT_API_URL"), cast(BaseException | None, error)
    while cause and not isinstance(cause, httpx.TransportError | FilterloopError):
        cause = cause.__cause__
    if not (url and isinstance(cause, httpx.TransportError)):
        return None
    server = without_credentials(url).rstrip("/")
    if not without_credentials(str(cause.request.url)).startswith(server):
        return None
    return FilterloopError(
        f"The Prefect server {server} does not answer ({str(cause) or type(cause).__name__}). Start it, or correct "
        "PREFECT_API_URL. Without that variable, a run starts a server of its own."
    )


@click.group(
    cls=_Commands,
    commands=[completing(command) for family in _FAMILIES for command in family.commands.values()],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="filterloop")
@click.pass_context
def main(context: click.Context) -> None:
    """Reinforcement learning in rounds, on the samples that are still worth training on.

    CONFIG is a YAML file or the name of a recipe. RUN is a run's name, and defaults to the latest.
    """
    if context.invoked_subcommand in _LONG_RUNNING:
        outlive_closed_pipes()

"""The program: its commands, and how it deals with an error or a closed pipe."""

import io
import os
import stat
import sys
from typing import Any, TextIO, cast

import click

from filterloop.cli.check import check
from filterloop.cli.compare import compare
from filterloop.cli.completion import add_completion, completion
from filterloop.cli.evaluate import evaluate
from filterloop.cli.export import export
from filterloop.cli.filter import filter_
from filterloop.cli.gc import gc
from filterloop.cli.grade import grade
from filterloop.cli.init import init, schema
from filterloop.cli.inspect import inspect
from filterloop.cli.logs import logs
from filterloop.cli.options import WANTS_TRACEBACK
from filterloop.cli.prepare import prepare
from filterloop.cli.report import report
from filterloop.cli.rm import rm
from filterloop.cli.rollouts import rollouts
from filterloop.cli.run import align, resume, run
from filterloop.cli.runs import diff, runs, status, stop, why
from filterloop.cli.score import score
from filterloop.cli.up import up
from filterloop.errors import FilterloopError, explain
from filterloop.faults import is_disk_full
from filterloop.imports import collect_seldom
from filterloop.privacy import turn_off_usage_reports, without_credentials
from filterloop.report.text import printable

_COMMANDS = (
    *(init, schema, check, completion),
    *(run, align, resume, compare, evaluate, up),
    *(runs, status, logs, why, rollouts, diff, report, stop, export, rm, gc),
    *(inspect, prepare, grade, score, filter_),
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


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            # Redirect the descriptor itself, so that native code and children can write to it too.
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.fileno())
            return len(data)


def _outlive_closed_pipes() -> None:
    """Keep a run going when the reader of its output exits, as `head` does. The run's log keeps every line."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout = _unbreakable(sys.stdout)
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.stderr = _unbreakable(sys.stderr)


def _unbreakable(stream: TextIO) -> TextIO:
    if not stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
        return stream
    stream.flush()
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


@click.group(
    cls=_Commands,
    commands=[add_completion(command) for command in _COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="filterloop")
@click.pass_context
def main(context: click.Context) -> None:
    """Reinforcement learning in rounds, on the samples that are still worth training on.

    CONFIG is a YAML file or the name of a recipe. RUN is a run's name or id, and defaults to the latest.
    """
    if context.invoked_subcommand in _LONG_RUNNING:
        _outlive_closed_pipes()

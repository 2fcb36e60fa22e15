"""The commands and their options."""

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from filterloop.errors import BadInput, FilterloopError, did_you_mean, explain
from filterloop.faults import is_disk_full
from filterloop.imports import collect_seldom, quick_imports
from filterloop.privacy import turn_off_usage_reports
from filterloop.recipes import RECIPES
from filterloop.report.text import printable

if TYPE_CHECKING:
    from filterloop.store.runs import RunFolder

Command = TypeVar("Command", bound=Callable[..., Any])
_WANTS_TRACEBACK = "filterloop.traceback"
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
            click.echo("Interrupted. A run that had begun can go on with `filterloop resume`.", err=True)
            sys.exit(_INTERRUPTED)
        except Exception as error:
            if ctx.meta.get(_WANTS_TRACEBACK):
                raise
            hint = (
                "" if isinstance(error, FilterloopError) or is_disk_full(error) else "\nAdd --traceback to see where."
            )
            click.echo(f"Error: {printable(explain(error))}{hint}", err=True)
            sys.exit(getattr(error, "exit_status", 1))


def _traceback_option(command: Command) -> Command:
    return click.option(
        "--traceback",
        is_flag=True,
        expose_value=False,
        callback=lambda context, _, value: context.meta.update({_WANTS_TRACEBACK: value}),
        help="Show where an error was raised.",
    )(command)


_set_option = click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a setting.")
_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document to stdout.")


def _starting_options(command: Command) -> Command:
    options = (
        _set_option,
        click.option("--rerun", multiple=True, metavar="STAGE[:ROUND]", help="Compute a stage although it is cached."),
        click.option("--dry-run", is_flag=True, help="List what would be computed, and why."),
        click.option("--detach", is_flag=True, help="Run in the background, and print the run's name."),
        _json_option,
        _traceback_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="filterloop")
def main() -> None:
    """Reinforcement learning in rounds, on the samples that are still worth training on.

    CONFIG is a YAML file or the name of a recipe. RUN is a run's name, and defaults to the latest.
    """


@main.command(epilog=f"Recipes: {', '.join(RECIPES)}.")
@click.argument("config", default="demo")
@_starting_options
def run(config: str, overrides: tuple[str, ...], rerun: tuple[str, ...], **how: bool) -> None:
    """Run the loop in this terminal. CONFIG defaults to demo."""
    with quick_imports():
        from filterloop.cli.run import start
        from filterloop.tasks.request import Request

    start(Request(config, overrides, rerun=rerun), **how)


@main.command()
@click.argument("run", required=False)
@click.option(
    "--from-round", type=click.IntRange(0), metavar="N", help="Keep the rounds before N, whatever has changed."
)
@_starting_options
def resume(
    run: str | None, from_round: int | None, overrides: tuple[str, ...], rerun: tuple[str, ...], **how: bool
) -> None:
    """Go on with a run, with the settings that it had."""
    from filterloop.cli.resume import mention_edited_config
    from filterloop.cli.run import start
    from filterloop.tasks.request import Request

    earlier = _find_run(run)
    mention_edited_config(earlier)
    start(Request(overrides=overrides, resume=earlier.name, from_round=from_round, rerun=rerun), **how)


@main.command()
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Listen here. Set a password in PREFECT_SERVER_API_AUTH_STRING.",
)
@click.option("--port", type=click.IntRange(1, 65535), help="Prefect's port.  [default: 4200, or any free one]")
@click.option("--mlflow-port", type=click.IntRange(1, 65535), help="MLflow's port.  [default: 5000, or any free one]")
@click.option("--runs", type=click.IntRange(1), default=1, show_default=True, help="Runs that go on at once.")
@_traceback_option
def up(host: str, port: int | None, mlflow_port: int | None, runs: int) -> None:
    """Serve the Prefect UI, a worker and the MLflow UI until Ctrl-C."""
    from filterloop.cli.up import serve

    serve(host, port, mlflow_port, runs)


@main.command(epilog=f"Recipes: {', '.join(RECIPES)}.")
@click.argument("recipe")
@click.option("--out", type=click.Path(path_type=Path), help="Write this new file instead of printing.")
@_traceback_option
def init(recipe: str, out: Path | None) -> None:
    """Print a commented config to edit."""
    if recipe not in RECIPES:
        raise BadInput(f"There is no recipe {recipe!r}. {did_you_mean(recipe, RECIPES)}")
    text = RECIPES[recipe].read_text(encoding="utf-8")
    if out is None:
        click.echo(text, nl=False)
        return
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise BadInput(f"Cannot create {out}: {error.strerror}.") from None
    click.echo(f"Wrote {out}. Edit it, then: filterloop check {out}", err=True)


@main.command()
@click.argument("config")
@_set_option
@click.option("--trial", is_flag=True, help="Also take a few real steps, and project memory, time and disk.")
@_json_option
@_traceback_option
def check(config: str, overrides: tuple[str, ...], trial: bool, as_json: bool) -> None:
    """Check a config and its data, and show one prompt."""
    from filterloop.cli.check import check_config

    check_config(config, list(overrides), trial=trial, as_json=as_json)


@main.command()
@click.argument("run", required=False)
@_json_option
@_traceback_option
def status(run: str | None, as_json: bool) -> None:
    """Show a run's rounds and stages."""
    from filterloop.report.tables import print_summary

    print_summary(_find_run(run).summary(), as_json=as_json)


@main.command()
@click.argument("sample_id")
@click.argument("run", required=False)
@_json_option
@_traceback_option
def why(sample_id: str, run: str | None, as_json: bool) -> None:
    """Show a sample, each round's evidence on it, and each decision."""
    from filterloop.cli.why import explain_sample

    explain_sample(_find_run(run), sample_id, as_json=as_json)


@main.command()
@click.argument("config")
@_set_option
@click.option("--arm", "arms", multiple=True, metavar="POLICY", help="A control.  [default: none and random]")
@click.option("--seeds", type=click.IntRange(2), default=3, show_default=True, help="Runs of each arm.")
@click.option(
    "--by", type=click.Choice(["tokens", "seconds"]), default="tokens", show_default=True, help="What is kept equal."
)
@click.option("--target", type=click.FloatRange(0, 1), help="Report the compute to reach this validation score.")
@_json_option
@_traceback_option
def compare(**options: Any) -> None:
    """Run a config against control arms at equal compute."""
    from filterloop.cli.compare import compare_config

    compare_config(**options)


@main.command()
@click.argument("run", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.option("--workers", is_flag=True, help="Show what the latest stage's workers print instead.")
@_traceback_option
def logs(run: str | None, follow: bool, workers: bool) -> None:
    """Show a run's log."""
    from filterloop.cli.control import show_logs

    show_logs(_find_run(run), follow=follow, workers=workers)


@main.command()
@click.argument("run", required=False)
@_json_option
@_traceback_option
def stop(run: str | None, as_json: bool) -> None:
    """Stop a run so that it can be resumed."""
    from filterloop.cli.control import stop_run
    from filterloop.report.tables import print_summary

    running = _find_run(run)
    stop_run(running)
    print_summary(running.summary(), as_json=as_json)


@main.command()
@click.option("--forget", multiple=True, metavar="RUN", help="Keep nothing of this run but its best model.")
@click.option("--keep", type=click.IntRange(0), metavar="N", help="Forget all but the latest N runs.")
@click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
@_json_option
@_traceback_option
def gc(forget: tuple[str, ...], keep: int | None, yes: bool, as_json: bool) -> None:
    """Show what no kept run needs, and free it."""
    from filterloop.cli.gc import collect
    from filterloop.store.relocation import open_home

    collect(open_home(), forget, keep, yes=yes, as_json=as_json)


@main.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--format", "format_name", default="auto", metavar="NAME", help="As data.format.  [default: auto]")
@click.option("--column", "columns", multiple=True, metavar="ROLE=NAME", help="As data.columns, one at a time.")
@click.option("--media", is_flag=True, help="Also open every image and video.")
@click.option(
    "--media-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where media paths start.  [default: FILE's folder]",
)
@_json_option
@_traceback_option
def inspect(**options: Any) -> None:
    """Show how data files are read, and what is set aside."""
    from filterloop.cli.inspect import inspect_files

    inspect_files(**options)


@main.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--reward", required=True, metavar="NAME", help="A built-in reward, such as math, or file.py:function.")
@click.option("--mode", metavar="NAME", help="A built-in reward's mode, such as verl.")
@click.option("--option", "options", multiple=True, metavar="KEY=VALUE", help="A keyword argument for the reward.")
@click.option("--concurrency", type=click.IntRange(1), default=1, show_default=True, help="Rows graded at once.")
@click.option("--timeout", type=float, default=60, show_default=True, metavar="SECONDS", help="The limit for one row.")
@_json_option
@_traceback_option
def grade(**options: Any) -> None:
    """Grade rows that each have a completion and an answer."""
    from filterloop.cli.grade import grade_file

    grade_file(**options)


@main.command()
@click.argument("config")
@_set_option
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Gets the scores, as .jsonl or .parquet.")
@click.option("--rerun", is_flag=True, help="Generate the rollouts again although they are cached.")
@_json_option
@_traceback_option
def score(**options: Any) -> None:
    """Score a config's model on its training samples."""
    from filterloop.cli.score import score_config

    score_config(**options)


@main.command("filter")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--policy", required=True, metavar="NAME", help="A built-in policy, such as time-r1, or file.py:name.")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="Gets the kept rows, in FILE's format.")
@click.option("--max-samples", type=int, help="Keep at most this many.")
@click.option("--low", type=float, help="band keeps scores (difficulty / 100) above this.  [default: 0]")
@click.option("--high", type=float, help="band keeps scores below this.  [default: 1]")
@click.option("--mean", type=float, help="The score that gaussian favours.  [default: 0.3]")
@click.option("--std", type=float, help="The width of gaussian's weights.  [default: 0.2]")
@click.option("--seed", type=click.IntRange(0), default=42, show_default=True, help="For random draws.")
@_json_option
@_traceback_option
def filter_(file: Path, policy: str, out: Path, seed: int, as_json: bool, **options: float | None) -> None:
    """Filter one of Time-R1's difficulty files."""
    from filterloop.cli.filter import filter_file

    filter_file(file, out, policy, seed, options, as_json=as_json)


def _find_run(name: str | None) -> "RunFolder":
    from filterloop.store.relocation import open_home
    from filterloop.store.runs import find_run

    return find_run(open_home(), name)

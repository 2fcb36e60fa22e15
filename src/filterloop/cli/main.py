"""The commands and their options."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from filterloop.errors import BadInput, FilterloopError, did_you_mean
from filterloop.privacy import turn_off_usage_reports
from filterloop.recipes import RECIPES
from filterloop.report.text import printable

Command = TypeVar("Command", bound=Callable[..., Any])
_WANTS_TRACEBACK = "filterloop.traceback"
_INTERRUPTED = 130


class _Commands(click.Group):
    """Turns errors into a message and an exit status."""

    def invoke(self, ctx: click.Context) -> None:
        turn_off_usage_reports()
        try:
            super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(_INTERRUPTED)
        except Exception as error:
            if ctx.meta.get(_WANTS_TRACEBACK):
                raise
            known = isinstance(error, FilterloopError)
            message = str(error) if known else f"{type(error).__name__}: {error}\nAdd --traceback to see where."
            click.echo(f"Error: {printable(message)}", err=True)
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


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="filterloop")
def main() -> None:
    """Reinforcement learning in rounds, on the samples that are still worth training on.

    CONFIG is a YAML file or the name of a recipe.
    """


@main.command(epilog=f"Recipes: {', '.join(RECIPES)}.")
@click.argument("config", default="demo")
@_set_option
@_json_option
@_traceback_option
def run(config: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Run the loop in this terminal. CONFIG defaults to demo."""
    from filterloop.cli.run import run_loop

    run_loop(config, list(overrides), as_json=as_json)


@main.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Listen here. The servers ask for no password.")
@click.option("--port", type=click.IntRange(1, 65535), help="Prefect's port.  [default: 4200, or any free one]")
@click.option("--mlflow-port", type=click.IntRange(1, 65535), help="MLflow's port.  [default: 5000, or any free one]")
@_traceback_option
def up(host: str, port: int | None, mlflow_port: int | None) -> None:
    """Serve the Prefect UI, a worker and the MLflow UI until Ctrl-C."""
    from filterloop.cli.up import serve

    serve(host, port, mlflow_port)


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
@_json_option
@_traceback_option
def check(config: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Check a config and its data, and show one prompt."""
    from filterloop.cli.check import check_config

    check_config(config, list(overrides), as_json=as_json)


@main.command()
@click.argument("run", required=False)
@_json_option
@_traceback_option
def status(run: str | None, as_json: bool) -> None:
    """Show a run's rounds and stages. RUN defaults to the latest."""
    from filterloop.report.tables import print_summary
    from filterloop.store.home import Home
    from filterloop.store.runs import read_run

    print_summary(read_run(Home.locate(), run), as_json=as_json)

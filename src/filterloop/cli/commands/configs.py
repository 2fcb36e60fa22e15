"""Commands that write and check a config."""

from pathlib import Path

import click

from filterloop.cli.commands.options import json_option, set_option, traceback_option
from filterloop.errors import BadInput, did_you_mean
from filterloop.recipes import RECIPES

family = click.Group()


@family.command(epilog=f"Recipes: {', '.join(RECIPES)}.")
@click.argument("recipe")
@click.option("--out", type=click.Path(path_type=Path), help="Write this new file instead of printing.")
@traceback_option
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


@family.command()
@click.argument("config")
@set_option
@click.option("--trial", is_flag=True, help="Also take a few real steps, and project memory, time and disk.")
@json_option
@traceback_option
def check(config: str, overrides: tuple[str, ...], trial: bool, as_json: bool) -> None:
    """Check a config and its data, and show one prompt."""
    from filterloop.cli.check import check_config

    check_config(config, list(overrides), trial=trial, as_json=as_json)

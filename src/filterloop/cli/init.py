"""`filterloop init` and `schema`: help with writing a config."""

import json
from pathlib import Path

import click

from filterloop.cli.options import traceback_option
from filterloop.errors import BadInput, did_you_mean
from filterloop.recipes import RECIPES
from filterloop.report.text import printable

_SCHEMA_FILE = "filterloop.schema.json"


@click.command(epilog=f"Recipes: {', '.join(RECIPES)}.")
@click.argument("recipe", nargs=-1, metavar="RECIPE | -- ARGS...")
@click.option(
    "--from",
    "system",
    type=click.Choice(["verl", "trl", "time-r1", "align-anything"]),
    help="Convert the arguments of that system's training script, which follow --.",
)
@click.option("--out", type=click.Path(path_type=Path), help="Write this new file instead of printing.")
@traceback_option
def init(recipe: tuple[str, ...], system: str | None, out: Path | None) -> None:
    """Print a commented config to edit: a recipe, or one from another system's command line."""
    if system:
        from filterloop.api.converting import convert_arguments

        converted = convert_arguments(system, recipe, out.parent if out else Path())
        _deliver(converted.text, out, converted.account)
    elif len(recipe) != 1:
        raise BadInput("Name one recipe, or give --from SYSTEM and a script's arguments. `--help` lists both.")
    elif recipe[0] not in RECIPES:
        raise BadInput(f"There is no recipe {recipe[0]!r}. {did_you_mean(recipe[0], RECIPES)}")
    else:
        _deliver(RECIPES[recipe[0]].read_text(encoding="utf-8"), out, [])


def _deliver(text: str, out: Path | None, account: list[str]) -> None:
    lines = "".join(f"{printable(line)}\n" for line in account)
    if out is None:
        click.echo(text, nl=False)
        click.echo(lines, nl=False, err=True)
        return
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(f"# yaml-language-server: $schema=./{_SCHEMA_FILE}\n{text}")
        out.with_name(_SCHEMA_FILE).write_text(_schema_text(), encoding="utf-8")
    except OSError as error:
        raise BadInput(f"Cannot create {error.filename or out}: {error.strerror}.") from None
    click.echo(lines, nl=False, err=True)
    click.echo(f"Wrote {out}, and {_SCHEMA_FILE} for your editor. Edit it, then: filterloop check {out}", err=True)


@click.command()
@traceback_option
def schema() -> None:
    """Print the JSON Schema of a config, for editors."""
    click.echo(_schema_text(), nl=False)


def _schema_text() -> str:
    from filterloop.config.json_schema import json_schema

    return json.dumps(json_schema(), indent=1) + "\n"

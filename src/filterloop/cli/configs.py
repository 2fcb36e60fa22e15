"""`filterloop init` and `schema`: help with writing a config."""

import json
from pathlib import Path

import click

from filterloop.cli.options import traceback_option
from filterloop.errors import BadInput, did_you_mean
from filterloop.recipes import RECIPES

_SCHEMA_FILE = "filterloop.schema.json"


@click.command(epilog=f"Recipes: {', '.join(RECIPES)}.")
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
            file.write(f"# yaml-language-server: $schema=./{_SCHEMA_FILE}\n{text}")
        out.with_name(_SCHEMA_FILE).write_text(_schema_text(), encoding="utf-8")
    except OSError as error:
        raise BadInput(f"Cannot create {error.filename or out}: {error.strerror}.") from None
    click.echo(f"Wrote {out}, and {_SCHEMA_FILE} for your editor. Edit it, then: filterloop check {out}", err=True)


@click.command()
@traceback_option
def schema() -> None:
    """Print the JSON Schema of a config, for editors."""
    click.echo(_schema_text(), nl=False)


def _schema_text() -> str:
    from filterloop.config.json_schema import json_schema

    return json.dumps(json_schema(), indent=1) + "\n"

"""Shell completion. Each press of Tab starts this program, so nothing here may load a heavy library."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import click
from click.shell_completion import CompletionItem, get_completion_class
from click.types import StringParamType

from filterloop.recipes import RECIPES

_ANY_FILE = "file"

# Both shells put a space after a word, but one that ends in `.`, `=` or `/` goes on. Fish knows that.
_BASH_WITHOUT_SPACE = """
_filterloop_words() {
    _filterloop_completion "$@"
    if [[ ${COMPREPLY[0]} == *[.=/] ]]; then compopt -o nospace; fi
}
complete -o nosort -F _filterloop_words filterloop
"""
_ZSH_ADDING = "compadd -U -V unsorted -a completions"
_ZSH_WITHOUT_SPACE = """compadd -U -V unsorted -S '' -- ${(M)completions:#*[.=/]}
        compadd -U -V unsorted -- ${completions:#*[.=/]}"""


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands in a shell.

    \b
    bash:  eval "$(filterloop completion bash)"
    zsh:   eval "$(filterloop completion zsh)"
    fish:  filterloop completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind
    source = kind(context.find_root().command, {}, "filterloop", "_FILTERLOOP_COMPLETE").source()
    click.echo(source + _BASH_WITHOUT_SPACE if shell == "bash" else source.replace(_ZSH_ADDING, _ZSH_WITHOUT_SPACE))


class _Completed(StringParamType):
    def __init__(self, choices: Callable[[str], Iterable[str]], *, may_be_a_file: bool = False) -> None:
        self._choices = choices
        self._may_be_a_file = may_be_a_file

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        with suppress(OSError):
            if words := [word for word in self._choices(incomplete) if word.startswith(incomplete)]:
                return [CompletionItem(word) for word in dict.fromkeys(words)]
        return [CompletionItem(incomplete, _ANY_FILE)] if self._may_be_a_file else []


def _configs(typed: str) -> list[str]:
    """A shell offers either our words or its files. Where a recipe fits, we must name the files that do too."""
    if not any(name.startswith(typed) for name in RECIPES):
        return []
    plain = sorted(path for path in Path().iterdir() if re.fullmatch(r"\w[\w.+-]*", path.name))
    files = [path.name for path in plain if path.suffix in (".yaml", ".yml")]
    return [*files, *RECIPES, *(f"{path.name}/" for path in plain if path.is_dir())]


def _runs(typed: str) -> list[str]:
    from filterloop.store.home import Home

    summaries = sorted(Home.locate().folder.glob("runs/*/summary.json"), key=lambda file: -file.stat().st_mtime)
    listed = [file for file in summaries if not file.with_name("removed").exists()]
    return [*filter(None, map(_name_in, listed)), *(file.parent.name for file in listed)]


def _name_in(summary: Path) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        name: str = json.loads(summary.read_bytes())["name"]
        # The shell inserts the word unquoted, and the file may be a user's own.
        return name if re.fullmatch(r"\w[\w.+-]*", name) else None
    return None


def _settings(typed: str) -> list[str]:
    """Complete a setting's name one level at a time."""
    from filterloop.config.fields import FIELDS, general, is_block

    start = found[0] if (found := re.match(r"per_round\.\d+\.", typed)) else ""
    block, dot, _ = typed.removeprefix(start).rpartition(".")
    inside = general(block) + dot
    names = (key.removeprefix(inside) for key in FIELDS if key.startswith(inside))
    return [
        f"{start}{block}{dot}{name}{'.' if is_block(inside + name) or name == 'per_round' else '='}"
        for name in names
        if "." not in name
    ]


_BY_PARAMETER = {
    "config": _Completed(_configs, may_be_a_file=True),
    "recipe": _Completed(lambda typed: RECIPES),
    **dict.fromkeys(("run", "other_run", "runs", "forget"), _Completed(_runs)),
    **dict.fromkeys(("overrides", "arms"), _Completed(_settings)),
    **dict.fromkeys(("file", "files", "media_root"), _Completed(lambda typed: (), may_be_a_file=True)),
}


def add_completion(command: click.Command) -> click.Command:
    """Give each text parameter the completions that go with its name."""
    for parameter in command.params:
        if parameter.type is click.STRING:
            parameter.type = _BY_PARAMETER.get(parameter.name or "", click.STRING)
    return command

"""Settings of an outside trainer: a command that takes the place of ours."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from filterloop.config.compute import Text, without_secrets
from filterloop.config.section import (
    PATH,
    Section,
)
from filterloop.config.task import as_list

PATHS = ("model", "data", "output")
NAMES = (*PATHS, "python", "processes", "round", "seed", "steps")
# Other braces stay, such as JSON's and Hydra's ${...}.
PLACEHOLDER = re.compile(rf"(?<!\$)\{{({'|'.join(NAMES)}|(?:train|prompt)\.[\w.]+)\}}")
_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


def _as_words(value: object) -> object:
    if isinstance(value, list):
        return [str(word) if type(word) is int else word for word in value]
    if not isinstance(value, str):
        return value
    words = shlex.split(value.replace("\\\n", " "))
    if operators := _SHELL_OPERATORS.intersection(words):
        raise ValueError(f"no shell runs it, so `{min(operators)}` would be an argument. Put such lines in a script")
    return words


def _checked(words: list[str]) -> list[str]:
    if missing := [name for name in PATHS if name not in placeholders_in(words)]:
        raise ValueError(f"it needs {{model}}, {{data}} and {{output}}, and has no {{{missing[0]}}}")
    if re.match(r"\w+=", words[0]):
        raise ValueError("no shell runs it, so it cannot begin with a variable. Set that in compute.train.env")
    # As assignments, so that `--hub-token VALUE` is seen too.
    without_secrets(re.sub(r"--([\w-]+)[ =](?!-)", lambda flag: f"{flag[1].replace('-', '_')}=", " ".join(words)))
    return words


def _inside_output(pattern: str) -> str:
    if not pattern or PurePath(pattern).is_absolute() or ".." in PurePath(pattern).parts:
        raise ValueError("should be a path inside {output}, such as final or global_step_*/actor/huggingface")
    return pattern


class OutsideConfig(Section):
    command: Annotated[Annotated[list[Text], AfterValidator(_checked)] | None, BeforeValidator(_as_words)] = None
    """A command that trains `{model}` on `{data}` and saves it in `{output}`, in place of our trainer."""
    folder: Annotated[str | None, PATH] = None
    """Where it runs. Unset: the folder of the file that gives the command."""
    data: Literal["original", "trl"] = "original"
    """`{data}` is the pool in the format that came in, or as JSON Lines for TRL, with `prompt.template` applied."""
    result: Annotated[str, AfterValidator(_inside_output)] | None = None
    """The trained model's folder inside `{output}`, or a pattern. Unset: `{output}` itself, or else its last model."""
    launch: Literal["once", "per-process"] = "once"
    """Run it `once`, with all of one host's devices, or `per-process` with the variables that torchrun sets."""
    files: Annotated[list[str], BeforeValidator(as_list), PATH] = Field([])
    """Files that it reads, beside the scripts and configs that it names. Editing one trains again."""


def placeholders_in(words: list[str]) -> set[str]:
    return {name for word in words for name in PLACEHOLDER.findall(word)}


def filled(words: list[str], values: Mapping[str, Any]) -> list[str]:
    """Fill in the placeholders. A value never splits a word, and a placeholder without a value stays."""

    def text(found: re.Match[str]) -> str:
        value = values.get(found[1], found[0])
        return str(value) if isinstance(value, str | PurePath) else json.dumps(value)

    return [PLACEHOLDER.sub(text, word) for word in words]

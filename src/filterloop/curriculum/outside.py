"""Which settings reach an outside trainer."""

import shlex
from typing import Any

from filterloop.config.fields import FIELDS, flatten
from filterloop.config.outside import NAMES, placeholders_in
from filterloop.config.schema import Config
from filterloop.errors import BadInput, did_you_mean

# The loop itself reads these, or they are in the data file.
_HEEDED = ("train.outside", "train.group_size", "train.prompts_per_step", "train.order")
_OF_THE_PROMPT = ("prompt.chat_template", "prompt.chat_template_args", "prompt.stop", "prompt.truncation")


def passed_settings(config: Config) -> dict[str, Any]:
    """Return the value of each setting that the command names."""
    values = {}
    for name in sorted(placeholders_in(config.train.outside.command or []) - set(NAMES)):
        value: Any = config.model_dump(mode="json")
        if name not in FIELDS:
            raise BadInput(f"train.outside.command: there is no setting {name}. {did_you_mean(name, FIELDS)}")
        for part in name.split("."):
            value = value[part] if value else None
        if value is None:
            raise BadInput(f"train.outside.command has {{{name}}}, which is unset.")
        values[name] = value
    return values


def require_usable(config: Config) -> None:
    passed, train = passed_settings(config), config.train
    if train.checkpoint != "latest":
        raise BadInput("train.checkpoint: an outside trainer gives one model. train.outside.result says which.")
    if train.carry.keyed():
        raise BadInput("train.carry: an outside trainer starts each round from the weights alone. Unset it.")
    if train.lora and not any(name.startswith("train.lora") for name in passed):
        raise BadInput(
            "train.lora does not reach an outside trainer. Unset it, or pass it on, as with {train.lora.rank}. "
            "An adapter that the trainer saves is merged."
        )


def describe_unheeded(config: Config) -> str | None:
    """Return a warning of the changed settings that the outside trainer never gets."""
    outside = config.train.outside
    named = placeholders_in(outside.command or [])
    heeded = (*_HEEDED, *named, *(("train.steps", "train.epochs") if "steps" in named else ()))
    changed = [name for name, _ in flatten(config.train.keyed(), "train.")]
    changed += [f"train.loss.{name}" for name in config.train.loss.chosen_functions()]
    of_the_prompt = _OF_THE_PROMPT + (("prompt.system", "prompt.template") if outside.data == "original" else ())
    changed += [name for name in of_the_prompt if name.removeprefix("prompt.") in config.prompt.keyed()]
    if not (unheeded := [name for name in changed if not f"{name}.".startswith(tuple(f"{h}." for h in heeded))]):
        return None
    return (
        f"The outside trainer is not given {', '.join(unheeded)}. Its command can name a setting as {{{unheeded[0]}}}."
    )


def describe_round(config: Config) -> str:
    """Return what `check` prints about an outside trainer's round."""
    command = f"Each round is trained by: {shlex.join(config.train.outside.command or [])}"
    return "\n".join(filter(None, (command, describe_unheeded(config))))

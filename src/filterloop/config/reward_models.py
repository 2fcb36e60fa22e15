"""The options of a reward that is a model."""

from typing import Any, Literal, TypeVar

from pydantic import Field, PositiveFloat, ValidationError

from filterloop.config.section import Section
from filterloop.config.task import PromptConfig, RewardPart
from filterloop.errors import BadInput, did_you_mean

Block = TypeVar("Block", bound=Section)

TO_BE_TRAINED = "align:"
"""Starts the name of a model that a later stage makes."""


class ModelOptions(Section):
    center: float | None = None
    scale: PositiveFloat | None = None
    device: Literal["auto", "cpu"] = "auto"
    prompt: dict[str, Any] = Field({})


def model_options(part: RewardPart) -> ModelOptions:
    return _validated(ModelOptions, part.options, "options")


def model_prompt(part: RewardPart, policy: PromptConfig) -> PromptConfig:
    """The model is asked what the policy was asked, but in its own chat template."""
    cut = ("max_tokens", "truncation") if policy.truncation not in (None, "error") else ()
    shared = policy.model_dump(include={"system", "template", "chat_template_args", *cut})
    return _validated(PromptConfig, shared | model_options(part).prompt, "options.prompt")


def _validated(kind: type[Block], values: dict[str, Any], key: str) -> Block:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        names, cause = list(map(str, problem["loc"][:1])), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            cause = f"a model has no such option. {did_you_mean(names[0], kind.model_fields)}"
        raise BadInput(f"{'.'.join(['reward', key, *names])}: {cause}") from None

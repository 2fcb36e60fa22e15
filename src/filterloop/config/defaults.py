"""The defaults that depend on the model, the data or another setting.

Each is written into the config as a plain value, so cache keys and saved configs hold it like one that was typed. A
field's own default is only the value that keys leave out. That must never change, but the rules here may.
"""

from collections.abc import Mapping
from typing import Any

from filterloop.config.schema import Config
from filterloop.config.section import Section
from filterloop.config.task import AUTO

COMPLETION_TOKENS, STEPS = "prompt.max_completion_tokens", "train.steps"
DEPENDENT_DEFAULTS = ("data.validation", COMPLETION_TOKENS, STEPS, "train.epochs", "train.learning_rate")

_LORA_LEARNING_RATE = 1e-5
_MOST_STEPS = 100
_COMPLETION_TOKENS, _LONG_COMPLETION_TOKENS = 1024, 4096


def with_defaults(config: Config, given: Mapping[str, Any]) -> Config:
    """Fill in what `given`, the config's document, leaves out. A setting that it names is kept, even if null."""
    data, prompt, train = (given.get(block) or {} for block in ("data", "prompt", "train"))
    values: dict[str, Any] = {}
    undecided = {STEPS, "train.epochs"} if not train.keys() & {"steps", "epochs"} else set()
    if "validation" not in data and config.data.train and not config.align:
        values["data.validation"] = {"validation": AUTO}
    if "learning_rate" not in train and config.train.lora and not config.train.outside.command:
        values["train.learning_rate"] = _LORA_LEARNING_RATE
    if "max_completion_tokens" not in prompt:
        values[COMPLETION_TOKENS] = completion_tokens(config, context=None, reasons=False)
        undecided.add(COMPLETION_TOKENS)
    return decided(config, values).leaving_undecided(undecided)


def completion_tokens(config: Config, context: int | None, *, reasons: bool) -> int:
    """Return the default length limit for a model with this context, which may think before it answers."""
    wanted = _LONG_COMPLETION_TOKENS if reasons or config.has_episodes else _COMPLETION_TOKENS
    if context:
        beside_the_prompt = context - (config.prompt.max_tokens or context)
        wanted = min(wanted, max(context // 4, beside_the_prompt))
    # Validation must not cut off what training has taught.
    return max(wanted, config.train.max_completion_tokens or 0)


def round_steps(config: Config, samples: int) -> int | None:
    """Return the default for `train.steps`. None stands for one epoch."""
    train = config.train
    # In a fixed order, short rounds would never reach the end of the pool. An outside trainer may ignore steps.
    can_be_short = train.order == "shuffled" and not train.outside.command
    return _MOST_STEPS if can_be_short and train.steps_per_epoch(samples) > _MOST_STEPS else None


def decided(config: Config, values: Mapping[str, Any]) -> Config:
    """Return the config with these values, each of a setting that is directly in a block."""
    blocks: dict[str, Section] = {}
    for key, value in values.items():
        block, name = key.split(".")
        blocks[block] = blocks.get(block, getattr(config, block)).model_copy(update={name: value})
    return config.model_copy(update=blocks).leaving_undecided(config.undecided - values.keys())


def without_undecided(config: Config, document: dict[str, Any]) -> dict[str, Any]:
    """Return a dump of the config without the values that only stand in until a run has decided them."""
    for key in config.undecided:
        block, name = key.split(".")
        document = document | {block: {other: value for other, value in document[block].items() if other != name}}
    return document

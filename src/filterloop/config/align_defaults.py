"""What an `align` block implies for the loop's settings."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from filterloop.config.align import TRAINED_REWARD_MODEL, AlignConfig
from filterloop.config.schema import Config
from filterloop.config.task import DataConfig, RewardPart, model_options
from filterloop.errors import BadInput

HELD_OUT_SET = "held-out"


def with_implied(document: dict[str, Any]) -> dict[str, Any]:
    """Fill in the settings that `align` implies. Values of the wrong shape are left for validation to explain."""
    data, train = document.get("data") or {}, document.get("train") or {}
    if document.get("align") is None or not (isinstance(data, dict) and isinstance(train, dict)):
        return document
    try:
        implied = _implied_data(AlignConfig.model_validate(document["align"]))
    except ValidationError:
        implied = {"train": "unknown"}  # so that the block's own fault is the only one that is reported
    return document | {
        "reward": document.get("reward") or {"model": TRAINED_REWARD_MODEL},
        "data": data | {name: data.get(name) or value for name, value in implied.items()},
        "train": _with_implied_training(train),
    }


def without_implied(config: Config) -> dict[str, Any]:
    """Return the config to save. Without implied data, the prompts follow the pairs if a resume names others."""
    document = config.model_dump(mode="json")
    for name, value in _implied_data(config.align).items() if config.align else ():
        if document["data"][name] == value:
            del document["data"][name]
    return document


def trains_reward_model(config: Config) -> bool:
    return any(part.model == TRAINED_REWARD_MODEL for part in config.reward)


def with_trained_model(config: Config, folder: Path) -> Config:
    def trained(part: RewardPart) -> RewardPart:
        # It must be shown prompts as it was in training, and a reward model's own chat template is otherwise applied.
        options = {"prompt": {"chat": False} | model_options(part).prompt} if config.prompt.chat is False else {}
        return part.model_copy(update={"model": str(folder), "options": part.options | options})

    parts = [trained(part) if part.model == TRAINED_REWARD_MODEL else part for part in config.reward]
    return config.model_copy(update={"reward": parts})


def pairs_data(config: Config) -> DataConfig:
    """Return the data settings for the pairs: those under `data`, with the held-out pairs as the test split."""
    assert config.align
    own = {"train": config.align.preferences, "test": config.align.held_out, "limit": config.align.limit}
    return config.data.model_copy(update=own | {"validation": {}})


def sft_data(config: Config) -> DataConfig | None:
    """Return the data settings for SFT's own files, or None if it has none."""
    if not (config.align and config.align.sft.data):
        return None
    return config.data.model_copy(
        update={"train": config.align.sft.data, "validation": {}, "test": None, "limit": None}
    )


def require_its_command(config: Config, *, aligns: bool) -> None:
    if aligns and not config.align:
        raise BadInput(
            "There is nothing to do before the loop. Give align.preferences, or start it with `filterloop run`. "
            "`filterloop init demo-align` prints an example."
        )
    if config.align and not aligns:
        raise BadInput("A config with an `align` block is for `filterloop align`, or the deployment align/align.")
    if trains_reward_model(config) and not (config.align and config.align.preferences):
        raise BadInput("reward: give align.preferences to train a reward model on, or name one in reward.model.")


def _with_implied_training(given: dict[str, Any]) -> dict[str, Any]:
    train = {"algorithm": "ppo"} | given
    if train["algorithm"] == "ppo" and isinstance(carry := given.get("carry") or {}, dict):
        # A reference that moved on each round would let the policy drift to where the reward model knows nothing.
        return train | {"carry": {"reference": True} | carry}
    return train


def _implied_data(align: AlignConfig) -> dict[str, Any]:
    if not align.preferences:
        return {}
    return {
        "train": align.preferences,
        "validation": {HELD_OUT_SET: align.held_out_sources},
        "test": align.held_out_sources,
    }

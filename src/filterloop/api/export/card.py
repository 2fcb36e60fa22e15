"""An exported model's card. It holds numbers, settings and public names, and none of the user's paths or prompts."""

import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import ModelCardData

from filterloop.config.schema import Config
from filterloop.config.task import RewardPart
from filterloop.media.models import family_of
from filterloop.plugins import is_reference
from filterloop.records.summary import RunSummary
from filterloop.report.text import round_title, score_text
from filterloop.store.model_copies import hub_name

_HUB_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)")


def model_card(repo: str, summary: RunSummary, config: Config, model: Path, *, is_adapter: bool) -> str:
    """`model` is the folder with the config of the whole model, which for an adapter is its base."""
    base = hub_name(Path(summary.starting_model[0])) if summary.starting_model else None
    sees_media, algorithm = bool(family_of(model)), config.train.algorithm
    datasets = sorted({found[1] for found in map(_HUB_DATASET.match, config.data.train) if found})
    is_ours = not config.train.outside.command
    metadata = ModelCardData(
        base_model=base,
        datasets=datasets or None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="image-text-to-text" if sees_media else "text-generation",
        tags=["filterloop", "reinforcement-learning", *([algorithm] if is_ours else [])],
    )
    loader = "AutoModelForImageTextToText" if sees_media else "AutoModelForCausalLM"
    processor = "AutoProcessor" if sees_media else "AutoTokenizer"
    lines = [
        *("---", metadata.to_yaml(), "---", "", f"# {repo.partition('/')[2]}", ""),
        " ".join(_introduction(summary, config, base, is_adapter=is_adapter)),
        *("", "```python", f"from transformers import {loader}, {processor}", ""),
        f'model = {loader}.from_pretrained("{repo}")',
        f'{"processor" if sees_media else "tokenizer"} = {processor}.from_pretrained("{repo}")',
        *("```", *_scores(summary), *(_settings(config) if is_ours else ())),
    ]
    return "\n".join([*lines, ""])


def _introduction(summary: RunSummary, config: Config, base: str | None, *, is_adapter: bool) -> Iterator[str]:
    assert summary.best
    origin = f"`{base}`" if base else "a model that is not on the Hub"
    kind = "This LoRA adapter" if is_adapter else "This model"
    yield f"{kind} comes from a reinforcement learning run of filterloop, which started from {origin}."
    if summary.best.round is None:
        yield "No round beat the weights that the loop began with, so these are those weights."
    else:
        yield f"It is the checkpoint of round {summary.best.round}."
    if summary.best.doubt:
        yield "The run warned of signs that its training went wrong."
    if config.prompt.system or config.prompt.template != "{prompt}" or config.has_episodes:
        yield "It was trained with a system message, a prompt template or tools, which are not included."


def _scores(summary: RunSummary) -> list[str]:
    rows = [(f"validation, {round_title(number)}", score) for number, score in summary.comparable_scores.items()]
    rows += [("test, start", summary.test.start), ("test, this model", summary.test.best)] if summary.test else []
    lines = [f"| {name} | {score_text(score)} |" for name, score in rows if score is not None]
    heading = ["", "## Scores", "", "Each is a mean task score from 0 to 1, by the run's own reward and data.", ""]
    return [*heading, "| measured on | score |", "|---|---|", *lines] if lines else []


def _settings(config: Config) -> list[str]:
    train = config.train
    rows = {
        "algorithm": train.algorithm.upper(),
        "reward": ", ".join(map(_reward_name, config.reward)),
        "batch": f"{train.prompts_per_step} prompts x {train.group_size} rollouts",
        "learning rate": f"{train.learning_rate:g}, {train.schedule.kind}",
        "KL coefficient": f"{(train.ppo if train.algorithm == 'ppo' else train.loss).kl_weight:g}",
        "LoRA": f"rank {train.lora.rank}, alpha {train.lora.alpha:g}" if train.lora else "none",
        "longest completion": f"{config.training_completion_tokens} tokens",
    }
    note = ["", "Some rounds had settings of their own."] if config.per_round else []
    table = [f"| {name} | {value} |" for name, value in rows.items()]
    return ["", "## Training", "", "| setting | value |", "|---|---|", *table, *note]


def _reward_name(part: RewardPart) -> str:
    return "a reward model" if part.model else "a custom function" if is_reference(part.name) else f"`{part.name}`"

"""Graded completions, and the requests that they answer."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pyarrow as pa

from filterloop.config.curriculum import RolloutPlan
from filterloop.config.schema import RolloutSpec
from filterloop.files.hashing import canonical_json
from filterloop.records.samples import Sample
from filterloop.records.stored import Record, read_table, write_rows, write_table

Split = Literal["train", "validation", "test"]
FinishReason = Literal["stop", "length", "max_turns"]
EPISODE_COUNTS = ("turns", "tool_calls", "failed_calls")
"""The columns of an episode whose means are metrics."""


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on `parts` alone, so that no result depends on the order of the work."""
    return int.from_bytes(hashlib.sha256(canonical_json(parts).encode()).digest()[:8]) >> 1


class Sampling(Record):
    temperature: float
    top_p: float
    top_k: int
    max_tokens: int


class GroupRequest(Record):
    """Some rollouts of one sample."""

    sample: Sample
    split: Split
    rollouts: int
    sampling: Sampling
    seed: int
    """Rollout i is sampled with derive_seed(seed, i)."""


def plan_groups(
    samples: Iterable[Sample], split: Split, plan: RolloutPlan, max_tokens: int, seed_parts: tuple[object, ...]
) -> Iterator[GroupRequest]:
    """Return a request for each sample. `seed_parts` tells these rollouts from all others of the run."""
    sampling = Sampling(temperature=plan.temperature, top_p=plan.top_p, top_k=plan.top_k, max_tokens=max_tokens)
    return (
        GroupRequest(
            sample=sample,
            split=split,
            rollouts=plan.rollouts,
            sampling=sampling,
            seed=derive_seed(*seed_parts, split, sample.set, sample.id),
        )
        for sample in samples
    )


def plan_training_groups(
    samples: Iterable[Sample], rollouts: int, config: RolloutSpec, seed_parts: tuple[object, ...]
) -> Iterator[GroupRequest]:
    train = config.train
    # The plan needs no validation: a group that can only repeat itself is refused when the config is loaded.
    plan = RolloutPlan.model_construct(
        rollouts=rollouts, temperature=train.temperature, top_p=train.top_p, top_k=train.top_k
    )
    return plan_groups(samples, "train", plan, config.training_completion_tokens, seed_parts)


@dataclass(frozen=True)
class Rollout:
    sample_id: str
    split: Split
    set: str
    source: str | None
    index: int
    checkpoint: str
    """The digest of the weights that were loaded."""
    step: int
    """Training steps taken since those weights were loaded. So the rollouts of the first step have 0."""
    text: str
    """The completion. In an episode it is the policy's last reply, without its tool calls."""
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    """The tokens that the policy sampled."""
    parts: dict[str, float | None]
    reward: float | None
    score: float | None
    """The task score, from 0 to 1. Like the reward, it is missing if the rollout could not be graded."""
    error: str | None
    opening: str | None = None
    """The start of the assistant's turn that the prompt held."""
    retagged: str | None = None
    """The text with its reasoning in `<think>` tags, where that differs. Only held-out rollouts are read again."""
    messages: str | None = None
    """An episode's messages after the prompt, as JSON. Only an episode has this field and those below."""
    observation: str | None = None
    """What the environment added to the prompt when it was reset."""
    turns: int | None = None
    tool_calls: int | None = None
    failed_calls: int | None = None
    observation_tokens: int | None = None
    """The tokens between the policy's turns. They count towards the token limit, and are not trained on."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The numbers that the user's rewards have logged for it or for its group."""
    extras: str | None = None
    """The columns that the user's rewards have logged for it, as a JSON object."""
    lag: int = 0
    """How many steps older than `step` the weights were that sampled it. With `train.overlap` that is 1."""


ROLLOUT_SCHEMA = pa.schema(
    {
        "sample_id": pa.string(),
        "split": pa.string(),
        "set": pa.string(),
        "source": pa.string(),
        "index": pa.int32(),
        "checkpoint": pa.string(),
        "step": pa.int32(),
        "text": pa.string(),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int32(),
        "completion_tokens": pa.int32(),
        "parts": pa.map_(pa.string(), pa.float64()),
        "reward": pa.float64(),
        "score": pa.float64(),
        "error": pa.string(),
        "opening": pa.string(),
        "retagged": pa.string(),
        "messages": pa.string(),
        "observation": pa.string(),
        "turns": pa.int32(),
        "tool_calls": pa.int32(),
        "failed_calls": pa.int32(),
        "observation_tokens": pa.int32(),
        "metrics": pa.map_(pa.string(), pa.float64()),
        "extras": pa.string(),
        "lag": pa.int32(),
    }
)


def write_rollouts(path: Path, rollouts: Iterable[Rollout]) -> None:
    write_rows(path, map(vars, rollouts), ROLLOUT_SCHEMA)


def write_training_rollouts(path: Path, rollouts: Iterable[Rollout]) -> None:
    """In this file `step` is the step that trained on the rollout, counted from 1 as in MLflow."""
    write_table(path, pa.Table.from_pylist(list(map(vars, rollouts)), ROLLOUT_SCHEMA), from_one="step")


def read_rollouts(path: Path) -> list[Rollout]:
    return rollouts_in(read_table(path))


def rollouts_in(table: pa.Table | pa.RecordBatch) -> list[Rollout]:
    rows = table.to_pylist()
    return [Rollout(**row | {name: dict(row.get(name) or ()) for name in ("parts", "metrics")}) for row in rows]

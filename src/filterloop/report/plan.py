"""The plan that `check` prints: how much a run trains and generates, if its filter drops nothing."""

from collections.abc import Iterator
from typing import Self

from filterloop.config.loading import for_round
from filterloop.config.schema import Config
from filterloop.curriculum.policies import policy_of
from filterloop.memory.cures import gib
from filterloop.records.intake import IntakeReport
from filterloop.records.stored import Record


class Rollouts(Record):
    """The most that the whole run generates."""

    training: int
    scoring: int
    validation: int
    test: int

    @property
    def total(self) -> int:
        return self.training + self.scoring + self.validation + self.test


class Plan(Record):
    """Single values are those of round 0."""

    rounds: int
    steps: list[int]
    """The steps of each round."""
    steps_per_epoch: int
    checkpoints: list[int]
    """The checkpoints that each round saves."""
    prompts_per_step: int
    group_size: int
    rollouts: Rollouts
    learning_rate: float
    schedule: str
    lora_rank: int | None
    longest_prompt_tokens: int
    max_prompt_tokens: int | None
    max_completion_tokens: int
    max_training_completion_tokens: int
    context_tokens: int | None
    peak_memory_bytes: int | None
    """The most that any stage needs of one device, by its memory plan."""

    @classmethod
    def of(cls, config: Config, data: IntakeReport, context: int | None, peak_memory_bytes: int | None) -> Self:
        validation = sum(data.validation.values()) * config.select.rollouts
        validations, training, scoring, pool = int(config.baseline.enabled), 0, 0, data.train
        if config.baseline.score_pool:
            scoring, pool = policy_of(config).scoring.most_rollouts(pool, pool), _pool_after_filter(config, pool)
        steps, checkpoints = [], []
        for settings in (for_round(config, number) for number in range(config.rounds)):
            train = settings.train
            steps.append(train.steps_in_round(pool))
            checkpoints.append(len(train.saved_steps(pool)))
            training += train.groups_in_round(pool) * train.group_size
            validations += 1 + len(train.validated_steps(pool))
            scored = data.train if settings.score.over == "all" or policy_of(settings).has_posterior else pool
            scoring += policy_of(settings).scoring.most_rollouts(pool, scored)
            pool = _pool_after_filter(settings, scored)
        test = 2 * data.test * config.select.rollouts if config.test.enabled else 0
        first = for_round(config, 0).train
        limits = (config.prompt.max_tokens, context and context - config.most_completion_tokens)
        return cls(
            rounds=config.rounds,
            steps=steps,
            steps_per_epoch=first.steps_per_epoch(data.train),
            checkpoints=checkpoints,
            prompts_per_step=first.prompts_per_step,
            group_size=first.group_size,
            rollouts=Rollouts(training=training, scoring=scoring, validation=validations * validation, test=test),
            learning_rate=first.learning_rate,
            schedule=first.schedule.kind,
            lora_rank=first.lora and first.lora.rank,
            longest_prompt_tokens=data.longest_prompt_tokens,
            max_prompt_tokens=min(filter(None, limits), default=None),
            max_completion_tokens=config.prompt.max_completion_tokens,
            max_training_completion_tokens=config.training_completion_tokens,
            context_tokens=context,
            peak_memory_bytes=peak_memory_bytes,
        )

    def describe(self, *, trains_outside: bool) -> Iterator[str]:
        each = f"{self.steps[0]:,} a round" if len(set(self.steps)) == 1 else " + ".join(map(str, self.steps))
        uses = ", ".join(f"{count:,} for {use}" for use, count in self.rollouts if count)
        weights = f"LoRA adapters of rank {self.lora_rank}" if self.lora_rank else "all weights"
        limit = f"up to {self.max_prompt_tokens:,} tokens" if self.max_prompt_tokens else "no limit"
        completions = f"up to {self.max_completion_tokens:,} tokens"
        if self.max_training_completion_tokens != self.max_completion_tokens:
            completions += f", and {self.max_training_completion_tokens:,} in training"
        context = f"; the model's context is {self.context_tokens:,}" if self.context_tokens else ""
        rows = {
            "rounds": str(self.rounds),
            "steps": f"{each}, {sum(self.steps):,} in all; an epoch has {self.steps_per_epoch:,}",
            "batch": f"{self.prompts_per_step} prompts x {self.group_size} rollouts a step",
            "rollouts": f"up to {uses}",
            "learning rate": f"{self.learning_rate:g}, {self.schedule}, on {weights}",
            "prompts": f"{limit}; the longest has {self.longest_prompt_tokens:,}",
            "completions": completions + context,
            "memory": f"{gib(self.peak_memory_bytes)} at the peak" if self.peak_memory_bytes else "not known",
        }
        unknown = ("steps", "batch", "rollouts", "learning rate") if trains_outside else ()
        yield "Plan, if the filter drops nothing:"
        yield from (f"  {name:<15}{text}" for name, text in rows.items() if name not in unknown)


def _pool_after_filter(config: Config, scored: int) -> int:
    return scored if config.filter.policy == "none" else min(scored, config.filter.max_samples or scored)

"""Settings of what happens between rounds: scoring, filtering and selection."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from filterloop.config.section import (
    UNKEYED,
    USER_CODE,
    WHOLE_LOOP,
    Section,
)

Score = Annotated[float, Field(ge=0, le=1)]


class RolloutPlan(Section):
    rollouts: PositiveInt = 1
    """Completions per sample. Its score is their mean."""
    temperature: NonNegativeFloat = 0.0
    """Sampling temperature; 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling; 1 is off."""
    top_k: NonNegativeInt = 0
    """Top-k sampling; 0 is off."""

    @model_validator(mode="after")
    def _rollouts_can_differ(self) -> Self:
        if self.rollouts > 1 and (self.temperature == 0 or self.top_k == 1):
            raise ValueError(
                f"{self.rollouts} greedy rollouts would all be the same; set rollouts to 1, or raise the temperature"
            )
        return self

    def sampling_inputs(self) -> dict[str, Any]:
        """Return the keyed settings that say how a block samples, without what else it decides."""
        return {name: value for name, value in self.keyed().items() if name in RolloutPlan.model_fields}


class ScoreConfig(RolloutPlan):
    rollouts: PositiveInt = 8
    """Completions per sample. Its score is their mean."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature; 0 is greedy."""
    over: Literal["pool", "all"] = "pool"
    """What the filter chooses from: the round's pool, or all training samples, so that dropped ones can return."""
    plan: Annotated[Literal["auto", "fixed", "adaptive"], UNKEYED] = "auto"
    """`fixed` uses the settings above; `adaptive` samples as training does, where in doubt. `auto`: by the policy."""
    budget: NonNegativeInt | None = None
    """The most rollouts that the adaptive plan makes in a round. Unset: a twentieth of those that training makes,
    or none where [steering](curriculum.md#adaptive-scoring) does without."""


class SimilarConfig(Section):
    columns: list[str] | None = None
    """The columns by which samples are alike, beside their source and length. Unset: all that hold plain values."""
    embedding: Annotated[str | None, UNKEYED, USER_CODE] = None
    """`ngrams`, or your own function from a list of texts to their vectors."""


class FilterConfig(Section):
    policy: Annotated[str, UNKEYED, USER_CODE] = "adaptive"
    """Or `none`, `time-r1`, `band`, `gaussian`, `random` or your own."""
    max_samples: PositiveInt | None = None
    """The most samples to keep. `none` ignores it."""
    min_samples: Annotated[PositiveInt, UNKEYED] = 1
    """The loop stops when fewer are kept."""
    low: Score = 0.0
    """`band` keeps scores above this."""
    high: Score = 1.0
    """`band` keeps scores below this."""
    mean: Score = 0.3
    """The score that `gaussian` favours."""
    std: PositiveFloat = 0.2
    """The width of `gaussian`'s weights."""
    options: dict[str, Any] = Field({})
    """Keyword arguments for your own policy."""
    min_chance: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """To `adaptive`, a sample is trainable if a group's scores differ with at least this chance."""
    explore: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of its pool, and of the groups that it steers, that `adaptive` gives to other samples."""
    steer: bool = True
    """With `adaptive` and `train.order: shuffled`, each step draws its samples by what the round has shown so far."""
    keep_source_shares: bool = False
    """`adaptive` gives each source the share that it has in the training data."""
    similar: Annotated[SimilarConfig, WHOLE_LOOP] = SimilarConfig()


class SelectConfig(RolloutPlan):
    sets: Annotated[list[str], Field(min_length=1)] | None = None
    """The validation sets whose mean decides. Unset: all. The others are only reported."""
    refuse_worse: bool = False
    """Undo a round whose checkpoint scores lower than the one that it started from."""
    tolerance: NonNegativeFloat = 0.0
    """How much lower it may score without being refused."""
    patience: PositiveInt | None = None
    """Stop after this many rounds in a row without gain."""
    min_gain: NonNegativeFloat = 0.0
    """A gain is a score more than this above that of the last gain."""


class BaselineConfig(Section):
    enabled: bool = True
    """Score the starting model on validation."""
    score_pool: bool = False
    """Also score and filter the training samples with it, before round 0."""


class TestConfig(Section):
    enabled: bool = True
    """Score the starting and the best model on `data.test`, sampling as `select` does."""

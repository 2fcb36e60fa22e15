"""Settings of `filterloop evaluate`: the arms, and the suites that they are compared on."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from filterloop.config.align import FitConfig
from filterloop.config.curriculum import RolloutPlan
from filterloop.config.inference import InferenceServerConfig
from filterloop.config.section import (
    MODEL,
    PATH,
    PROGRAM,
    SOURCES,
    UNKEYED,
    USER_CODE,
    Section,
)
from filterloop.config.task import RewardPart, Role, Sources, as_files, as_list

Strategy = Literal["greedy", "sample", "majority", "best-of-n", "random"]
Aggregation = Literal["min", "last", "product", "mean"]
Text = Annotated[str, Field(min_length=1)]
Files = Annotated[Sources, BeforeValidator(as_files)]

_USUAL_CANDIDATES = 4


class PrmConfig(Section):
    model: Annotated[Text | None, MODEL] = None
    """A token or sequence classifier, or its LoRA adapter: a folder or a Hugging Face name. Unset: `train_prm`'s."""
    aggregation: Aggregation = "min"
    """How the steps' scores become a reply's."""
    separator: Text | None = None
    """The text at which a reply is cut into steps. One of our models knows its own, and the next three too."""
    marker: Text | None = None
    """What followed each step in the model's training, and where its score is read. Unset: the separator."""
    chat: bool | None = None
    """Whether its training put prompts into its chat template. Unset: it did not, as TRL's does not."""
    good_label: NonNegativeInt | None = None
    """The label of a good step. Unset: 1, or the only one."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"model": value} if isinstance(value, str) else value


class ArmConfig(Section):
    model: Annotated[Text | None, MODEL] = None
    """As the config's `model`, or `OWNER/NAME@REVISION`. Unset: that one."""
    run: Text | None = None
    """In place of `model`: the name of a run, whose best checkpoint is taken."""
    server: InferenceServerConfig | None = None
    """An OpenAI-compatible server that answers for the model, as `infer.server`."""
    strategy: Strategy = "greedy"
    """How a reply is chosen. `random` picks among the candidates that `best-of-n` would see."""
    n: PositiveInt | None = None
    """Candidates for each reply. Unset: 1 for `sample`, which scores their mean, and otherwise 4."""
    temperature: PositiveFloat | None = None
    """Sampling temperature. Unset: 1."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling; 1 is off."""
    top_k: NonNegativeInt = 0
    """Top-k sampling; 0 is off."""
    max_completion_tokens: PositiveInt | None = None
    """Replaces that of the prompt."""
    reward_model: Annotated[Text | None, MODEL] = None
    """For `best-of-n`: an outcome reward model, as a reward's `model`."""
    prm: Annotated[PrmConfig | None, MODEL] = None
    """For `best-of-n`: a process reward model. `prm: {}` is that of `train_prm`."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.model and self.run:
            raise ValueError("give a model or a run, not both")
        if self.run and self.server:
            raise ValueError("a server answers with its own weights, not with a run's. Give one of the two")
        if self.strategy == "greedy" and (self.temperature or (self.n or 1) > 1 or self.top_p < 1 or self.top_k):
            raise ValueError("greedy has one reply and draws nothing. Unset n and the sampling, or set a strategy")
        if self.strategy not in ("greedy", "sample") and (self.n == 1 or self.top_k == 1):
            raise ValueError(f"{self.strategy} needs several different candidates to choose from")
        if (self.strategy == "best-of-n") != bool(self.reward_model or self.prm) or (self.reward_model and self.prm):
            raise ValueError("best-of-n, and no other strategy, takes either a reward_model or a prm")
        return self

    @property
    def aggregation(self) -> Aggregation:
        """An outcome reward model gives one score, which every aggregation leaves as it is."""
        return self.prm.aggregation if self.prm else "min"

    @property
    def plan(self) -> RolloutPlan:
        if self.strategy == "greedy":
            return RolloutPlan()
        count = self.n or (1 if self.strategy == "sample" else _USUAL_CANDIDATES)
        return RolloutPlan.model_construct(
            rollouts=count, temperature=self.temperature or 1.0, top_p=self.top_p, top_k=self.top_k
        )


class GamesConfig(Section):
    clembench: Annotated[Text, PATH]
    """The folder of a clembench checkout."""
    python: Annotated[Text, PROGRAM]
    """An interpreter that has clemcore 3.3 and the games' requirements."""
    names: Annotated[list[Text], BeforeValidator(as_list)] = Field([])
    """The games to play."""
    benchmark: Annotated[Text | None, BeforeValidator(lambda tag: str(tag) if type(tag) is float else tag)] = None
    """In place of `names`: all games with this tag, such as `2.0` or `static_1.0`."""
    playpen_instances: Annotated[Files | None, SOURCES] = None
    """playpen's validation list, with `game`, `experiment` and `task_id`. Unset: all instances."""
    at_once: Literal["auto"] | PositiveInt = "auto"
    """Episodes of a chunk that a shard plays together. `auto` is 1 on a CPU, and otherwise 8."""

    @model_validator(mode="after")
    def _names_its_games(self) -> Self:
        if bool(self.names) == bool(self.benchmark):
            raise ValueError("give either names or a benchmark")
        return self


class SuiteConfig(Section):
    data: Annotated[Files | None, SOURCES] = None
    """Its samples, named as `data.train` is."""
    games: GamesConfig | None = None
    """In place of `data`: dialogue games."""
    limit: PositiveInt | None = None
    """At most this many samples, or episodes of each game."""
    reward: Annotated[list[RewardPart], Field(min_length=1), BeforeValidator(as_list)] | None = None
    """Replaces the config's `reward`."""
    prompt: dict[str, Any] = Field({})
    """Settings that replace those under `prompt`."""
    format: Annotated[str | None, USER_CODE] = None
    """Replaces `data.format`."""
    columns: dict[Role, Text | None] | None = None
    """Replaces `data.columns`."""
    media_root: Annotated[str | None, PATH] = None
    """Replaces `data.media_root`."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if bool(self.data) == bool(self.games):
            raise ValueError("give either data or games")
        if self.games and (self.reward or self.format or self.columns or self.media_root):
            raise ValueError("games score themselves, and take no reward, format, columns or media_root")
        return self


class PrmTrainingConfig(FitConfig):
    learning_rate: PositiveFloat = 1e-5
    """AdamW's peak learning rate."""
    data: Annotated[Files, UNKEYED, SOURCES]
    """Rows with a `prompt`, its steps in `completions`, and `labels` that say which are good."""
    model: Annotated[Text | None, UNKEYED, MODEL] = None
    """The language model that it starts from. Unset: the config's."""
    separator: Text = "\n\n"
    """The text between steps."""
    held_out: Annotated[float, Field(gt=0, lt=1), UNKEYED] = 0.05
    """The share of the rows on which its accuracy is measured."""


def _without_unset(named: object) -> object:
    """Drop null entries, so that a config can remove an arm or a suite of the one that it extends."""
    return {str(name): one for name, one in named.items() if one is not None} if isinstance(named, dict) else named


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w@+-]{0,99}", name):
        raise ValueError(f"{name!r} will name files, so it may hold only letters, digits and _ @ + -")
    return name


Name = Annotated[str, AfterValidator(_plain_name)]


class EvaluateConfig(Section):
    arms: Annotated[dict[Name, ArmConfig], Field(min_length=1), BeforeValidator(_without_unset)]
    """By name. The first is the baseline."""
    suites: Annotated[dict[Name, SuiteConfig], BeforeValidator(_without_unset)] = Field({})
    """By name. Unset: the config's test split."""
    train_prm: PrmTrainingConfig | None = None
    """Train a process reward model first."""

    @model_validator(mode="after")
    def _has_its_prm(self) -> Self:
        wanting = [name for name, arm in self.arms.items() if arm.prm and not arm.prm.model]
        if wanting and not self.train_prm:
            raise ValueError(f"the arm {wanting[0]} needs prm.model, or evaluate.train_prm to make one")
        return self

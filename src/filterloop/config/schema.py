"""The whole config, and the specs: the parts of it that each kind of job carries.

`Config` is every spec at once, so the orchestrator hands it to any job. The job's file then holds only the spec.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr

from filterloop.config.align import AlignConfig
from filterloop.config.compute import ComputeConfig
from filterloop.config.curriculum import BaselineConfig, FilterConfig, ScoreConfig, SelectConfig, TestConfig
from filterloop.config.evaluation import EvaluateConfig
from filterloop.config.inference import InferConfig
from filterloop.config.operation import Destinations, ModelName, RecoveryConfig, StoreConfig
from filterloop.config.section import HOOK, MODEL, PER_ROUND, USER_CODE, Section
from filterloop.config.task import (
    DataConfig,
    EpisodesConfig,
    GradingConfig,
    MediaConfig,
    PromptConfig,
    RewardPart,
    as_list,
)
from filterloop.config.training import TrainConfig


class WorkerSpec(Section):
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    recovery: RecoveryConfig = RecoveryConfig()


class RolloutSpec(WorkerSpec):
    """What it takes to load a model, show it prompts, and grade what it generates."""

    seed: NonNegativeInt = 42
    """Every random choice derives from it."""
    reward: Annotated[list[RewardPart], BeforeValidator(as_list), USER_CODE] = Field([])
    """One reward, or a list whose weighted sum is trained on."""
    tools: Annotated[list[str], BeforeValidator(as_list), USER_CODE] = Field([])
    """[Tools](tools.md) that the model may call: your functions, as `file.py:function`, or the sandboxed `python`."""
    environment: Annotated[str | None, USER_CODE] = None
    """Your [environment](tools.md#environments), as `file.py:Class`. Its own reward is the default `reward`."""
    max_turns: PositiveInt | None = None
    """An episode ends after this many of the model's turns. Unset: only `prompt.max_completion_tokens` limits it."""
    episodes: EpisodesConfig = EpisodesConfig()
    data: DataConfig = DataConfig()
    prompt: PromptConfig = PromptConfig()
    media: MediaConfig = MediaConfig()
    grading: GradingConfig = GradingConfig()
    train: Annotated[TrainConfig, PER_ROUND] = TrainConfig()
    infer: Annotated[InferConfig, PER_ROUND] = InferConfig()
    compute: Annotated[ComputeConfig, PER_ROUND] = ComputeConfig()

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def training_completion_tokens(self) -> int:
        return self.train.max_completion_tokens or self.prompt.max_completion_tokens

    @property
    def most_completion_tokens(self) -> int:
        """The longest completion in training or in validation."""
        return max(self.prompt.max_completion_tokens, self.training_completion_tokens)

    @property
    def tensor_parallel(self) -> int:
        return int(self.infer.vllm.get("tensor_parallel_size", self.compute.tensor_parallel))

    @property
    def devices_per_vllm_shard(self) -> int:
        return self.tensor_parallel * int(self.infer.vllm.get("pipeline_parallel_size", 1))


class IntakeSpec(RolloutSpec):
    align: AlignConfig | None = None


class TrainSpec(RolloutSpec):
    """Training also steers by the filter policy, and may score its checkpoints on validation."""

    filter: Annotated[FilterConfig, PER_ROUND] = FilterConfig()
    select: SelectConfig = SelectConfig()

    @property
    def is_steered(self) -> bool:
        """Whether each step draws its samples by their posteriors."""
        can_choose = self.train.order == "shuffled" and not self.train.outside.command
        return self.filter.policy == "adaptive" and self.filter.steer and can_choose


class _RunSettings(Section):
    """The settings that only the orchestrator reads."""

    model: Annotated[str, Field(min_length=1), MODEL]
    """A Hugging Face name, a folder with a model or a LoRA adapter, `generated:tiny` or `generated:tiny-video`."""
    revision: str | None = None
    """The branch, tag or commit of a Hugging Face model."""
    rounds: PositiveInt = 3
    """How many times to train, score and filter."""
    per_round: dict[NonNegativeInt, dict[str, Any]] = Field({})
    """Settings for single rounds, such as `{0: {train.epochs: 2}}`."""
    max_hours: PositiveFloat | None = None
    """A time budget. When it is spent, the round under way is interrupted and the best model so far is tested."""
    notify: Annotated[str | None, HOOK] = None
    """A function of yours, as `file.py:name`, that is called with the run's summary when it ends or fails."""
    report_to: Destinations = Field([])
    """Where the [curves](tracking.md) go beside MLflow: `tensorboard`, `wandb`, a list, `all` or `none`."""
    register_as: ModelName | None = None
    """The name under which the best model becomes a version in MLflow's registry."""
    baseline: BaselineConfig = BaselineConfig()
    score: Annotated[ScoreConfig, PER_ROUND] = ScoreConfig()
    test: TestConfig = TestConfig()
    evaluate: EvaluateConfig | None = None
    """What `filterloop evaluate` compares."""
    store: StoreConfig = StoreConfig()


class Config(IntakeSpec, TrainSpec, _RunSettings):
    _undecided: frozenset[str] = PrivateAttr(frozenset())

    @property
    def undecided(self) -> frozenset[str]:
        """The settings whose default a run has yet to decide, by its model or its data."""
        return self._undecided

    def leaving_undecided(self, keys: Iterable[str]) -> Self:
        changed = self.model_copy()
        changed._undecided = frozenset(keys)
        return changed

    @property
    def only_evaluates(self) -> bool:
        """An evaluation's suites may bring their own data and rewards, which a loop cannot do without."""
        return self.evaluate is not None and not (self.data.train and self.reward)

"""The whole config."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from filterloop.config.align import AlignConfig
from filterloop.config.compute import ComputeConfig, Destinations, ModelName, RecoveryConfig, StoreConfig
from filterloop.config.curriculum import BaselineConfig, FilterConfig, ScoreConfig, SelectConfig, TestConfig
from filterloop.config.evaluation import EvaluateConfig
from filterloop.config.inference import InferConfig
from filterloop.config.section import Section
from filterloop.config.task import DataConfig, GradingConfig, MediaConfig, PromptConfig, RewardPart, as_list
from filterloop.config.training import TrainConfig


class Config(Section):
    model: Annotated[str, Field(min_length=1)]
    """A Hugging Face name, a folder with a model or a LoRA adapter, `generated:tiny` or `generated:tiny-video`."""
    revision: str | None = None
    """The branch, tag or commit of a Hugging Face model."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    rounds: PositiveInt = 3
    """How many times to train, score and filter."""
    seed: NonNegativeInt = 42
    """Every random choice derives from it."""
    reward: Annotated[list[RewardPart], Field(min_length=1), BeforeValidator(as_list)]
    """One reward, or a list whose weighted sum is trained on."""
    per_round: dict[NonNegativeInt, dict[str, Any]] = Field({})
    """Settings for single rounds, such as `{0: {train.epochs: 2}}`."""
    max_hours: PositiveFloat | None = None
    """A time budget. When it is spent, the round under way is interrupted and the best model so far is tested."""
    notify: str | None = None
    """A function of yours, as `file.py:name`, that is called with the run's summary when it ends or fails."""
    report_to: Destinations = Field([])
    """Where the [curves](tracking.md) go beside MLflow: `tensorboard`, `wandb`, a list, `all` or `none`."""
    register_as: ModelName | None = None
    """The name under which the best model becomes a version in MLflow's registry."""
    data: DataConfig
    align: AlignConfig | None = None
    prompt: PromptConfig = PromptConfig()
    media: MediaConfig = MediaConfig()
    grading: GradingConfig = GradingConfig()
    baseline: BaselineConfig = BaselineConfig()
    train: TrainConfig = TrainConfig()
    infer: InferConfig = InferConfig()
    score: ScoreConfig = ScoreConfig()
    filter: FilterConfig = FilterConfig()
    select: SelectConfig = SelectConfig()
    test: TestConfig = TestConfig()
    evaluate: EvaluateConfig | None = None
    """What `filterloop evaluate` compares."""
    compute: ComputeConfig = ComputeConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    store: StoreConfig = StoreConfig()

    @property
    def training_completion_tokens(self) -> int:
        return self.train.max_completion_tokens or self.prompt.max_completion_tokens

    @property
    def most_completion_tokens(self) -> int:
        """In training or in validation."""
        return max(self.prompt.max_completion_tokens, self.training_completion_tokens)

    @property
    def tensor_parallel(self) -> int:
        return int(self.infer.vllm.get("tensor_parallel_size", self.compute.tensor_parallel))

    @property
    def devices_per_vllm_shard(self) -> int:
        return self.tensor_parallel * int(self.infer.vllm.get("pipeline_parallel_size", 1))

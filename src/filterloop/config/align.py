"""Settings of the stages that `filterloop align` runs before the loop."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from filterloop.config.section import (
    HELD_OUT,
    SOURCES,
    UNKEYED,
    Section,
)
from filterloop.config.task import TO_BE_TRAINED, HeldOut, Sources, as_files, as_files_or_held_out
from filterloop.config.training import Beta, LoraConfig, ScheduleConfig, TrainConfig

TRAINED_REWARD_MODEL = f"{TO_BE_TRAINED}trained"
_AS_IN_TRAIN = ("epochs", "learning_rate", "betas", "weight_decay", "max_grad_norm", "lora", "freeze_vision")
_FROM_THE_LOOP = ("micro_batch_tokens", "gradient_checkpointing", "share_prompt", "python")


class FitConfig(Section):
    epochs: PositiveInt = 3
    """Passes over the data."""
    batch_size: PositiveInt = 32
    """Rows of the data in an update, over all processes."""
    learning_rate: PositiveFloat
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup_share: Annotated[float, Field(ge=0, lt=1)] = 0.03
    """The share of the updates over which it rises."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's betas."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are scaled down to this norm."""
    lora: LoraConfig | None = None
    """Train adapters, and merge them in at the end. `lora: {}` takes the defaults."""
    freeze_vision: bool = True
    """Keep the vision tower as it is. Its merger is still trained."""

    def as_train(self, loop: TrainConfig) -> TrainConfig:
        """Return these settings as a TrainConfig. Those that only trade memory for time come from the loop."""
        return TrainConfig(
            prompts_per_step=self.batch_size,
            schedule=ScheduleConfig(kind=self.schedule, warmup_share=self.warmup_share),
            engine="transformers",
            **{name: getattr(self, name) for name in _AS_IN_TRAIN},
            **{name: getattr(loop, name) for name in _FROM_THE_LOOP},
        )


class SftConfig(FitConfig):
    learning_rate: PositiveFloat = 2e-5
    """AdamW's peak learning rate."""
    enabled: Annotated[bool, UNKEYED] = True
    """If false, the reward model and the loop start from `model`."""
    data: Annotated[Annotated[Sources, BeforeValidator(as_files)] | None, UNKEYED, SOURCES] = None
    """Prompts with the replies to imitate, named as `data.train` is. Unset: the pairs."""
    replies: Literal["chosen", "both"] = "chosen"
    """Which replies of the pairs are imitated. verl takes both."""


class RewardModelConfig(FitConfig):
    learning_rate: PositiveFloat = 3e-5
    """AdamW's peak learning rate."""
    regularization: NonNegativeFloat = 0.001
    """The weight in the loss of the scores' mean square."""


class AlignConfig(Section):
    preferences: Annotated[Annotated[Sources, BeforeValidator(as_files)] | None, SOURCES] = None
    """The pairs of replies, named as `data.train` is; or `generated:word-lists:N`."""
    held_out: Annotated[Sources | HeldOut, BeforeValidator(as_files_or_held_out), HELD_OUT] = 0.25
    """The pairs on whose prompts no stage trains: files, or a count or share of `preferences`."""
    limit: PositiveInt | None = None
    """Use at most this many pairs for training, and as many held-out ones."""
    max_tokens: PositiveInt | None = None
    """A row whose prompt and reply are longer together is set aside. Unset: the model's context."""
    evaluated_prompts: PositiveInt = 256
    """Unless `data` names them, validation and the test each take up to this many of the held-out prompts."""
    trainer: Annotated[Literal["auto", "own"], UNKEYED] = "auto"
    """`auto` is TRL's trainers where they take the input and the placement, and `own` is always ours. They take the
    same steps, so a change computes nothing again."""
    sft: SftConfig = SftConfig()
    reward_model: RewardModelConfig = RewardModelConfig()

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.preferences or (self.sft.enabled and self.sft.data)):
            raise ValueError("give align.preferences, the pairs to learn from")
        if self.sft.data and self.sft.replies == "both":
            raise ValueError("sft.replies is for the pairs, and sft.data takes their place; unset one of them")
        return self

    @property
    def held_out_sources(self) -> Sources | None:
        return self.held_out if isinstance(self.held_out, list) else self.preferences

    def sources(self) -> list[tuple[str, str]]:
        """Return a (setting, file) pair for each data file."""
        sft_data = self.sft.data if self.sft.enabled else None
        specs = {"preferences": self.preferences, "held_out": self.held_out, "sft.data": sft_data}
        return [(f"align.{key}", source) for key, spec in specs.items() if isinstance(spec, list) for source in spec]

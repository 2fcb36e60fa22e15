"""Settings of the train stage, including those that only PPO reads."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from filterloop.config.inference import TrainingServerConfig
from filterloop.config.outside import OutsideConfig
from filterloop.config.section import (
    MODEL,
    PATH,
    PROGRAM,
    SOURCES,
    UNKEYED,
    USER_CODE,
    WHOLE_LOOP,
    Section,
)
from filterloop.config.task import DataConfig, Sources, as_files
from filterloop.plugins import is_reference

NEW_CRITIC = "policy"
PTX_FILES = "train.ppo.ptx.data"
_Rate = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
_GRPO_ONLY = ("advantage", "scale_advantages", "advantage_epsilon", "kl_weight", "kl", "average")


class LossConfig(Section):
    kind: Annotated[str, UNKEYED, USER_CODE] = "ppo"
    """The [policy loss](training.md#the-loss): `ppo`, which is the clipped surrogate, `gspo`, `cispo` or your own."""
    advantage: Annotated[str, UNKEYED, USER_CODE] = "grpo"
    """How a group's rewards become advantages: `grpo`, `rloo`, `maxrl` or your own."""
    scale_advantages: bool = True
    """`grpo` divides by the group's standard deviation. Dr. GRPO does not."""
    advantage_epsilon: NonNegativeFloat = 1e-4
    """Added to that deviation, or to `maxrl`'s mean. Time-R1 and TRL use 1e-4, verl 1e-6."""
    clip_low: Share = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: PositiveFloat = 0.2
    """The ratio is clipped above at 1 plus this. DAPO uses 0.28."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Caps the ratio of tokens with a negative advantage. verl uses 3."""
    kl_weight: NonNegativeFloat = 0.0
    """The weight of the KL term. At 0 no reference model is loaded."""
    kl: Literal["k1", "abs", "k2", "k3", "k3+", "k1+", "k3-unclamped"] = "k3"
    """The KL estimate. `k3` is verl's `low_var_kl`; `k3-unclamped` is Time-R1's and TRL's; `+` takes k2's gradient."""
    average: Literal[
        "token-mean",
        "group-mean-token-mean",
        "seq-mean-token-mean",
        "seq-mean-token-sum",
        "seq-mean-token-sum-norm",
        "dr-grpo",
    ] = "token-mean"
    """How token losses become an update's loss."""
    mask_truncated: bool = False
    """Leave completions that were cut off out of the loss, as DAPO does."""
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """Tokens from vLLM are weighted by trainer probability over engine probability, up to this. Null: unweighted."""
    importance: Literal["token-cap", "token-mask", "sequence-cap", "sequence-mask"] = "token-cap"
    """Whether that weight is a token's or its whole rollout's, and whether above the cap it is the cap or 0."""
    entropy_weight: NonNegativeFloat = 0.0
    """The weight of a bonus for the mean entropy of the update's tokens."""
    overlong_tokens: NonNegativeInt = 0
    """Over this many tokens before the length limit, a penalty on the reward grows from 0 to 1, as in DAPO."""
    overlong_weight: PositiveFloat = 1.0
    """The weight of that penalty."""

    def chosen_functions(self) -> dict[str, str]:
        """Return `kind` and `advantage` where they are changed. A key holds a user's function by its source."""
        return self.model_dump(include={"kind", "advantage"}, exclude_defaults=True)

    @property
    def learns_from_equal_rewards(self) -> bool:
        """Whether a group of equal rewards may still teach something."""
        return bool(self.entropy_weight or self.overlong_tokens or any(map(is_reference, (self.kind, self.advantage))))


class ScheduleConfig(Section):
    kind: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which it rises to `learning_rate`."""
    warmup_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The same as a share of the schedule's steps, rounded down."""
    total_steps: PositiveInt | None = None
    """The step at which it reaches 0. Unset: the round's last, times `stretch`."""
    stretch: PositiveInt = 1
    """It falls as if the round were this many times as long."""


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The rank of the adapters."""
    alpha: PositiveFloat = 32.0
    """Their output is scaled by alpha / rank."""
    modules: list[str] | Literal["all-linear"] = "all-linear"
    """The layers to adapt, such as `[q_proj, v_proj]`."""


class CarryConfig(Section):
    optimizer: bool = False
    """Keep Adam's moments from round to round."""
    schedule: bool = False
    """Count schedule steps from the start of the loop, not of the round."""
    reference: bool = False
    """Measure KL against the starting model, not against the round's first weights."""


class PtxConfig(Section):
    data: Annotated[Annotated[Sources, BeforeValidator(as_files)] | None, UNKEYED, SOURCES, WHOLE_LOOP] = None
    """Prompts with replies to imitate, in files that are named as for `data.train`. Unset: no PTX."""
    weight: PositiveFloat = 16.0
    """With PTX, the actor follows (its own loss + this times the cross-entropy) / 2."""
    examples_per_update: PositiveInt | None = None
    """Unset: as many as an update has prompts."""
    limit: Annotated[PositiveInt | None, UNKEYED, WHOLE_LOOP] = 25_000
    """Use at most this many examples, counted from the top."""
    media_root: Annotated[str | None, UNKEYED, PATH, WHOLE_LOOP] = None
    """The folder at which the examples' media paths start. Unset: that of each file."""

    def as_data(self, loop: DataConfig) -> DataConfig:
        """Return PTX's data settings. Media are fetched and checked as in the loop's own data."""
        shared = loop.model_dump(include={"already_cut", "max_broken_share", "url_hosts"})
        return DataConfig(train=self.data or [], limit=self.limit, media_root=self.media_root, **shared)


class PpoConfig(Section):
    critic: Annotated[Annotated[str, Field(min_length=1)] | None, UNKEYED, MODEL, WHOLE_LOOP] = None
    """The score model that the critic starts from, as a folder or `OWNER/NAME[@REVISION]`; or `policy`, for a new head
    on the policy. Unset: the reward model, if there is one that can serve, and else `policy`."""
    critic_learning_rate: PositiveFloat | None = None
    """The critic's learning rate, which is constant. Unset: `train.learning_rate`."""
    kl_weight: NonNegativeFloat = 0.02
    """Each token's reward is lowered by this times its log-ratio to the reference. At 0 no reference is loaded."""
    reward_clip: PositiveFloat = 50.0
    """Each token's reward is kept within plus and minus this."""
    gamma: _Rate = 1.0
    """The discount for each token."""
    gae_lambda: _Rate = 0.95
    """At 0 an advantage rests on the critic's next value, and at 1 on all the rewards that follow."""
    value_clip: PositiveFloat = 5.0
    """The critic gains nothing by moving a value further than this within a step."""
    average: Literal["seq-mean-token-mean", "token-mean", "seq-mean-token-sum"] = "seq-mean-token-mean"
    """How token losses become an update's loss, for the actor and the critic."""
    ptx: PtxConfig = PtxConfig()


class TrainConfig(Section):
    algorithm: Literal["grpo", "ppo"] = "grpo"
    """`grpo` compares a rollout with the others of its group, and `ppo` with what a critic expects."""
    epochs: PositiveInt | None = None
    """Passes over the pool in a round. Setting this or `steps` unsets the other."""
    steps: PositiveInt | None = None
    """Steps in a round. A step samples one batch of groups and learns from it. By default an epoch, or 100 if that
    is shorter."""
    prompts_per_step: PositiveInt = 8
    """Groups in a step, over all processes. An epoch's last step takes what is left."""
    prompts_per_update: PositiveInt | None = None
    """Groups in an optimizer update. Unset: the whole step's."""
    passes: PositiveInt = 1
    """How many times a step's rollouts are trained on."""
    group_size: PositiveInt = 8
    """Rollouts per prompt. Only PPO can learn from 1."""
    trained_rollouts: Annotated[int, Field(ge=2, multiple_of=2)] | None = None
    """GRPO trains on [this many](training.md#fewer-rollouts) of a group, weighted to stand for all. Unset: on all."""
    order: Literal["shuffled", "pool", "easiest-first"] = "shuffled"
    """`pool` keeps the order of the file, and later that of the filter. `easiest-first` sorts by the latest score."""
    temperature: PositiveFloat = 1.0
    """Sampling temperature."""
    top_p: Share = 1.0
    """Nucleus sampling; 1 is off."""
    top_k: NonNegativeInt = 0
    """Top-k sampling; 0 is off."""
    max_completion_tokens: Annotated[PositiveInt | None, WHOLE_LOOP] = None
    """Replaces `prompt.max_completion_tokens` in training."""
    learning_rate: PositiveFloat = 1e-6
    """AdamW's peak learning rate. By default 1e-6, or 1e-5 with `lora`."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay, on all trained weights."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are scaled down to this norm."""
    schedule: ScheduleConfig = ScheduleConfig()
    loss: LossConfig = LossConfig()
    ppo: PpoConfig = PpoConfig()
    lora: Annotated[LoraConfig | None, WHOLE_LOOP] = None
    """Train adapters instead of all weights. `lora: {}` takes the defaults."""
    freeze_vision: Annotated[bool, WHOLE_LOOP] = False
    """Keep the vision tower as it is. The merger that joins it to the language model is still trained."""
    carry: Annotated[CarryConfig, WHOLE_LOOP] = CarryConfig()
    save_steps: PositiveInt | None = None
    """Save a checkpoint every this many steps, and at the end. Unset: after each of `epochs`, or after all `steps`."""
    eval_steps: PositiveInt | None = None
    """[Validate](training.md#validation) every this many steps of a round. It changes no weight and no choice."""
    checkpoint: Annotated[Literal["earliest", "latest", "best"], UNKEYED] = "latest"
    """Which checkpoint is the round's candidate. `best` scores each of them on validation."""
    engine: Annotated[Literal["auto", "vllm", "vllm-server", "transformers"], UNKEYED] = "auto"
    """Samples the rollouts. `auto` is vLLM where it can run, unless `infer.engine` is `transformers`."""
    server: Annotated[TrainingServerConfig, UNKEYED] = TrainingServerConfig()
    overlap: bool = False
    """With `vllm-server`, [generate the next step](engines.md#overlap) during this step's update."""
    vllm_memory_share: Annotated[Literal["auto"] | Share, UNKEYED] = "auto"
    """The share of each GPU that vLLM takes while training generates. `auto` is what the trainer leaves."""
    micro_batch_tokens: Annotated[PositiveInt, UNKEYED] = 8192
    """Tokens in one forward pass, though a shared prompt's completions always get a quarter as many. It trades memory
    for time and does not change the update."""
    gradient_checkpointing: Annotated[Literal["auto", True, False], UNKEYED] = "auto"
    """Recompute activations to save memory. `auto` is on for a GPU."""
    share_prompt: Annotated[bool, UNKEYED] = True
    """Compute a group's prompt once, in training and in the transformers engine, where the architecture allows."""
    python: Annotated[str | None, UNKEYED, PROGRAM] = None
    """The interpreter for intake and training. Unset: this one."""
    outside: Annotated[OutsideConfig, UNKEYED] = OutsideConfig()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("set epochs or steps, not both")
        if self.group_size < 2 and self.algorithm == "grpo":
            raise ValueError("GRPO compares a prompt's rollouts, so group_size must be at least 2")
        if self.algorithm == "ppo" and self.trained_rollouts:
            raise ValueError("trained_rollouts is for GRPO; PPO learns from every rollout")
        if self.overlap and self.engine != "vllm-server":
            raise ValueError("overlap needs an engine with weights of its own, so set engine to vllm-server")
        if self.overlap and self.loss.importance_cap is None:
            raise ValueError("overlap needs loss.importance_cap, since that weight corrects for the older weights")
        if self.schedule.warmup_steps and self.schedule.warmup_share:
            raise ValueError("set schedule.warmup_steps or schedule.warmup_share, not both")
        if self.carry.schedule and self.schedule.kind != "constant" and not self.schedule.total_steps:
            raise ValueError("a falling schedule that is carried between rounds needs schedule.total_steps")
        return self

    def keyed(self) -> dict[str, Any]:
        return {name: value for name, value in super().keyed().items() if name != "ppo" or self.algorithm == "ppo"}

    def unread_settings(self) -> list[str]:
        """Return the settings that were changed, but belong to the other algorithm."""
        if self.algorithm == "grpo":
            return ["train.ppo"] if self.ppo != PpoConfig() else []
        return [f"train.loss.{name}" for name in self.loss.model_dump(exclude_defaults=True) if name in _GRPO_ONLY]

    @property
    def has_reference(self) -> bool:
        return bool((self.ppo if self.algorithm == "ppo" else self.loss).kl_weight)

    @property
    def mixes_in_ptx(self) -> bool:
        return self.algorithm == "ppo" and self.ppo.ptx.data is not None

    @property
    def average(self) -> str:
        return self.ppo.average if self.algorithm == "ppo" else self.loss.average

    def steps_per_epoch(self, pool_size: int) -> int:
        return -(-pool_size // self.prompts_per_step)

    def steps_in_round(self, pool_size: int) -> int:
        return self.steps or (self.epochs or 1) * self.steps_per_epoch(pool_size)

    def groups_in(self, steps: int, pool_size: int) -> int:
        epochs, further_steps = divmod(steps, self.steps_per_epoch(pool_size))
        return epochs * pool_size + further_steps * self.prompts_per_step

    def groups_in_round(self, pool_size: int) -> int:
        return self.groups_in(self.steps_in_round(pool_size), pool_size)

    def saved_steps(self, pool_size: int) -> list[int]:
        last = self.steps_in_round(pool_size)
        interval = self.save_steps or self.steps or self.steps_per_epoch(pool_size)
        return [*range(interval, last, interval), last]

    def validated_steps(self, pool_size: int) -> list[int]:
        """Return the steps after which the trainer itself validates."""
        last, interval = self.steps_in_round(pool_size), self.eval_steps
        periodic = range(interval, last + 1, interval) if interval else ()
        return sorted({*periodic, *(self.saved_steps(pool_size) if self.checkpoint == "best" else ())})

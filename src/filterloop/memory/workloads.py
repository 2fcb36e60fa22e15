"""All that a stage's memory depends on: its models, its settings and its devices."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filterloop.config.schema import RolloutSpec
from filterloop.config.task import RewardPart, model_options
from filterloop.records.evaluation import Playing, Verifying
from filterloop.records.jobs import FitJob, InferJob, LearningJob, RolloutJob, Runtime
from filterloop.records.shapes import ModelShape

GIB = 1 << 30
Kind = Literal["train", "sft", "reward_model", "prm", "infer", "verify"]
SETTINGS_BLOCKS: dict[Kind, str] = {
    "train": "train",
    "sft": "align.sft",
    "reward_model": "align.reward_model",
    "prm": "evaluate.train_prm",
}
"""For each kind of stage that trains, the block in which users write what its config has under `train`."""
TITLES: dict[Kind, str] = {
    "train": "Training",
    "sft": "SFT",
    "reward_model": "The reward model's training",
    "prm": "The PRM's training",
    "infer": "Inference",
    "verify": "Verification",
}


class UnknownShape(Exception):
    """A model's sizes cannot be told from its config. Its stages then run without a plan."""


@dataclass(frozen=True)
class Hardware:
    processes: int = 1
    """The number of training processes. An inference shard is planned alone."""
    device_bytes: int | None = None
    """The memory of each device. It is None on a CPU, and where a scheduler has yet to choose the devices."""
    has_deepspeed: bool = False


@dataclass(frozen=True)
class Workload:
    kind: Kind
    config: RolloutSpec
    runtime: Runtime
    hardware: Hardware
    model: ModelShape
    longest_prompt_tokens: int
    """In the stages that are given replies, this length includes the reply."""
    has_media: bool = False
    critic: ModelShape | None = None
    reward_models: tuple[ModelShape, ...] = ()
    """The reward models that share the device."""
    imitates_both_replies: bool = False
    """Whether SFT takes both replies of each pair."""

    @property
    def trains(self) -> bool:
        return self.kind in SETTINGS_BLOCKS

    @property
    def generates(self) -> bool:
        return self.kind in ("train", "infer")

    @property
    def uses_vllm(self) -> bool:
        return self.generates and self.runtime.engine == "vllm"

    @property
    def on_cpu(self) -> bool:
        return self.runtime.device == "cpu"

    @property
    def number_bytes(self) -> int:
        """The size of a number in the compute dtype."""
        return 4 if self.runtime.dtype == "float32" else 2

    @property
    def longest_sequence(self) -> int:
        return self.longest_prompt_tokens + (self.config.most_completion_tokens if self.generates else 0)

    @property
    def prompts_per_rank(self) -> int:
        """The number of prompts that a rank gets in a training step."""
        return -(-self.config.train.prompts_per_step // self.hardware.processes)

    @property
    def shares_prompts(self) -> bool:
        is_within_window = not self.model.window or self.longest_sequence <= self.model.window
        return self.config.train.share_prompt and is_within_window and not self.model.state_size


def reward_models_on_the_device(config: RolloutSpec, runtime: Runtime) -> list[RewardPart]:
    parts = [part for part in config.reward if part.model]
    return [part for part in parts if runtime.device == "cpu" or model_options(part).device != "cpu"]


def workload_of(job: RolloutJob, hardware: Hardware, shape_of: Callable[[Path], ModelShape]) -> Workload:
    kind: Kind = job.objective if isinstance(job, FitJob) else "train" if isinstance(job, LearningJob) else "infer"
    task, critic = job.task if isinstance(job, InferJob) else None, job.checkpoint.critic
    judges = [Path(str(part.model)) for part in reward_models_on_the_device(job.config, job.runtime)]
    if isinstance(task, Verifying):
        kind = "verify"
    elif isinstance(task, Playing) and task.verifier:
        judges.append(task.verifier.checkpoint.model)
    has_critic = kind == "train" and job.config.train.algorithm == "ppo"
    return Workload(
        kind,
        job.config,
        job.runtime,
        hardware,
        shape_of(job.checkpoint.model),
        job.longest_prompt_tokens,
        has_media=any(job.media.most.values()),
        critic=shape_of(critic.model) if critic and has_critic else None,
        reward_models=tuple(map(shape_of, judges)) if kind in ("train", "infer") else (),
        imitates_both_replies=isinstance(job, FitJob) and job.sft.replies == "both",
    )

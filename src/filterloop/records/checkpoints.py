"""Checkpoints, and the folders and reports of RL training, of supervised training and of a trial."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from filterloop.records.compute import Compute
from filterloop.records.stored import Document, Record


class Critic(Record):
    model: Path
    adapter: Path | None = None
    is_language_model: bool = False
    """Whether `model` has no score head. It then gets the adapter's, or a new one."""


class Checkpoint(Record):
    model: Path
    adapter: Path | None = None
    optimizer: Path | None = None
    """Adam's state, where it is carried between rounds. The critic's is in the same file."""
    critic: Critic | None = None
    steps: int = 0
    """Training steps since the start of the loop."""

    @property
    def folder(self) -> Path:
        """The folder that `from_pretrained` loads."""
        return self.adapter or self.model


class TrainReport(Document):
    steps: int
    saved_steps: list[int]
    skipped_groups: int
    shared_prompt: bool
    throughput: float | None = None
    """Prompt and completion tokens per second and device: the mean of the last five steps."""
    compute: Compute | None = None
    """An outside trainer does not report its compute."""
    loss_over_guessing: tuple[float, float] | None = None
    """The loss on the first step's best rollouts, over that of a uniform guess: before training, and after it."""
    has_updated: bool = True
    """False if no step had a gradient and a rate, or an outside trainer gave back the weights that it was given."""


@dataclass(frozen=True)
class TrainFolder:
    """The folder that the trainer writes. Steps count from the start of the round."""

    folder: Path

    @classmethod
    def holding(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint.folder.parent.parent)

    @staticmethod
    def step_of(checkpoint: Checkpoint) -> int:
        return int(checkpoint.folder.name.removeprefix("step-"))

    def weights(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step-{step:06d}"

    def critic(self, step: int) -> Path:
        return self.folder / "critics" / f"step-{step:06d}"

    def optimizer(self, step: int) -> Path:
        return self.folder / "optimizers" / f"step-{step:06d}.safetensors"

    def validation(self, step: int) -> Path:
        return self.folder / "validation" / f"step-{step:06d}.parquet"

    def rollouts(self, step: int) -> Path:
        """Return the file of the training rollouts since the checkpoint before."""
        return self.folder / "rollouts" / f"step-{step:06d}.parquet"

    def all_rollouts(self) -> tuple[Path, ...]:
        return tuple(map(self.rollouts, self.report.saved_steps))

    def files(self, step: int) -> list[Path]:
        """Return all files that were saved at a step."""
        others = (self.optimizer(step), self.validation(step), self.rollouts(step))
        models = (*self.weights(step).rglob("*"), *self.critic(step).rglob("*"))
        return [file for file in (*models, *others) if file.is_file()]

    @property
    def report_file(self) -> Path:
        return self.folder / "report.json"

    @property
    def report(self) -> TrainReport:
        return TrainReport.read(self.report_file)


class FitReport(Document):
    steps: int
    trainer: Literal["trl", "own"]
    held_out: dict[str, float]
    """The held-out `loss`, and for a reward model `accuracy`. It is empty if nothing is held out."""


@dataclass(frozen=True)
class FitFolder:
    """The folder that SFT or the training of a reward model writes."""

    folder: Path

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(model=self.model)

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def report_file(self) -> Path:
        """The report is written last, so it marks the folder as complete."""
        return self.folder / "report.json"

    @property
    def report(self) -> FitReport:
        return FitReport.read(self.report_file)


class TrialReport(Document):
    peak_memory_bytes: int
    """The peak of one training process: on its GPU, or else in main memory."""
    truncated_share: float
    generation_seconds: float
    """Seconds of generation for each rollout, with all processes at work."""
    update_seconds: float
    """Seconds of the update for each rollout, with all processes at work."""
    trained_bytes: int

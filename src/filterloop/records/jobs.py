"""A job holds all that a worker needs, with every `auto` resolved but those that depend on its devices' memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from filterloop.config.compute import RecoveryConfig
from filterloop.config.schema import Config
from filterloop.devices import DeviceType
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.evaluation import Playing, Verifying
from filterloop.records.ledger import History
from filterloop.records.media import MediaAccess
from filterloop.records.stored import Document, Record


class Runtime(Record):
    device: DeviceType
    dtype: Literal["float32", "bfloat16"]
    engine: str


class TinyModelJob(Document):
    kind: Literal["model"] = "model"
    sees_video: bool = False
    output: Path
    recovery: RecoveryConfig = RecoveryConfig()


class Replies(Record):
    """Says that the rows to take in come with replies."""

    kind: Literal["pairs", "examples", "steps"]
    setting: str
    """That which names the files."""
    max_tokens: int | None = None
    separator: str | None = None
    """Of steps."""


class IntakeJob(Document):
    kind: Literal["intake"] = "intake"
    config: Config
    tokenizer: Path
    output: Path
    media: MediaAccess = MediaAccess()
    files: dict[str, list[Path]] = Field({})
    """What each of the config's sources stands for. One that is not here is itself a file."""
    replies: Replies | None = None
    pairs: Path | None = None
    """What intake made of an aligning run's pairs. No training sample may have a held-out one's prompt."""
    trained: list[Path] = Field([])
    """Tables with the ids of the samples that a fork's kept rounds have trained on."""


class SimilarityJob(Document):
    kind: Literal["similarity"] = "similarity"
    config: Config
    samples: Path
    output: Path


class ShapesJob(Document):
    kind: Literal["shapes"] = "shapes"
    config: Config
    models: list[Path]
    output: Path


class MergeJob(Document):
    kind: Literal["merge"] = "merge"
    config: Config
    checkpoint: Checkpoint
    output: Path


class RolloutJob(Document):
    """What it takes to generate and grade."""

    config: Config
    runtime: Runtime
    checkpoint: Checkpoint
    checkpoint_digest: str
    tokenizer: Path
    """Always the starting model, so that token ids cannot drift between stages."""
    longest_prompt_tokens: int
    media: MediaAccess = MediaAccess()

    @property
    def longest_sequence(self) -> int:
        """That an engine may have to hold, in training or in validation."""
        return self.longest_prompt_tokens + self.config.most_completion_tokens


class InferJob(RolloutJob):
    kind: Literal["infer"] = "infer"
    queue: Path
    shard: int
    shards: int = 1
    task: Verifying | Playing | None = None
    """Unset: generate and grade."""


class LearningJob(RolloutJob):
    """What it takes to learn from rollouts too."""

    round: int
    reference: Checkpoint
    samples: Path
    pool: Path
    output: Path
    ptx: Path | None = None
    """What intake made of PPO's supervised examples."""


class TrainJob(LearningJob):
    kind: Literal["train"] = "train"
    validation: Path | None
    """If given, each checkpoint is scored on these samples."""
    resume_points: Path
    steering: History | None = None
    """If given, each step draws its samples by the beliefs."""


class FitJob(LearningJob):
    """Its config has the stage's own settings under `train` and `data`. Its longest prompt includes the reply."""

    kind: Literal["fit"] = "fit"
    objective: Literal["sft", "reward_model", "prm"]
    separator: str | None = None
    """Of a process reward model's steps."""
    held_out: Path | None
    resume_points: Path


class TrialJob(LearningJob):
    kind: Literal["trial"] = "trial"


class OutsideJob(RolloutJob):
    kind: Literal["outside"] = "outside"
    samples: Path
    pool: Path
    data: Path | None
    """The pool in the format that came in, if the trainer is to get that."""
    values: dict[str, Any]
    """Of the command's placeholders, apart from the paths."""
    folder: Path
    output: Path


Job = (
    OutsideJob
    | TinyModelJob
    | IntakeJob
    | SimilarityJob
    | ShapesJob
    | MergeJob
    | InferJob
    | TrainJob
    | FitJob
    | TrialJob
)


@dataclass(frozen=True)
class JobFolder:
    folder: Path

    @property
    def job(self) -> Path:
        return self.folder / "job.json"

    @property
    def events(self) -> Path:
        return self.folder / "events.jsonl"

    @property
    def log(self) -> Path:
        return self.folder / "worker.log"

    def log_of(self, share: int) -> Path:
        """Appending to one file from several hosts loses lines."""
        return self.folder / f"worker.{share}.log" if share else self.log

    @property
    def heartbeat(self) -> Path:
        return self.folder / "heartbeat"

    @property
    def rendezvous(self) -> Path:
        """Ranks meet in this file, because torch's TCP store listens on every interface."""
        return self.folder / "rendezvous"


def read_job(path: Path) -> Job:
    adapter: TypeAdapter[Job] = TypeAdapter(Annotated[Job, Field(discriminator="kind")])
    return adapter.validate_json(path.read_bytes())

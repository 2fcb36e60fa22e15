"""A job holds all that a worker needs, with every `auto` resolved but those that depend on its devices' memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from filterloop.config.align import SftConfig
from filterloop.config.curriculum import SimilarConfig
from filterloop.config.schema import IntakeSpec, RolloutSpec, TrainSpec, WorkerSpec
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
    config: WorkerSpec = WorkerSpec()


class Replies(Record):
    """The rows to take in come with replies."""

    kind: Literal["pairs", "examples", "steps"]
    setting: str
    """The setting that names the files."""
    max_tokens: int | None = None
    separator: str | None = None
    """The text between a reply's steps."""


class IntakeJob(Document):
    kind: Literal["intake"] = "intake"
    config: IntakeSpec
    tokenizer: Path
    output: Path
    media: MediaAccess = MediaAccess()
    files: dict[str, list[Path]] = Field({})
    """The files of each data source. A source that is not here is itself a file."""
    replies: Replies | None = None
    pairs: Path | None = None
    """What intake made of an aligning run's pairs. No training sample may have a held-out one's prompt."""
    trained: list[Path] = Field([])
    """Tables with the ids of the samples that a fork's kept rounds have trained on."""
    forked_splits: Path | None = None
    """The folder with the splits of those rounds, whose held-out samples a fork keeps."""
    resized_sets: list[str] = Field([])
    """The labels of the held-out sets that had another size in those rounds."""


class SimilarityJob(Document):
    kind: Literal["similarity"] = "similarity"
    config: WorkerSpec
    settings: SimilarConfig
    samples: Path
    output: Path


class ShapesJob(Document):
    kind: Literal["shapes"] = "shapes"
    config: WorkerSpec
    models: list[Path]
    output: Path


class MergeJob(Document):
    kind: Literal["merge"] = "merge"
    config: WorkerSpec
    checkpoint: Checkpoint
    output: Path
    merges: bool = True
    dtype: str | None = None
    """The type to save the weights in. Unset: float32."""


class RolloutJob(Document):
    """A job that generates and grades."""

    config: RolloutSpec
    runtime: Runtime
    checkpoint: Checkpoint
    checkpoint_digest: str
    tokenizer: Path
    """This is always the starting model, so that token ids cannot drift between stages."""
    longest_prompt_tokens: int
    media: MediaAccess = MediaAccess()

    @property
    def longest_sequence(self) -> int:
        """The most tokens that an engine may have to hold, in training or in validation."""
        return self.longest_prompt_tokens + self.config.most_completion_tokens


class InferJob(RolloutJob):
    kind: Literal["infer"] = "infer"
    queue: Path
    shard: int
    shards: int = 1
    task: Verifying | Playing | None = None
    """Without a task, the shard generates and grades."""


class LearningJob(RolloutJob):
    """A job that trains a model."""

    round: int
    reference: Checkpoint
    samples: Path
    pool: Path
    output: Path
    ptx: Path | None = None
    """What intake made of PPO's supervised examples."""


class TrainJob(LearningJob):
    kind: Literal["train"] = "train"
    config: TrainSpec
    validation: Path | None
    """The samples for the validation that `train.eval_steps` or `train.checkpoint: best` asks for."""
    resume_points: Path
    steering: History | None = None
    """If given, each step draws its samples by the posterior."""


class FitJob(LearningJob):
    """A supervised job. Its config has the stage's settings under `train` and `data`; prompt lengths count replies."""

    kind: Literal["fit"] = "fit"
    objective: Literal["sft", "reward_model", "prm"]
    separator: str | None = None
    """The text between a process reward model's steps."""
    sft: SftConfig = SftConfig()
    regularization: float = 0.0
    """The weight in a reward model's loss of the scores' mean square."""
    trainer: Literal["auto", "own"] = "auto"
    held_out: Path | None
    resume_points: Path

    @property
    def block(self) -> str:
        """The block in which the user wrote the settings that this job has under `train`."""
        return "evaluate.train_prm" if self.objective == "prm" else f"align.{self.objective}"


class TrialJob(LearningJob):
    kind: Literal["trial"] = "trial"


class OutsideJob(RolloutJob):
    kind: Literal["outside"] = "outside"
    samples: Path
    pool: Path
    data: Path | None
    """The pool in the format that came in, if the trainer is to get that."""
    values: dict[str, Any]
    """The values of the command's placeholders, apart from the paths."""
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

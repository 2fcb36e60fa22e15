"""What stages hand to one another."""

from dataclasses import dataclass, field
from pathlib import Path

from filterloop.curriculum.selection import Rival, Standing
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.compute import Compute
from filterloop.records.intake import IntakeReport, Splits
from filterloop.records.ledger import History, ScoreFolder
from filterloop.records.stored import Document
from filterloop.records.summary import Evaluation


@dataclass(frozen=True)
class Data:
    """The samples, and the starting model whose tokenizer they were checked with."""

    splits: Splits
    report: IntakeReport
    start: Checkpoint
    similarity: Path | None = None
    ptx: Splits | None = None

    @property
    def whole_pool(self) -> "Pool":
        return Pool(self.splits.first_pool, self.report.train, {})


@dataclass(frozen=True)
class Pool:
    file: Path
    size: int
    dropped: dict[str, int]
    """The number of training samples that are not in the pool, by reason."""
    scores: Path | None = None
    """The scores by which the pool was chosen."""
    to_score: Path | None = None
    """The pool plus the samples that could not be graded, which get another try."""
    evidence: tuple[Path, ...] = ()
    """The evidence that the posteriors are fitted to. It is here so that a refused round's evidence is dropped too."""


@dataclass(frozen=True)
class Inference:
    scored_ids: Path
    """The samples that the filter will choose from."""
    train_rollouts: Path
    validation: Evaluation
    history: History
    scoring: Compute


@dataclass(frozen=True)
class Scores:
    files: ScoreFolder
    evidence: tuple[Path, ...]


@dataclass(frozen=True)
class LoopState:
    """What a round starts from."""

    checkpoint: Checkpoint
    pool: Pool
    standing: Standing
    best: Checkpoint
    best_round: int | None = None
    accepted: bool = True
    """Whether the round before was kept."""
    stop_reason: str | None = None
    validations: dict[Rival, Path] = field(default_factory=dict)
    """The rollouts behind the scores in `standing`."""


class SavedState(Document):
    """The state that is saved before each round, for forks and for export."""

    state: LoopState
    yardstick: str
    """The fingerprint of how validation was measured."""

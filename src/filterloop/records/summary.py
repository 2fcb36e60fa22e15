"""What `run` and `status` report. With --json this is printed as it is, so fields are only ever added."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, computed_field, model_validator

from filterloop.records.compute import Compute
from filterloop.records.evaluation import EvaluationReport
from filterloop.records.stored import Document, Record

StageState = Literal["computed", "cached", "failed", "running"]
RunState = Literal["completed", "stopped", "failed", "running"]
RunKind = Literal["loop", "align", "score", "evaluate", "arm"]
"""An `arm` is one of the loops of `filterloop compare`."""
_KIND_FLAGS = {"only_scores": "score", "evaluates": "evaluate", "is_arm": "arm"}
Interruption = Literal["cancelled", "paused", "deleted"]

_WHAT_HAPPENED = {"cancelled": "cancelled", "paused": "paused in Prefect", "deleted": "deleted in Prefect"}


Metrics = dict[str, dict[str, float]]
"""Metrics beside the score, such as pass@k, mIoU or an episode's turns, by set."""


class Evaluation(Record):
    """A model's mean task score on held-out samples."""

    score: float | None
    sets: dict[str, float | None] = Field({})
    sources: dict[str, float | None] = Field({})
    """The mean scores by `set/source`, for samples that name a source."""
    ungraded_samples: int = 0
    task_metrics: Metrics = Field({})
    rollouts: Path | None = None
    """The published file that the scores were read from."""

    def metrics(self, prefix: str) -> dict[str, float | None]:
        sets = self.sets if len(self.sets) > 1 else {}
        figures = {
            # MLflow takes no @ in a name.
            (f"{set_name}/{name}" if sets else name).replace("@", "_at_"): value
            for set_name, values in self.task_metrics.items()
            for name, value in values.items()
        }
        named = sets | self.sources | figures
        return {prefix: self.score} | {f"{prefix}/{name}": score for name, score in named.items()}


class StageName(BaseModel):
    round: int | None
    name: str
    subject: str | None = None

    @property
    def title(self) -> str:
        name = f"{self.name} ({self.subject})" if self.subject else self.name
        return name if self.round is None else f"round {self.round} {name}"


class StageSummary(StageName):
    state: StageState
    path: str | None = None
    seconds: float | None = None
    mlflow_run: str | None = None
    interrupted: bool = False
    """Whether the stage did not finish because the run was stopped or out of time."""
    inherited: bool = False
    """Whether the stage was kept from the run that this one forks."""


class PlannedStage(StageName):
    state: Literal["cached", "compute", "depends"]
    """`depends`: its key is not known until an earlier stage has been computed."""
    why: list[str]


class Fork(Record):
    run: str
    round: int
    """The rounds before this one are that run's."""


class RoundSummary(Record):
    round: int
    pool: int
    kept: int
    dropped: dict[str, int]
    validation: float | None
    validation_sets: dict[str, float | None]
    validation_sources: dict[str, float | None]
    accepted: bool
    path: str
    validation_metrics: Metrics = Field({})
    throughput: float | None = None
    training: Compute | None = None
    scoring: Compute | None = None
    warnings: list[str] = Field([])
    """Signs that the run is going wrong, each in plain words."""


class Rescoring(Record):
    """A kept checkpoint's validation score, after a fork has changed how validation is measured."""

    before_round: int
    """The scores of earlier rounds do not compare with it, nor with those of later ones."""
    round: int | None
    """The checkpoint's round, or None for the starting model."""
    validation: float | None


class Best(Record):
    round: int | None
    """The round is None if none has matched the starting model."""
    validation: float | None
    path: str
    doubt: str | None = None
    """Why the model may be worthless, as a clause such as `which has learnt nothing`."""


class TestScores(Record):
    start: float | None
    best: float | None
    start_metrics: dict[str, float] = Field({})
    best_metrics: dict[str, float] = Field({})


class Alignment(Record):
    """What came before the loop. A stage that was skipped, or is yet to come, leaves its fields unset."""

    pairs: int | None = None
    held_out_pairs: int | None = None
    set_aside_pairs: int | None = None
    sft_model: str | None = None
    sft_loss: float | None = None
    """The mean loss over the tokens of the held-out pairs' chosen replies."""
    reward_model: str | None = None
    reward_accuracy: float | None = None
    """The reward model's accuracy on the held-out pairs."""


class RunSummary(Document):
    run: str
    """The run's id."""
    name: str | None = None
    """The name that the user gave it. A run that resumes or repeats it has the same name."""
    arm: str | None = None
    """The arm and the seed, if the run is part of a comparison."""
    config: str
    model: str | None = None
    """The `model` setting. Runs of earlier releases have it only in their config."""
    kind: RunKind = "loop"
    state: RunState = "running"
    reason: str | None = None
    """Why the run stopped or failed."""
    interruption: Interruption | None = None
    """What a person did, in Prefect or with Ctrl-C, that stopped the run."""
    set_aside: int = 0
    broken: int = 0
    alignment: Alignment | None = None
    evaluation: EvaluationReport | None = None
    """The report is set only once every arm has finished every suite."""
    baseline: float | None = None
    baseline_sources: dict[str, float | None] = Field({})
    baseline_metrics: Metrics = Field({})
    baseline_scoring: Compute | None = None
    rounds: list[RoundSummary] = Field([])
    rescorings: list[Rescoring] = Field([])
    warnings: list[str] = Field([])
    """The warnings of a round that has not finished."""
    best: Best | None = None
    registered: str | None = None
    """The best model's address in MLflow's registry."""
    test: TestScores | None = None
    scores: str | None = None
    """The file with the result of `filterloop score`."""
    stages: list[StageSummary] = Field([])
    overrides: list[str] = Field([])
    reruns: dict[str, float] = Field({})
    """When each --rerun was asked for."""
    resumes: str | None = None
    fork: Fork | None = None
    starting_model: list[str] = Field([])
    """The starting model's folder, and that of its adapter if it has one."""
    score_models: list[str] = Field([])
    """The folders of the reward models and the critic that the run was given, which may be another run's stages."""
    next_optimizer: str | None = None
    """The optimizer state that a further round would start from."""
    started: str
    first_attempt_started: str | None = None
    pid: int | None = None
    flow_run: str | None = None
    attempt: int = 1
    """Prefect's Retry and Resume each begin a new attempt."""
    pauses: int = 0
    """The attempts that Resume began, which Prefect's own count leaves out."""
    mlflow_run: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_kind(cls, stored: Any) -> Any:
        """A stored summary may tell its kind only by these flags, which are also part of the JSON output."""
        if not isinstance(stored, dict):
            return stored
        usual = "align" if stored.get("alignment") else "loop"
        kind = next((kind for flag, kind in _KIND_FLAGS.items() if stored.get(flag)), usual)
        return {"kind": kind} | {name: value for name, value in stored.items() if name not in _KIND_FLAGS}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def only_scores(self) -> bool:
        return self.kind == "score"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def evaluates(self) -> bool:
        return self.kind == "evaluate"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_arm(self) -> bool:
        return self.kind == "arm"

    @property
    def title(self) -> str:
        return f"{self.name} ({self.run})" if self.name else self.run

    @property
    def first_comparable_round(self) -> int:
        """The first round that was validated as the run now validates. Only a fork can make it more than 0."""
        return max((one.before_round for one in self.rescorings), default=0)

    @property
    def comparable_scores(self) -> dict[int | None, float | None]:
        """The validation scores that compare with each other, by round. The starting model's is under None."""
        first = self.first_comparable_round
        rescored = {one.round: one.validation for one in self.rescorings if one.before_round == first}
        return (rescored or {None: self.baseline}) | {row.round: row.validation for row in self.rounds[first:]}

    def is_winning_score(self, round_number: int | None, *, scored_from_round: int) -> bool:
        """Whether the checkpoint is the best, and its score from that round on is the one by which it was chosen."""
        is_best = self.best is not None and self.best.round == round_number
        return is_best and scored_from_round >= self.first_comparable_round

    @property
    def has_reached_its_end(self) -> bool:
        was_interrupted = self.interruption or any(stage.interrupted for stage in self.stages)
        return self.state in ("completed", "stopped") and not was_interrupted

    @property
    def state_text(self) -> str:
        return self.interruption or self.state

    def interrupted_by(self, interruption: Interruption) -> Self:
        way = "Repeating its command" if self.is_arm or self.only_scores else f"`filterloop resume {self.run}`"
        way = f"Resume in Prefect, or {way[0].lower()}{way[1:]}," if interruption == "paused" else way
        reason = f"It was {_WHAT_HAPPENED[interruption]}. {way} goes on from here."
        stages = [s.model_copy(update={"interrupted": True}) if s.state == "failed" else s for s in self.stages]
        changes = {"state": "stopped", "interruption": interruption, "reason": reason, "stages": stages}
        return self.model_copy(update=changes)

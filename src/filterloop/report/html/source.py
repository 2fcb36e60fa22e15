"""What the report reads from the store: the run, its comparison, its samples' statuses and its scores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import ValidationError

from filterloop.config.loading import for_round, load_config
from filterloop.config.schema import Config
from filterloop.curriculum.histories import RoundFiles
from filterloop.curriculum.rules import KEPT
from filterloop.errors import BadInput, explain
from filterloop.kernels.stats import mean_interval
from filterloop.records.comparison import Comparison
from filterloop.records.samples import Ids, places_of
from filterloop.records.stored import read_table
from filterloop.records.summary import RunSummary, StageSummary
from filterloop.report.text import last_part, round_title
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder, all_runs

_STAGES_NAMED = 12
STATUS_COLOURS = {
    "too hard": "#d9603b",
    "trainable": "#2563c9",
    "too easy": "#3fb28f",
    "unsure": "#e5b94e",
    "broken": "#6b3f8f",
    "not scored": "#c4cad4",
}
STATUSES = list(STATUS_COLOURS)
_NOT_SCORED = STATUSES.index("not scored")
Interval = tuple[float, float]


class Source:
    def __init__(self, home: Home, run: RunFolder) -> None:
        self.home = home
        self.run = run
        self.summary = run.summary()
        """The summary is read once, so that all parts of the report agree while the run goes on."""
        self.left_out: list[str] = []
        self._settings: dict[int | None, Config | None] = {}
        self._gone = [stage for stage in self._finished_stages() if not Path(str(stage.path)).is_dir()]
        if self._gone:
            titles = list(dict.fromkeys(stage.title for stage in self._gone))
            more = f" and {len(titles) - _STAGES_NAMED} more" if len(titles) > _STAGES_NAMED else ""
            self.leave_out(
                f"These stages' outputs are gone, as after `filterloop gc`: {', '.join(titles[:_STAGES_NAMED])}{more}. "
                "The intervals, statuses, samples and completions that they held are missing."
            )

    @property
    def has_lost_stages(self) -> bool:
        return bool(self._gone)

    @cached_property
    def all_summaries(self) -> dict[str, RunSummary]:
        """Return the summary of every run in the store, the earliest first."""
        return {run.name: RunSummary.read(run.summary_file) for run in all_runs(self.home)}

    def leave_out(self, note: str) -> None:
        if note not in self.left_out:
            self.left_out.append(note)

    @contextmanager
    def unless_unreadable(self, what: str) -> Iterator[None]:
        try:
            yield
        except (BadInput, OSError, ValidationError, pa.ArrowInvalid) as error:
            self.leave_out(f"{what} cannot be read. {explain(error)}")

    def folder(self, number: int | None, name: str, subject: str | None = None) -> Path | None:
        """Return the folder of a stage that has finished and has not been removed."""
        wanted = (stage for stage in self._finished_stages() if stage.round == number and stage.name == name)
        stage = next((stage for stage in wanted if stage.subject == subject), None)
        return Path(str(stage.path)) if stage and stage not in self._gone else None

    def is_whole(self, number: int | None) -> bool:
        """Whether every stage that a round's sample histories need is still in the store."""
        needed = ("baseline", "train", "infer", "score", "filter")
        return not any(stage.round == number and stage.name in needed for stage in self._gone)

    @cached_property
    def config(self) -> Config | None:
        """The run's own config. A fork's first rounds ran with another, which `settings` finds."""
        if self.run.config.exists():
            with self.unless_unreadable("The run's settings"):
                return load_config(str(self.run.config))
        return None

    def settings(self, number: int | None) -> Config | None:
        if number not in self._settings:
            self._settings[number] = None
            with self.unless_unreadable("The settings of the run that this one forks"):
                owner = self.run.owner_of_round(number) if self.summary.fork else self.run
                config = self.config if owner == self.run else load_config(str(owner.config))
                self._settings[number] = config and for_round(config, number)
        return self._settings[number]

    def _finished_stages(self) -> list[StageSummary]:
        return [stage for stage in self.summary.stages if stage.path and stage.state in ("computed", "cached")]


@dataclass(frozen=True)
class ArmRuns:
    name: str
    runs: list[RunSummary]


def comparison_of(source: Source) -> Comparison | None:
    """Find the latest comparison that has this run as an arm, or that repeated it from the cache."""
    files = source.home.folder.glob("comparisons/*.json")
    for file in sorted(files, key=lambda file: -file.stat().st_mtime):
        with source.unless_unreadable(f"The comparison {file.stem}"):
            comparison = Comparison.read(file)
            is_an_arm = any(one.run == source.run.name for arm in comparison.arms for one in arm.runs)
            if is_an_arm or any(_stages(run) == _stages(source.summary) for run in runs_of(source, comparison)[0].runs):
                return comparison
    return None


def own_arm_of(source: Source) -> RunFolder | None:
    """If the run is a control, returns the compared config's run with the same seed."""
    if comparison := comparison_of(source):
        own, *controls = comparison.arms
        seeds = [one.seed for arm in controls for one in arm.runs if one.run == source.run.name]
        for one in own.runs:
            if one.seed in seeds and one.run in source.all_summaries:
                return RunFolder(source.run.folder.with_name(one.run))
    return None


def runs_of(source: Source, comparison: Comparison) -> list[ArmRuns]:
    known = source.all_summaries
    return [
        ArmRuns(last_part(arm.name), [known[one.run] for one in arm.runs if one.run in known])
        for arm in comparison.arms
    ]


def _stages(summary: RunSummary) -> set[str | None]:
    return {stage.path for stage in summary.stages}


@dataclass(frozen=True)
class RoundStatuses:
    files: RoundFiles
    table: pd.DataFrame
    """The ledger, in the order of the run's samples. A sample that a fork added later has an empty row."""
    statuses: NDArray[np.int64]
    """Each sample's index into STATUSES."""

    @classmethod
    def of(cls, files: RoundFiles, ledger: pd.DataFrame, ids: Ids) -> Self:
        """`ledger` must have the statuses that `Statuses.judge` gives it."""
        table = ledger[["score", "status", "kept", "reason"]].reindex(places_of(ids, ledger["id"]))
        places = pd.Index([name.replace(" ", "_") for name in STATUSES]).get_indexer(pd.Index(table["status"]))
        return cls(files, table, np.where(places >= 0, places, _NOT_SCORED))

    @property
    def title(self) -> str:
        return round_title(self.files.number) + (" (refused)" if self.files.refused else "")

    @property
    def kept(self) -> NDArray[np.bool_]:
        return self.table["kept"].eq(True).to_numpy(bool)

    def decisions(self) -> tuple[list[str], NDArray[np.intp]]:
        """Return a short label for each kind of decision, and each sample's index into the labels."""
        places, reasons = pd.factorize(self.table["reason"].fillna("not in the data yet"))
        words = [reason.replace("_", " ") for reason in reasons]
        kept = [word if word == KEPT else f"kept: {word}" for word in words]
        return [*kept, *(f"left out: {word}" for word in words)], places + len(words) * ~self.kept


@dataclass(frozen=True)
class ValidationScore:
    round: int | None
    score: float
    interval: Interval | None


def validation_scores(source: Source) -> list[ValidationScore]:
    summary = source.summary
    scores = {None: summary.baseline} | {row.round: row.validation for row in summary.rounds}
    return [
        ValidationScore(number, score, _validation_interval(source, number))
        for number, score in scores.items()
        if score is not None
    ]


def interval_on_test(source: Source) -> Interval | None:
    """Return the confidence interval of the best model's test score. That model is tested last."""
    subjects = [stage.subject for stage in source.summary.stages if stage.name == "test"]
    if subjects and (folder := source.folder(None, "test", subjects[-1])):
        with source.unless_unreadable("The test rollouts"):
            return _interval(folder / "test.parquet", None)
    return None


def interval_text(interval: Interval | None) -> str:
    return f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else ""


def _validation_interval(source: Source, number: int | None) -> Interval | None:
    folder, config = source.folder(number, "baseline" if number is None else "infer"), source.settings(number)
    if folder and config:
        with source.unless_unreadable(f"The validation rollouts ({round_title(number)})"):
            return _interval(folder / "validation.parquet", config.select.sets)
    return None


def _interval(rollouts_file: Path, deciding_sets: Sequence[str] | None) -> Interval | None:
    """The sample is the statistical unit, so its rollouts are averaged first."""
    rollouts = read_table(rollouts_file, ["set", "sample_id", "score"]).to_pandas()
    samples = rollouts.groupby(["set", "sample_id"])["score"].mean().dropna()
    sets = [own.to_numpy() for name, own in samples.groupby("set") if not deciding_sets or name in deciding_sets]
    return mean_interval(sets) if sets else None

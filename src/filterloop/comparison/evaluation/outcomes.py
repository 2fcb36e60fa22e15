"""Each arm's score on one suite, computed on the samples or episodes that all arms completed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from filterloop.config.evaluation import ArmConfig
from filterloop.config.schema import Config
from filterloop.curriculum.evaluation import episode_figures, span_figures
from filterloop.errors import StageFailed
from filterloop.kernels.pass_rates import pass_rates
from filterloop.kernels.stats import (
    Episodes,
    clemscore,
    clemscore_interval,
    played_and_quality,
    samples_interval,
)
from filterloop.records.evaluation import SuiteResult
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import stream_samples
from filterloop.records.stored import read_batches, read_table
from filterloop.rewards.attempts import Attempt
from filterloop.rewards.picking import Candidate, Picker

Row = dict[str, Any]
Interval = tuple[float, float, float]
_NO_VERDICT: Row = {"parts": (), "prompt_tokens": 0, "error": None}


class Outcomes(Protocol):
    size: int
    left_out: int

    def result(self, arm: str) -> SuiteResult: ...

    def difference(self, arm: str, other: str) -> Interval | None:
        """Return the mean difference and its paired 95% CI, or None if there are too few samples."""
        ...


@dataclass(frozen=True)
class Answers:
    """One arm's replies to a suite's samples."""

    arm: ArmConfig
    view: Config
    samples: Path
    set_aside: int
    rollouts: Path
    verdicts: Path | None


@dataclass(frozen=True)
class _Answered:
    counted: list[Row]
    """The reply that was picked, or all that were sampled."""
    scores: list[float | None]
    """The scores of all candidates."""
    generated_tokens: int
    verified_tokens: int
    cut_off_share: float

    @property
    def is_graded(self) -> bool:
        return all(row["score"] is not None for row in self.counted)

    @property
    def score(self) -> float:
        return fmean(row["score"] for row in self.counted)


class SampleOutcomes:
    def __init__(self, arms: Mapping[str, Answers]) -> None:
        self._arms = arms
        self._answered = {name: dict(_answered(answers)) for name, answers in arms.items()}
        graded = [{key for key, one in own.items() if one.is_graded} for own in self._answered.values()]
        self._ids = sorted(set.intersection(*graded))
        if not self._ids:
            raise StageFailed("No sample was taken and graded in every arm, so the arms cannot be compared.")
        self.size = len(self._ids)
        self.left_out = max(len(self._answered[name]) + own.set_aside for name, own in arms.items()) - self.size

    def result(self, arm: str) -> SuiteResult:
        answers, answered = self._arms[arm], [self._answered[arm][key] for key in self._ids]
        rows = [row for one in answered for row in one.counted]
        spans = next(iter(span_figures(rows, answers.samples, answers.view.reward).values()), {})
        return SuiteResult(
            score=fmean(one.score for one in answered),
            figures=pass_rates([one.scores for one in answered]) | spans | episode_figures(rows),
            generated_tokens=sum(one.generated_tokens for one in answered),
            verified_tokens=sum(one.verified_tokens for one in answered),
            cut_off_share=fmean(one.cut_off_share for one in answered),
        )

    def difference(self, arm: str, other: str) -> Interval | None:
        ours, theirs = self._answered[arm], self._answered[other]
        return (
            samples_interval(np.array([ours[key].score - theirs[key].score for key in self._ids]))
            if self.size > 1
            else None
        )


class GameOutcomes:
    left_out = 0

    def __init__(self, arms: Mapping[str, Path]) -> None:
        """`arms` maps each arm to its file of episodes. Every file has all episodes, in the same order."""
        columns = ["source", "parts", "completion_tokens"]
        self._rows = {name: read_table(file, columns).to_pylist() for name, file in arms.items()}
        self._games = {name: _by_game(rows) for name, rows in self._rows.items()}
        self.size = len(next(iter(self._rows.values())))

    def result(self, arm: str) -> SuiteResult:
        games, rows = self._games[arm], self._rows[arm]
        figures = dict(zip(("played", "quality"), played_and_quality(list(games.values())), strict=True))
        for name, game in games.items():
            figures |= {f"{name}/played": game.played, f"{name}/quality": game.quality}

        def total(part: str) -> int:
            return sum(int(dict(row["parts"])[part]) for row in rows)

        return SuiteResult(
            score=clemscore(list(games.values())),
            figures={name: value for name, value in figures.items() if value is not None},
            generated_tokens=sum(row["completion_tokens"] for row in rows),
            verified_tokens=total("verified_tokens"),
            cut_off_share=total("cut_off") / max(total("replies"), 1),
        )

    def difference(self, arm: str, other: str) -> Interval | None:
        ours, theirs = list(self._games[arm].values()), list(self._games[other].values())
        return clemscore_interval(ours, theirs) if all(len(game.aborted) > 1 for game in ours) else None


def groups_in(rollouts: Path) -> Iterator[list[Row]]:
    rows = (row for batch in read_batches(rollouts) for row in batch.to_pylist())
    return (list(group) for _, group in groupby(rows, lambda row: row["sample_id"]))


def _answered(answers: Answers) -> Iterator[tuple[str, _Answered]]:
    arm, view = answers.arm, answers.view
    picker = Picker(arm.strategy, arm.aggregation, view.reward)
    verified = groups_in(answers.verdicts) if answers.verdicts else None
    for sample, rows in zip(stream_samples(answers.samples), groups_in(answers.rollouts), strict=True):
        verdicts = next(verified) if verified else [_NO_VERDICT] * len(rows)
        if all(verdict["error"] for verdict in verdicts):
            counted = [rows[0] | {"score": None}]  # an unguided pick must not pass for a guided one
        elif arm.strategy in ("greedy", "sample"):
            counted = rows
        else:
            candidates = [
                Candidate(one.tagged_text, not one.is_cut_off, [score for _, score in verdict["parts"]], one.opening)
                for one, verdict in zip(map(Attempt.stored, rows), verdicts, strict=True)
            ]
            counted = [rows[picker.pick(sample, candidates, derive_seed(view.seed, "pick", sample.id))]]
        tokens = sum(row["completion_tokens"] for row in rows), sum(verdict["prompt_tokens"] for verdict in verdicts)
        cut_off = fmean(row["finish_reason"] != "stop" for row in rows)
        yield sample.id, _Answered(counted, [row["score"] for row in rows], *tokens, cut_off)


def _by_game(rows: Sequence[Row]) -> dict[str, Episodes]:
    games = {}
    for name, episodes in groupby(rows, lambda row: str(row["source"])):
        parts = [dict(row["parts"]) for row in episodes]
        games[name] = Episodes(*(np.array([one[key] for one in parts], float) for key in ("aborted", "main_score")))
    return games

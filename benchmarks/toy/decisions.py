"""Replaying recorded rounds to both scoring plans, and counting the wrong decisions that each makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from filterloop.config.loading import load_config
from filterloop.curriculum.adaptive.policy import assess
from filterloop.curriculum.adaptive.waves import score_in_waves
from filterloop.curriculum.ledger import Tally
from filterloop.kernels.curriculum.evidence import Evidence, Feature
from filterloop.kernels.curriculum.posteriors import Posteriors

ROUNDS = 5
FIXED = 16
BUDGETS = (1, 2, 3, 4.5, 6.5, 16)
"""Generations for each sample and round."""
_CONFIG = load_config("smoke", ["filter.policy=adaptive", "train.group_size=8"])


@dataclass(frozen=True)
class Round:
    ROLLOUTS: ClassVar[int] = 48

    step: int
    trained_rows: np.ndarray
    trained_at: np.ndarray
    training_scores: np.ndarray
    """[groups, rollouts]"""
    scores: np.ndarray
    """[samples, ROLLOUTS], from the round's last model. A plan takes as many as it wants, from the left."""
    true_chance_to_differ: np.ndarray


def errors_of_plans(features: list[Feature], rounds: list[Round], budgets: Sequence[float]) -> dict[str, Any]:
    """The fixed plan's share of wrong decisions at each threshold, and the adaptive one's generations and share."""
    truth = np.array([one.true_chance_to_differ >= _CONFIG.filter.min_chance for one in rounds])
    first = np.array([one.scores[:, :FIXED] for one in rounds])
    dissent = FIXED - (first[..., None] == first[..., None, :]).sum(-1).max(-1)
    fixed = [float(((dissent >= least) != truth).mean()) for least in (1, 2, 3)]
    replays = (_replay(features, rounds, budget) for budget in budgets)
    return {"fixed": fixed, "adaptive": [(spent, float((decided != truth).mean())) for spent, decided in replays]}


def saving(seeds: list[dict[str, Any]]) -> dict[str, Any]:
    """The fixed plan gets its best threshold. An adaptive plan that never matches it is credited with no saving."""
    fixed = float(np.mean([seed["fixed"] for seed in seeds], 0).min())
    spent, wrong = np.mean([seed["adaptive"] for seed in seeds], 0).T
    needed = float(np.interp(-fixed, -np.minimum.accumulate(wrong), spent, right=FIXED))
    curve = [{"generations": x, "wrong": y} for x, y in zip(spent.tolist(), wrong.tolist(), strict=True)]
    return {"fixed_wrong": fixed, "adaptive": curve, "generations": needed, "generation_saving": FIXED / needed}


def describe(found: dict[str, Any]) -> str:
    curve = ", ".join(f"{point['wrong']:.1%} at {point['generations']:.1f}" for point in found["adaptive"])
    return f"{found['generation_saving']:.1f} times fewer. Wrong: {found['fixed_wrong']:.1%} at {FIXED} fixed; {curve}."


def seen_in(this_round: list[Evidence], samples: int) -> pd.DataFrame:
    groups = Evidence.joined(*this_round)
    graded, total = (np.bincount(groups.rows, values, samples) for values in (groups.graded, groups.total))
    return Tally(graded, graded, total, np.zeros(samples)).table(list(map(str, range(samples))))


def _replay(features: list[Feature], rounds: list[Round], budget: float) -> tuple[float, np.ndarray]:
    samples, history, decided, spent = len(rounds[0].scores), [], [], 0
    for one in rounds:
        size, taken = one.training_scores.shape[1], np.zeros(samples, int)
        history.append(
            Evidence.of(
                one.trained_rows.repeat(size), one.trained_at.repeat(size), one.training_scores.ravel(), trained=True
            )
        )

        def ask(rows: np.ndarray, rollouts: int, wave: int, one: Round = one, taken: np.ndarray = taken) -> Evidence:
            scores = one.scores[rows[:, None], taken[rows, None] + np.arange(rollouts)].ravel()
            taken[rows] += rollouts
            return Evidence.of(rows.repeat(rollouts), np.full(len(scores), one.step), scores, trained=False)

        posteriors = Posteriors(features, samples, Evidence.joined(*history), one.step)
        score_in_waves(posteriors, _CONFIG, int(budget * samples), ask, np.random.default_rng(one.step))
        # As the score stage does: all of a sample's waves are one group, and the posteriors are made anew.
        rows, columns = np.nonzero(np.arange(Round.ROLLOUTS) < taken[:, None])
        history.append(Evidence.of(rows, np.full(len(rows), one.step), one.scores[rows, columns], trained=False))
        posteriors = Posteriors(features, samples, Evidence.joined(*history), one.step)
        scores = assess(seen_in(history[-2:], samples), posteriors, size, _CONFIG.filter.min_chance)
        decided.append((scores["status"] != "too_hard") & (scores["chance_trainable"] >= 0.5))
        spent += len(rows)
    return spent / samples / len(rounds), np.array(decided)

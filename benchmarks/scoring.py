"""How many generations the adaptive plan saves, in simulation: python benchmarks/scoring.py [--json]

Five rounds decide, for every sample, whether it is trainable. The fixed plan spends 16 generations on each in each
round. The adaptive plan runs at several budgets, and is read off at the fixed plan's share of wrong decisions.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from filterloop.kernels.curriculum.evidence import Feature, quantile_codes, quantity
from toy.decisions import BUDGETS, ROUNDS, Round, describe, errors_of_plans, saving

_SAMPLES = 2000
_STEPS_IN_A_ROUND = 50


@dataclass(frozen=True)
class World:
    """Pass rates move in ways that the posteriors do not assume: they rise, jump, and fall."""

    feature_share: float
    """The share of the difficulty's variance that one column explains."""
    trained_share: float
    """Of the samples, in each round. Their training rollouts are free."""

    def rounds(self, rng: np.random.Generator) -> tuple[list[Feature], Iterator[Round]]:
        column, hidden = rng.normal(size=(2, _SAMPLES))
        logits = 4 * (np.sqrt(self.feature_share) * column + np.sqrt(1 - self.feature_share) * hidden) - 1
        return [quantity(quantile_codes(column, 24))], self._drift(logits, rng)

    def _drift(self, logits: np.ndarray, rng: np.random.Generator) -> Iterator[Round]:
        speeds = rng.exponential(0.3, _SAMPLES)
        for number in range(ROUNDS):
            steps = number * _STEPS_IN_A_ROUND + rng.integers(_STEPS_IN_A_ROUND, size=_SAMPLES)
            jumps = rng.choice([0, 4, -3], _SAMPLES, p=[0.96, 0.03, 0.01])
            change = speeds + 0.3 * rng.standard_t(3, _SAMPLES) + jumps
            rows = np.flatnonzero(rng.random(_SAMPLES) < self.trained_share)
            then = logits + change * (steps / _STEPS_IN_A_ROUND - number)
            training = rng.random((len(rows), 8)) < _rate(then[rows, None])
            logits = logits + change
            logits[rows] += 0.5 * (training.any(1) & ~training.all(1))  # being learned from helps a sample
            scores = rng.random((_SAMPLES, Round.ROLLOUTS)) < _rate(logits[:, None])
            differs = 1 - _rate(logits) ** 8 - (1 - _rate(logits)) ** 8
            yield Round((number + 1) * _STEPS_IN_A_ROUND, rows, steps[rows], 1.0 * training, 1.0 * scores, differs)


WORLDS = {
    "a useless column, every sample trained on": World(0, 1),
    "a useless column, a quarter trained on": World(0, 0.25),
    "a telling column, every sample trained on": World(0.7, 1),
    "a telling column, a quarter trained on": World(0.7, 0.25),
}


def _rate(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    worlds = {}
    for name, world in WORLDS.items():
        drawn = (world.rounds(np.random.default_rng(seed)) for seed in options.seeds)
        worlds[name] = saving([errors_of_plans(features, list(rounds), BUDGETS) for features, rounds in drawn])
        if not options.json:
            print(f"{name}: {describe(worlds[name])}", flush=True)
    # All worlds together: the generations that one plan needs over those that the other does.
    overall = 16 / fmean(found["generations"] for found in worlds.values())
    if options.json:
        print(json.dumps({"generation_saving": overall, "worlds": worlds}))
    else:
        print(f"Over all worlds, {overall:.1f} times fewer generations.")


if __name__ == "__main__":
    main()

"""The figures by which arms are scored on a suite."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from filterloop.kernels.arrays import Floats

_RESAMPLES = 2000


def pass_at_k(rollouts: int, solved: int, k: int) -> float:
    """The chance that k of the rollouts, drawn without replacement, hold a solved one. It is unbiased."""
    return 1 - comb(rollouts - solved, k) / comb(rollouts, k)


def mean_interval(differences: Floats) -> tuple[float, float, float]:
    """The mean of at least two paired differences, and Student's 95% interval."""
    mean, count = float(differences.mean()), len(differences)
    reach = float(stdtrit(count - 1, 0.975) * differences.std(ddof=1) / np.sqrt(count))
    return mean, mean - reach, mean + reach


@dataclass(frozen=True)
class Episodes:
    """Of one game."""

    aborted: Floats
    scores: Floats
    """From 0 to 100. NaN for an episode that has none."""

    def __getitem__(self, places: NDArray[np.int64]) -> "Episodes":
        return Episodes(self.aborted[places], self.scores[places])

    @property
    def played(self) -> float:
        return _rounded(100 * (1 - self.aborted).mean())

    @property
    def quality(self) -> float | None:
        known = self.scores[~np.isnan(self.scores)]
        return _rounded(known.mean()) if len(known) else None


def played_and_quality(games: Sequence[Episodes]) -> tuple[float, float | None]:
    qualities = [quality for game in games if (quality := game.quality) is not None]
    return _rounded(np.mean([game.played for game in games])), _rounded(np.mean(qualities)) if qualities else None


def clemscore(games: Sequence[Episodes]) -> float:
    """Rounded at each stage, as clemcore does. It is 0 if every episode was aborted."""
    played, quality = played_and_quality(games)
    return _rounded(played / 100 * (quality or 0))


def clemscore_interval(ours: Sequence[Episodes], theirs: Sequence[Episodes]) -> tuple[float, float, float]:
    """The difference, and its 95% interval from drawing each game's episodes anew, the same for both sides."""
    rng, differences = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        draws = [rng.integers(len(game.aborted), size=len(game.aborted)) for game in ours]
        drawn = [[game[places] for game, places in zip(side, draws, strict=True)] for side in (ours, theirs)]
        differences.append(clemscore(drawn[0]) - clemscore(drawn[1]))
    low, high = np.quantile(differences, [0.025, 0.975])
    return _rounded(clemscore(ours) - clemscore(theirs)), float(low), float(high)


def _rounded(value: float | np.floating) -> float:
    return float(np.round(value, 2))

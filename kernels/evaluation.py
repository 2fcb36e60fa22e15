"""The metrics by which arms are scored on a suite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import comb

import numpy as np
from scipy.special import stdtrit

from filterloop.kernels.arrays import Floats


def pass_at_k(rollouts: int, solved: int, k: int) -> float:
    """Return the unbiased chance that k of the rollouts, drawn without replacement, include a solved one."""
    return 1 - comb(rollouts - solved, k) / comb(rollouts, k)


def paired_interval(differences: Floats) -> tuple[float, float, float]:
    """Return the mean of at least two paired differences, and Student's 95% confidence interval."""
    mean, count = float(differences.mean()), len(differences)
    margin = float(stdtrit(count - 1, 0.975) * differences.std(ddof=1) / np.sqrt(count))
    return mean, mean - margin, mean + margin


@dataclass(frozen=True)
class Episodes:
    """The outcomes of one game's episodes."""

    aborted: Floats
    scores: Floats
    """Scores run from 0 to 100, and are NaN for an episode that has none."""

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
    """The score is rounded at each stage, as in clemcore. It is 0 if every episode was aborted."""
    played, quality = played_and_quality(games)
    return _rounded(played / 100 * (quality or 0))


def clemscore_interval(ours: Sequence[Episodes], theirs: Sequence[Episodes]) -> tuple[float, float, float]:
    """Return the difference, and Student's 95% interval by a paired jackknife. Each game needs two episodes.

    A bootstrap's interval is too narrow for the few episodes that a game often has.
    """
    left_out = [one - other for one, other in zip(_without_each(ours), _without_each(theirs), strict=True)]
    freedoms = np.array([len(game) - 1 for game in left_out])
    variances = freedoms * np.array([game.var() for game in left_out])
    mean, margin = _rounded(clemscore(ours) - clemscore(theirs)), 0.0
    if variances.any():
        freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()  # Satterthwaite's
        margin = float(stdtrit(freedom, 0.975) * np.sqrt(variances.sum()))
    return mean, mean - margin, mean + margin


def _without_each(games: Sequence[Episodes]) -> Iterator[Floats]:
    """Yield each game's leave-one-out clemscores. They are not rounded, which would hide what one episode changes."""
    played = np.array([(1 - game.aborted).mean() for game in games])
    counts = np.array([np.isfinite(game.scores).sum() for game in games])
    qualities = np.array([np.nansum(game.scores) for game in games]) / np.maximum(counts, 1)
    for place, game in enumerate(games):
        others, size = np.arange(len(games)) != place, len(game.aborted)
        own_played = (size * played[place] - (1 - game.aborted)) / (size - 1)
        own_counts = counts[place] - np.isfinite(game.scores)
        own_quality = (np.nansum(game.scores) - np.nan_to_num(game.scores)) / np.maximum(own_counts, 1)
        with_a_quality = np.maximum((counts[others] > 0).sum() + (own_counts > 0), 1)
        yield (
            (played[others].sum() + own_played) / len(games) * (qualities[others].sum() + own_quality) / with_a_quality
        )


def _rounded(value: float | np.floating) -> float:
    return float(np.round(value, 2))

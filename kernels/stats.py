"""Statistics of scores: confidence intervals, differences between arms, learning curves and clemscore."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from filterloop.kernels.arrays import Floats

Z_95 = 1.959963984540054
Curve = tuple[Sequence[float], Sequence[float]]
"""A curve is the compute spent, rising from 0, and the score at each point."""


def wilson_interval(mean: Floats, count: Floats) -> tuple[Floats, Floats]:
    """Return the 95% Wilson interval, or all of 0 to 1 where the count is 0.

    It assumes the variance of right-or-wrong scores, the largest possible, so it is cautious for partial credit.
    """
    successes = np.nan_to_num(mean) * count
    centre = (successes + Z_95**2 / 2) / (count + Z_95**2)
    spread = Z_95 / (count + Z_95**2) * np.sqrt(successes * (1 - np.nan_to_num(mean)) + Z_95**2 / 4)
    return np.clip(centre - spread, 0, 1), np.clip(centre + spread, 0, 1)


def mean_interval(sets: Sequence[Floats]) -> tuple[float, float]:
    """Return the 95% interval of the mean over sets of the mean over their samples' scores, which run from 0 to 1.

    About two scores of 0 and two of 1 are added, shared between the sets, before the normal interval is taken. For
    right-or-wrong scores that is Agresti and Coull's. It narrows with partial credit, and never to a point.
    """
    added = Z_95**2 / 2 / len(sets)
    counts = np.array([len(scores) for scores in sets]) + 2 * added
    means = (np.array([scores.sum() for scores in sets]) + added) / counts
    squares = (np.array([(scores**2).sum() for scores in sets]) + added) / counts
    margin = Z_95 * np.sqrt(((squares - means**2) / counts).sum()) / len(sets)
    # What was added pulls small sets towards a half, together by more than the margin.
    centre, seen = means.mean(), np.mean([scores.mean() for scores in sets])
    return float(max(0, min(seen, centre - margin))), float(min(1, max(seen, centre + margin)))


def seeds_and_samples_interval(differences: Floats) -> tuple[float, float, float]:
    """Return the mean of differences[seed, sample], and its 95% confidence interval.

    Both the seeds and the test samples are draws: other seeds would train other models, and other samples would favour
    another arm. The variance is the sum of the two, with Satterthwaite's degrees of freedom.
    """
    seeds, samples = differences.shape
    if _are_equal(differences):
        return _interval_of_equal_differences(float(differences.mean()), samples)
    mean, by_seed, by_sample = float(differences.mean()), differences.mean(1), differences.mean(0)
    of_seeds = by_seed.var(ddof=1) / seeds
    of_samples = 0.0
    if samples > 1:
        # The noise of single answers is in both margins, and must count once.
        noise = ((differences - by_seed[:, None] - by_sample + mean) ** 2).sum() / ((seeds - 1) * (samples - 1))
        of_seeds = max(of_seeds, noise / (seeds * samples))
        of_samples = max(0.0, by_sample.var(ddof=1) - noise / seeds) / samples
    variance = of_seeds + of_samples
    freedom = variance**2 / (of_seeds**2 / (seeds - 1) + of_samples**2 / max(1, samples - 1))
    margin = float(stdtrit(freedom, 0.975) * np.sqrt(variance))
    return mean, mean - margin, mean + margin


def samples_interval(differences: Floats) -> tuple[float, float, float]:
    """Return the mean of two arms' differences in score on at least two samples, and its 95% confidence interval."""
    if _are_equal(differences):
        return _interval_of_equal_differences(float(differences.mean()), len(differences))
    return paired_interval(differences)


def _are_equal(differences: Floats) -> bool:
    return bool(np.ptp(differences) < 1e-12)


def _interval_of_equal_differences(mean: float, samples: int) -> tuple[float, float, float]:
    """Student's interval would be a point, although other samples could differ by anything from -1 to 1.

    Their share is bounded by Clopper and Pearson's interval for an event that was never seen.
    """
    unseen = 1 - 0.025 ** (1 / samples)
    return mean, mean - unseen * (1 + mean), mean + unseen * (1 - mean)


def mean_curve(curves: Sequence[Curve]) -> tuple[Floats, Floats]:
    """Average the curves. Each is interpolated linearly, and stays level after its end."""
    compute = np.unique(np.concatenate([spent for spent, _ in curves]))
    return compute, np.mean([np.interp(compute, *curve) for curve in curves], 0)


def compute_to_reach(compute: Floats, scores: Floats, target: float) -> float | None:
    if not len(reached := np.flatnonzero(scores >= target - 1e-12)):
        return None
    around = slice(max(0, reached[0] - 1), reached[0] + 1)
    return float(np.interp(target, scores[around], compute[around]))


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

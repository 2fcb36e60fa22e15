"""Statistics that tell whether one arm beat another, and when each reached a score."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from filterloop.kernels.arrays import Floats

Curve = tuple[Sequence[float], Sequence[float]]
"""A curve is the compute spent, rising from 0, and the score at each point."""


def paired_interval(differences: Floats) -> tuple[float, float, float]:
    """Return the mean of differences[seed, sample], and its 95% confidence interval.

    Both the seeds and the test samples are draws: other seeds would train other models, and other samples would favour
    another arm. The variance is the sum of the two, with Satterthwaite's degrees of freedom.
    """
    seeds, samples = differences.shape
    mean, by_seed, by_sample = float(differences.mean()), differences.mean(1), differences.mean(0)
    of_seeds = by_seed.var(ddof=1) / seeds
    of_samples = 0.0
    if samples > 1:
        # The noise of single answers is in both margins, and must count once.
        noise = ((differences - by_seed[:, None] - by_sample + mean) ** 2).sum() / ((seeds - 1) * (samples - 1))
        of_seeds = max(of_seeds, noise / (seeds * samples))
        of_samples = max(0.0, by_sample.var(ddof=1) - noise / seeds) / samples
    if not (variance := of_seeds + of_samples):
        return mean, mean, mean
    freedom = variance**2 / (of_seeds**2 / (seeds - 1) + of_samples**2 / max(1, samples - 1))
    margin = float(stdtrit(freedom, 0.975) * np.sqrt(variance))
    return mean, mean - margin, mean + margin


def mean_curve(curves: Sequence[Curve]) -> tuple[Floats, Floats]:
    """Average the curves. Each is interpolated linearly, and stays level after its end."""
    compute = np.unique(np.concatenate([spent for spent, _ in curves]))
    return compute, np.mean([np.interp(compute, *curve) for curve in curves], 0)


def compute_to_reach(compute: Floats, scores: Floats, target: float) -> float | None:
    if not len(reached := np.flatnonzero(scores >= target - 1e-12)):
        return None
    around = slice(max(0, reached[0] - 1), reached[0] + 1)
    return float(np.interp(target, scores[around], compute[around]))

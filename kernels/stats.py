"""Confidence intervals of scores."""

from collections.abc import Sequence

import numpy as np

from filterloop.kernels.arrays import Floats

Z_95 = 1.959963984540054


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

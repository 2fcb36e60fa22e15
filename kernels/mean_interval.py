"""How sure a score on held-out samples is."""

from collections.abc import Sequence

import numpy as np

from filterloop.kernels.arrays import Floats
from filterloop.kernels.intervals import Z_95


def mean_interval(sets: Sequence[Floats]) -> tuple[float, float]:
    """The 95% interval of the mean over sets of the mean over their samples' scores, which run from 0 to 1.

    About two scores of 0 and two of 1 are added, shared between the sets, before the normal interval is taken. For
    right-or-wrong scores that is Agresti and Coull's. It narrows with partial credit, and never to a point.
    """
    added = Z_95**2 / 2 / len(sets)
    counts = np.array([len(scores) for scores in sets]) + 2 * added
    means = (np.array([scores.sum() for scores in sets]) + added) / counts
    squares = (np.array([(scores**2).sum() for scores in sets]) + added) / counts
    reach = Z_95 * np.sqrt(((squares - means**2) / counts).sum()) / len(sets)
    # What was added pulls small sets towards a half, together by more than the reach.
    centre, seen = means.mean(), np.mean([scores.mean() for scores in sets])
    return float(max(0, min(seen, centre - reach))), float(min(1, max(seen, centre + reach)))

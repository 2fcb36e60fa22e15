"""How sure a mean score is."""

import numpy as np

from filterloop.kernels.arrays import Floats

Z_95 = 1.959963984540054


def wilson_interval(mean: Floats, count: Floats) -> tuple[Floats, Floats]:
    """The 95% Wilson interval, or all of 0 to 1 where the count is 0.

    It assumes the variance of right-or-wrong scores, the largest possible, so it is cautious for partial credit.
    """
    successes = np.nan_to_num(mean) * count
    centre = (successes + Z_95**2 / 2) / (count + Z_95**2)
    spread = Z_95 / (count + Z_95**2) * np.sqrt(successes * (1 - np.nan_to_num(mean)) + Z_95**2 / 4)
    return np.clip(centre - spread, 0, 1), np.clip(centre + spread, 0, 1)

"""Spending less within a group: which of its rollouts to train on."""

import numpy as np

from filterloop.kernels.arrays import Floats


def subset_factors(advantages: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Return a factor on each rollout's loss, with a mean of 1, so that the gradient has no bias.

    Of the rollouts on each side of the baseline, all but `count` / 2 get 0. They are drawn systematically, in
    proportion to their advantages, and so each side keeps its summed advantage exactly.
    """
    factors, draws = np.ones(len(advantages)), count // 2
    for side in (np.flatnonzero(advantages > 0), np.flatnonzero(advantages < 0)):
        if len(side) > draws:
            expected = draws * advantages[side] / advantages[side].sum()
            passed = np.floor(np.minimum(np.cumsum(expected), draws) + rng.random())
            factors[side] = np.diff(passed, prepend=0) / expected
    return factors

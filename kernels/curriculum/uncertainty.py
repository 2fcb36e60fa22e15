"""The uncertainty of the posteriors: credible intervals, and the value of more rollouts."""

import numpy as np
from scipy.special import betainc, betaincinv

from filterloop.kernels.arrays import Floats
from filterloop.kernels.curriculum.posteriors import Posteriors, compared_rollouts


def score_and_interval(posteriors: Posteriors) -> tuple[Floats, Floats, Floats]:
    """Return the posterior mean and the central 95% interval, widened if need be to hold a skewed posterior's mean."""
    a, b = posteriors.of_scores()
    mean = a / (a + b)
    # A quantile takes microseconds, so posteriors whose parameters agree to 2% share one.
    steps_a, steps_b = np.round(50 * np.log([a, b])).astype(np.int64)
    _, first, shared = np.unique(steps_a * 2**20 + steps_b, return_index=True, return_inverse=True)
    low, high = (betaincinv(a[first], b[first], level)[shared] for level in (0.025, 0.975))
    return mean, np.minimum(low, mean), np.maximum(high, mean)


def chance_of_being_trainable(posteriors: Posteriors, group_size: int, min_chance: float) -> Floats:
    """Return the probability that each sample's true chance to differ is `min_chance` or more."""
    group_size = compared_rollouts(group_size)
    a, b = posteriors.of_differing()
    if posteriors.has_partial_credit:
        return np.asarray(1 - betainc(a, b, 1 - (1 - min_chance) ** (1 / (group_size - 1))))
    edge = lowest_trainable_rate(group_size, min_chance)
    return np.asarray(betainc(a, b, 1 - edge) - betainc(a, b, edge))


def lowest_trainable_rate(group_size: int, min_chance: float) -> float:
    """Return the pass rate at which a group of right-or-wrong scores differs with probability `min_chance`."""
    rates = np.linspace(0, 0.5, 2001)
    return float(np.interp(min_chance, 1 - rates**group_size - (1 - rates) ** group_size, rates))


def worth_of_asking(trainable: Floats, trials_so_far: Floats, rollouts: int) -> Floats:
    """Return the chance of a wrong decision, times the part of the posterior's spread that `rollouts` would remove."""
    return np.minimum(trainable, 1 - trainable) * np.sqrt(rollouts / (rollouts + trials_so_far))

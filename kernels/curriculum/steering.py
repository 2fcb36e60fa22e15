"""Dynamic sampling: ways to choose k of n items, and drawing each training step's samples by their posteriors."""

import numpy as np
from numpy.typing import NDArray

from filterloop.kernels.arrays import Floats, Ints
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.kernels.curriculum.posteriors import Posteriors

_REUSE_EXPONENT = 3.0
_MOST_GROUPS_BETWEEN_FITS = 256


def evenly_spaced(n: int, k: int) -> NDArray[np.int64]:
    """Return k positions from 0 to n - 1, exactly as Time-R1 rounds torch.linspace to get them.

    linspace works in float32 and counts its second half back from the end. Both decide which way a half falls.
    """
    if k >= n or k == 1:
        return np.arange(min(n, k))
    # Beyond a few million, float32's rounding errors would make neighbouring positions collide.
    real = np.float32 if n <= 2**20 else np.float64
    i: NDArray[np.floating] = np.arange(k).astype(real)
    step = real(n - 1) / real(k - 1)
    positions = np.where(i < k // 2, step * i, real(n - 1) - step * (real(k - 1) - i))
    return np.unique(np.round(positions).astype(np.int64))


def weighted_draw(log_weights: NDArray[np.float64], k: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Draw k positions without replacement, in order of drawing. With Gumbel noise no weight can underflow."""
    return np.argsort(-(log_weights + rng.gumbel(size=len(log_weights))))[:k]


def highest(
    keys: NDArray[np.float64],
    k: int,
    rng: np.random.Generator,
    shares: tuple[NDArray[np.int64], NDArray[np.int64]] | None = None,
) -> NDArray[np.int64]:
    """Return the positions of the k highest keys, in ascending order.

    `shares` gives each position's class and each class's size. The classes then take turns in proportion to their
    sizes, from a random start, and one that runs out leaves its turns to the others.
    """
    if k >= len(keys):
        return np.arange(len(keys))
    if shares:
        classes, sizes = shares
        order = np.lexsort((-keys, classes))
        ranks = np.empty(len(keys))
        ranks[order] = np.arange(len(keys)) - np.searchsorted(classes[order], classes[order])
        keys = -(ranks + rng.random(len(sizes))[classes]) / sizes[classes]
    return np.sort(np.argpartition(-keys, k)[:k])


def log_priority(chance_to_differ: Floats, uses: Ints) -> Floats:
    """A sample's priority falls each time that it is learned from, so that an epoch covers most of a pool.

    With a higher power of the chance more groups differ, but a task that starts slowly is starved.
    """
    return np.asarray(np.log(np.maximum(chance_to_differ, 1e-6)) - _REUSE_EXPONENT * np.log1p(uses))


class Steering:
    """Chooses each step's samples from the pool. Its state follows from the steps that it has observed."""

    def __init__(
        self, posteriors: Posteriors, pool: Ints, group_size: int, explore: float, sources: Ints | None
    ) -> None:
        """If `sources` gives each sample's source, each source keeps the share that it has among all samples."""
        self._posteriors = posteriors
        self._pool = np.sort(pool)
        self._group_size = group_size
        self._explore = explore
        self._sources = None if sources is None else (sources[self._pool], np.bincount(sources))
        self._groups = self._groups_at_last_fit = 0
        self._priorities = self._priorities_of(self._pool)

    def weights(self) -> Floats:
        """Return each sample's share of the draws, in the order of the pool's rows."""
        even = self._explore / len(self._pool)
        return np.asarray((1 - self._explore) * self._priorities / self._priorities.sum() + even)

    def choose(self, count: int, rng: np.random.Generator) -> Ints:
        weights = self.weights()
        return self._pool[highest(weights / rng.standard_exponential(len(weights)), count, rng, self._sources)]

    def observe(self, step: Evidence) -> None:
        self._posteriors.observe(step)
        self._posteriors.step += 1
        self._groups += len(step.rows)
        if self._groups - self._groups_at_last_fit >= min(self._groups / 4, _MOST_GROUPS_BETWEEN_FITS):
            self._groups_at_last_fit = self._groups
            self._posteriors.fit()
            self._priorities = self._priorities_of(self._pool)
        else:
            self._priorities[np.searchsorted(self._pool, step.rows)] = self._priorities_of(step.rows)

    def _priorities_of(self, rows: Ints) -> Floats:
        return np.exp(
            log_priority(self._posteriors.chance_to_differ(self._group_size, rows), self._posteriors.uses[rows])
        )

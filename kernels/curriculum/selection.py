"""Ways to choose k of n items."""

import numpy as np
from numpy.typing import NDArray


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

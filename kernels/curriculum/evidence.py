"""Groups of rollouts, reduced to what a belief can learn from them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from filterloop.kernels.arrays import Floats, Ints

TRAINED_ALONE = 2
_DIGITS = 9


@dataclass(frozen=True)
class Evidence:
    """One entry for each group. Only task scores count, and only those of rollouts that could be graded."""

    rows: Ints
    """Which sample."""
    steps: Ints
    """Training steps that the model had taken since the start of the loop."""
    graded: Ints
    total: Floats
    squares: Floats
    dissent: Ints
    """Rollouts whose score is not the group's most common."""
    trained: Ints
    """0 for a group of scoring, 1 for one of training, and TRAINED_ALONE for a lone rollout that PPO trained on."""

    @classmethod
    def of(cls, rows: Ints, steps: Ints, scores: Floats, *, trained: bool) -> Self:
        """From one entry for each rollout, in any order. Those of one sample and step are a group."""
        scores = scores.round(_DIGITS)
        group_keys = steps * (int(rows.max(initial=0)) + 1) + rows
        order = np.lexsort((scores, group_keys))
        scores, opens_group = scores[order], np.diff(group_keys[order], prepend=-1) != 0
        firsts, graded = np.flatnonzero(opens_group), ~np.isnan(scores)
        runs = np.flatnonzero(opens_group | (np.diff(scores, prepend=-1) != 0))
        run_lengths = np.diff(runs, append=len(scores)) * graded[runs]
        commonest = np.maximum.reduceat(run_lengths, np.flatnonzero(opens_group[runs]))
        known, counts = np.nan_to_num(scores), np.add.reduceat(graded, firsts, dtype=np.int64)
        sums = np.add.reduceat(known, firsts), np.add.reduceat(known**2, firsts)
        kinds = np.where(np.diff(firsts, append=len(scores)) == 1, TRAINED_ALONE, 1) * trained
        return cls(rows[order[firsts]], steps[order[firsts]], counts, *sums, counts - commonest, kinds)

    @classmethod
    def joined(cls, *parts: "Evidence") -> Self:
        """In the order of their steps. Within one, samples are shuffled: the last few must stand for them all."""
        columns = [np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True)]
        whole = cls(*columns)
        order = np.lexsort((whole.rows * 2654435761 % 2**32, whole.steps))
        return cls(*(column[order] for column in columns))

    @classmethod
    def empty(cls) -> Self:
        return cls.of(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), trained=False)


# MERGED: What samples have in common, as columns of a regression.
@dataclass(frozen=True)
class Trait:
    codes: NDArray[np.integer]
    """For each sample, its row of the basis."""
    basis: NDArray[np.float32]
    """[values, dimensions], with mean 0 and a total variance of 1 over the samples."""


def category(codes: NDArray[np.integer]) -> Trait:
    return _standardised(codes, np.eye(int(codes.max()) + 1))


def quantity(codes: NDArray[np.integer]) -> Trait:
    """Each dimension is the step from one value to the next, so that neighbours share their evidence."""
    return _standardised(codes, np.tri(int(codes.max()) + 1, k=-1)[:, :-1])


def _standardised(codes: NDArray[np.integer], basis: NDArray[np.float64]) -> Trait:
    shares = np.bincount(codes) / len(codes)
    centred = basis - shares @ basis
    return Trait(codes, (centred / np.sqrt((shares @ centred**2).sum())).astype(np.float32))


def quantile_codes(values: NDArray[np.float64], most: int) -> Ints:
    """Up to `most` classes of about equal size, in order. Missing values are a class below all others."""
    known = np.isfinite(values)
    edges = np.unique(values[known])
    if len(edges) > most:
        edges = np.quantile(values[known], np.arange(most) / most, method="lower")
    return np.unique(np.where(known, np.searchsorted(edges, values, "right"), 0), return_inverse=True)[1]


def standardised_vectors(vectors: NDArray[np.float32], dimensions: int) -> NDArray[np.float32]:
    """Centred, cut to the directions that vary most, and scaled to a total variance of 1."""
    vectors = vectors - vectors.mean(0, dtype=np.float64).astype(np.float32)
    if vectors.shape[1] > dimensions:
        vectors = vectors @ np.linalg.eigh(vectors.T @ vectors)[1][:, -dimensions:]
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors).mean(dtype=np.float64)) or 1
    return np.asarray(vectors)

"""What the posteriors are fitted to: statistics of groups of rollouts, and the samples' features."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from filterloop.kernels.arrays import Floats, Ints

TRAINED_ALONE = 2
_DIGITS = 9


@dataclass(frozen=True)
class Evidence:
    """Each array has an entry for each group. Only the task scores of graded rollouts count."""

    rows: Ints
    """The index of the group's sample."""
    steps: Ints
    """The number of training steps that the model had taken since the start of the loop."""
    graded: Ints
    total: Floats
    squares: Floats
    dissent: Ints
    """The number of rollouts whose score is not the group's most common."""
    trained: Ints
    """It is 0 for a group from scoring, 1 for one from training, and TRAINED_ALONE for a lone rollout of PPO."""

    @classmethod
    def of(cls, rows: Ints, steps: Ints, scores: Floats, *, trained: bool) -> Self:
        """Reduce rollouts, given in any order, to groups. The rollouts of one sample and step are a group."""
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
        """Concatenate the parts by step. Samples are shuffled within a step, since the last few must stand for all."""
        columns = [np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True)]
        whole = cls(*columns)
        order = np.lexsort((whole.rows * 2654435761 % 2**32, whole.steps))
        return cls(*(column[order] for column in columns))

    @classmethod
    def empty(cls) -> Self:
        return cls.of(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), trained=False)

    def rescaled(self, low: float, high: float) -> Self:
        """Map scores from `low` to `high` onto 0 to 1."""
        total = (self.total - low * self.graded) / (high - low)
        squares = (self.squares - 2 * low * self.total + low**2 * self.graded) / (high - low) ** 2
        return replace(self, total=np.clip(total, 0, self.graded), squares=np.clip(squares, 0, self.graded))


@dataclass(frozen=True)
class Feature:
    """A feature of the samples, as columns of the regression that gives their priors."""

    codes: NDArray[np.integer]
    """Each sample's row in `basis`."""
    basis: NDArray[np.float32]
    """Its shape is [values, dimensions]. Over the samples it has mean 0 and a total variance of 1."""


def category(codes: NDArray[np.integer]) -> Feature:
    return _standardised(codes, np.eye(int(codes.max()) + 1))


def quantity(codes: NDArray[np.integer]) -> Feature:
    """Each dimension is the step from one value to the next, so that neighbours share their evidence."""
    return _standardised(codes, np.tri(int(codes.max()) + 1, k=-1)[:, :-1])


def _standardised(codes: NDArray[np.integer], basis: NDArray[np.float64]) -> Feature:
    shares = np.bincount(codes) / len(codes)
    centred = basis - shares @ basis
    return Feature(codes, (centred / np.sqrt((shares @ centred**2).sum())).astype(np.float32))


def quantile_codes(values: NDArray[np.float64], most: int) -> Ints:
    """Bin the values into up to `most` ordered classes of about equal size. Missing values are the lowest class."""
    known = np.isfinite(values)
    edges = np.unique(values[known])
    if len(edges) > most:
        edges = np.quantile(values[known], np.arange(most) / most, method="lower")
    return np.unique(np.where(known, np.searchsorted(edges, values, "right"), 0), return_inverse=True)[1]


def standardised_vectors(vectors: NDArray[np.float32], dimensions: int) -> NDArray[np.float32]:
    """Centre the vectors, keep their first principal components, and scale them to a total variance of 1."""
    vectors = vectors - vectors.mean(0, dtype=np.float64).astype(np.float32)
    if vectors.shape[1] > dimensions:
        vectors = vectors @ np.linalg.eigh(vectors.T @ vectors)[1][:, -dimensions:]
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors).mean(dtype=np.float64)) or 1
    return np.asarray(vectors)

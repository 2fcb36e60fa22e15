"""Every sample's posterior: for its score, and for the chance that a group's scores will differ.

While every score has been 0 or 1, one rate gives both. With partial credit a mean score says little about that, since
a model may earn 0.6 every time. A second rate is then kept: how often a rollout departs from the sample's usual score.
"""

from collections.abc import Sequence

import numpy as np

from filterloop.kernels.arrays import Floats, Ints
from filterloop.kernels.curriculum.evidence import TRAINED_ALONE, Evidence, Feature
from filterloop.kernels.curriculum.rates import Rates, chance_of_only_hits

EVERY_SAMPLE = slice(None)
_ITERATIONS_FROM_SCRATCH = 5
_MOST_TRIALS_IN_A_ROLLOUT = 8


def compared_rollouts(group_size: int) -> int:
    """PPO sets a lone rollout against its critic's estimate, which stands for a second one."""
    return max(2, group_size)


class Posteriors:
    def __init__(self, features: Sequence[Feature], samples: int, history: Evidence, step: int) -> None:
        """The posteriors are a function of the evidence alone, so nothing else need be stored."""
        self.step = step
        """The current training step. The caller raises it as the model trains."""
        self._scores, self._dissent = Rates(features, samples), Rates(features, samples)
        # How much an old group counts depends on the drift, which is known only after a first pass.
        for _ in range(2):
            self.uses = np.zeros(samples, np.int64)
            """How many groups of each sample have been learned from, or could not be graded."""
            self.was_tried = np.zeros(samples, bool)
            """Whether any rollout of each sample has been graded."""
            self.has_scored = np.zeros(samples, bool)
            """Whether any rollout of each sample has scored above 0."""
            self._variance = self._largest_variance = 0.0
            self._scores.forget_counts()
            self._dissent.forget_counts()
            self.observe(history)
            self.fit(_ITERATIONS_FROM_SCRATCH)

    @property
    def has_partial_credit(self) -> bool:
        return self._largest_variance - self._variance > 1e-6

    def observe(self, evidence: Evidence) -> None:
        """Update each observed sample's posterior at once. Those of similar samples follow at the next `fit`."""
        rows, steps, graded, total = evidence.rows, evidence.steps, evidence.graded, evidence.total
        is_used = (evidence.dissent > 0) | (graded == 0) | (evidence.trained == TRAINED_ALONE)
        np.add.at(self.uses, rows, (evidence.trained > 0) & is_used)
        self.was_tried[rows[graded > 0]] = True
        self.has_scored[rows[total > 0]] = True
        of_the_means = float((total**2 / np.maximum(graded, 1)).sum())
        self._variance += float(evidence.squares.sum()) - of_the_means
        self._largest_variance += float(total.sum()) - of_the_means
        # A score that varies less than a right-or-wrong one would is worth several of those.
        trials = min((self._largest_variance + 1) / (self._variance + 1), _MOST_TRIALS_IN_A_ROLLOUT)
        self._scores.observe(rows, steps, trials * total, trials * (graded - total))
        agreeing = np.maximum(graded - 1, 0) - evidence.dissent
        self._dissent.observe(rows, steps, evidence.dissent.astype(float), agreeing.astype(float))

    def fit(self, iterations: int = 2) -> None:
        if self.has_partial_credit:
            self._scores.fit(iterations)
        self._deciding.fit(iterations)

    def of_scores(self) -> tuple[Floats, Floats]:
        """Return the Beta parameters (a, b) of each sample's score."""
        return self._scores.shapes(EVERY_SAMPLE, self.step)

    def of_differing(self, rows: Ints | slice = EVERY_SAMPLE) -> tuple[Floats, Floats]:
        """Return the Beta parameters (a, b) of the rate on which the chance to differ depends."""
        return self._deciding.shapes(rows, self.step)

    def chance_to_differ(self, group_size: int, rows: Ints | slice = EVERY_SAMPLE) -> Floats:
        group_size = compared_rollouts(group_size)
        a, b = self.of_differing(rows)
        if self.has_partial_credit:
            return 1 - chance_of_only_hits(b, a, group_size - 1)
        return 1 - chance_of_only_hits(a, b, group_size) - chance_of_only_hits(b, a, group_size)

    def influences(self) -> Floats:
        return self._deciding.influences()

    @property
    def _deciding(self) -> Rates:
        return self._dissent if self.has_partial_credit else self._scores

"""Samplers that a user might write instead of using a policy of ours."""

from collections.abc import Generator

import numpy as np

from toy.grpo import Groups
from toy.loop import Loop

_GROUPS_IN_A_RUNNING_SHARE = 20


class DynamicSampling(Loop):
    """DAPO's: a step goes on sampling until it has `prompts_per_step` mixed groups.

    DAPO discards the surplus. Here it is trained on, which makes the control stronger.
    """

    def run(self) -> Generator[object, None, None]:
        wanted, parts = self.config.train.prompts_per_step, []
        while True:
            groups = self.training_groups(self._rng.choice(self.pool, 2 * wanted, replace=False))
            parts.append(groups[groups.are_mixed])
            if sum(len(part.rows) for part in parts) >= wanted:
                self.learn(Groups.joined(parts))
                parts = []
            yield


class ByLength(Loop):
    """A prompt's weight is the running share of mixed groups at its length, to the power 1.5, plus 0.01."""

    def run(self) -> Generator[object, None, None]:
        lengths = np.array([len(sample.prompt) for sample in self.problems.samples])
        shares = np.full(lengths.max() + 1, 0.5)
        while True:
            weights = (shares**1.5 + 0.01)[lengths]
            rows = self._rng.choice(len(weights), self.config.train.prompts_per_step, p=weights / weights.sum())
            self.learn(groups := self.training_groups(rows))
            for length, is_mixed in zip(lengths[rows], groups.are_mixed, strict=True):
                shares[length] += (is_mixed - shares[length]) / _GROUPS_IN_A_RUNNING_SHARE
            yield

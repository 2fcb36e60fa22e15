"""The adaptive policy, with one mechanism taken out or changed."""

from collections.abc import Generator
from copy import deepcopy
from unittest.mock import patch

import numpy as np

from filterloop.kernels.curriculum import steering
from toy.grpo import Groups
from toy.loop import Loop
from toy.model import Transformer


class WithoutPool(Loop):
    """Steering draws from all samples."""

    def filter(self) -> None:
        everything = np.arange(len(self.pool))
        super().filter()
        self.pool = everything


class WithoutWear(Loop):
    def run(self) -> Generator[object, None, None]:
        with patch.object(steering, "_REUSE_EXPONENT", 0):
            yield from super().run()


class WithoutFeatures(Loop):
    def run(self) -> Generator[object, None, None]:
        self.features = []
        self.posteriors = self._believe()
        return super().run()


class Overlapped(Loop):
    """As with `train.overlap`, groups are learnt from one update after they were sampled, and steer one step later."""

    steering_lag = 1
    _waiting: tuple[Groups, Transformer] | None = None

    def learn(self, groups: Groups) -> None:
        due, self._waiting = self._waiting, (groups, deepcopy(self.learner.model).requires_grad_(False))
        if due:
            self.spent.trained += self.learner.learn(self.problems, *due)
        self.steps += 1

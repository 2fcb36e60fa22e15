"""The default policy, with one mechanism taken out."""

from collections.abc import Generator
from unittest.mock import patch

import numpy as np

from filterloop.kernels.curriculum import steering
from toy.loop import Loop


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

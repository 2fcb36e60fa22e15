"""How a reward model's raw scores become scores from 0 to 1."""

import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import Field, FiniteFloat, ValidationError

from filterloop.errors import BadInput
from filterloop.records.stored import Document

CALIBRATION_FILE = "calibration.json"


class Calibration(Document):
    """A logistic curve. It keeps the order of all scores, and has no ends at which they would tie."""

    center: FiniteFloat = 0.0
    """The raw score that becomes 0.5."""
    scale: FiniteFloat = Field(1.0, gt=0)
    """A raw score this far above `center` becomes 0.73."""

    @classmethod
    def fit(cls, raw_scores: Iterable[float]) -> Self:
        """Fit to the scores of held-out replies, chosen and rejected alike, to spread them evenly over 0 to 1."""
        scores = list(raw_scores)
        if not scores or not all(map(math.isfinite, scores)):
            raise ValueError("a calibration needs at least one score, and all must be finite")
        # Match a logistic distribution to the scores' mean and variance.
        scale = statistics.pstdev(scores) * math.sqrt(3) / math.pi
        return cls(center=statistics.fmean(scores), scale=scale or 1.0)

    @classmethod
    def beside(cls, model: Path) -> Self | None:
        if not (file := model / CALIBRATION_FILE).is_file():
            return None
        try:
            found = cls.read(file)
        except ValidationError:
            found = cls()
        if not {"center", "scale"} <= found.model_fields_set:
            raise BadInput(f'{file} should look like {{"center": 0.0, "scale": 1.0}}, with a scale above 0.')
        return found

    def write_beside(self, model: Path) -> None:
        self.write(model / CALIBRATION_FILE)

    def score(self, raw: float) -> float:
        # This is the sigmoid, written with tanh so that it cannot overflow.
        return 0.5 + 0.5 * math.tanh((raw - self.center) / (2 * self.scale))

"""What `compare` reports. With --json this is printed as it is, so fields are only ever added."""

from typing import Literal

from filterloop.records.compute import Compute, Measure
from filterloop.records.stored import Document, Record


class ArmRun(Record):
    seed: int
    run: str
    rounds: int
    test: float | None
    compute: Compute
    stop_reason: str | None
    """Why the run ended before its compute was spent."""


class Difference(Record):
    """The config's test score minus a control's, with its 95% CI."""

    mean: float
    low: float
    high: float
    verdict: Literal["better", "worse", "no measurable difference"]


class Saving(Record):
    """How many times as much compute a control needs as the config does, with its 95% CI."""

    mean: float
    low: float
    high: float


class Arm(Record):
    name: str
    test: float
    compute: Compute
    """The mean over seeds."""
    compute_to_target: float | None
    difference: Difference | None
    saving: Saving | None = None
    runs: list[ArmRun]


class Comparison(Document):
    config: str
    by: Measure
    test_samples: int
    test_at_start: float | None
    target: float | None
    """The validation score at which each arm's compute is read off."""
    arms: list[Arm]
    """The config's own arm comes first."""

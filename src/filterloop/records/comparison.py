"""What `compare` and `diff` report. With --json this is printed as it is, so fields are only ever added."""

from typing import Any, Literal

from pydantic import Field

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
    """A difference of test scores, with its 95% CI. In `compare` it is the config's score minus another arm's."""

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
    overrides: list[str] = Field([])
    """The settings that the arm changes, each as key=value."""
    test: float
    compute: Compute
    """The mean over seeds."""
    compute_to_target: float | None
    difference: Difference | None
    saving: Saving | None = None
    same_validation: bool = True
    """Whether it is validated on the config's samples. If not, it has no `compute_to_target` and no `saving`."""
    runs: list[ArmRun]


class Comparison(Document):
    config: str
    by: Measure
    equal_compute: bool = True
    test_samples: int
    test_at_start: float | None
    target: float | None
    """The validation score at which each arm's compute is read off."""
    arms: list[Arm]
    """The config's own arm comes first."""


class Divergence(Record):
    stage: str
    why: list[str]
    """The inputs in which the two stages' keys differ. It is empty if `gc` has freed one of them."""


class RunDiff(Record):
    """Two runs. Each pair has the first run's value and then the second's."""

    runs: tuple[str, str]
    names: tuple[str | None, str | None]
    settings: dict[str, tuple[Any, Any]]
    """Only the settings that differ."""
    results: dict[str, tuple[Any, Any]]
    shared_stages: int
    diverges_at: Divergence | None
    test_difference: Difference | None
    """The second run's test score minus the first's, if both were graded alike on the same samples."""
    test_differs_in: list[str]
    """Why the test scores do not compare: any of `test samples`, `reward` and `grading`."""

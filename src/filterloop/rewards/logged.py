"""What a user's reward reports beside its values, through TRL's `log_metric` and `log_extra` or in verl's dict."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from filterloop.privacy import redact


@dataclass(frozen=True)
class Logged:
    """What was reported of one rollout, as plain values that any process can load."""

    metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)


class RewardLog:
    """Collects what one call of a reward function reports."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)
        self._details: dict[int, dict[str, Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self._metrics[redact(str(name))].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns[redact(str(column))].extend(map(_plain, values))

    def log_details(self, rollout: int, details: Mapping[str, Any]) -> None:
        """Take the entries of verl's dict. Its numbers are metrics too."""
        self._details[rollout] = _plain(details)

    def by_rollout(self, count: int) -> list[Logged]:
        # A fault in logging must not cost the group its grades.
        for name in [name for name, values in self._columns.items() if len(values) != count]:
            given = len(self._columns.pop(name))
            print(f"log_extra got {given} values of {name!r} for {count} completions, and drops them.", file=sys.stderr)
        shared, found = {name: fmean(values) for name, values in self._metrics.items()}, []
        for rollout in range(count):
            details = self._details.get(rollout, {})
            numbers = {name: float(value) for name, value in details.items() if _is_a_metric(value)}
            extras = {name: values[rollout] for name, values in self._columns.items()}
            found.append(Logged(shared | numbers, extras | details))
        return found


def _is_a_metric(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _plain(value: Any) -> Any:
    """Convert a value to JSON's types, and take secrets out of it, since it is stored."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {redact(str(name)): _plain(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if value is None or type(value) in (bool, int) else redact(str(value))

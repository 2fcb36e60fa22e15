"""The compute that a piece of work took."""

from typing import Literal

from filterloop.records.stored import Record

Measure = Literal["tokens", "seconds"]
_PASSES_IN_AN_UPDATE = 3
"""An update is a forward pass, and a backward pass that takes about as long as two."""


class Compute(Record):
    generated_tokens: int = 0
    trained_tokens: int = 0
    """Completion tokens that went through an update. Those of a skipped group did not."""
    device_seconds: float = 0.0
    """Seconds of generating, grading and updating, summed over devices. Loading and saving do not count."""

    def __add__(self, other: "Compute") -> "Compute":
        return Compute(**{name: value + getattr(other, name) for name, value in self})

    def divided_by(self, count: int) -> "Compute":
        tokens = {name: round(getattr(self, name) / count) for name in ("generated_tokens", "trained_tokens")}
        return Compute(**tokens, device_seconds=self.device_seconds / count)

    def cost(self, measure: Measure = "tokens") -> float:
        if measure == "seconds":
            return self.device_seconds
        return self.generated_tokens + _PASSES_IN_AN_UPDATE * self.trained_tokens

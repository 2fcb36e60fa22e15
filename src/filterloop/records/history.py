"""Where the rollouts are that the beliefs are made from."""

from pathlib import Path

from filterloop.records.stored import Record


class History(Record):
    similarity: Path | None = None
    """Unset in a loop that keeps no beliefs."""
    evidence: tuple[Path, ...] = ()
    """Of the earlier rounds that were not refused."""
    training_rollouts: tuple[Path, ...] = ()
    """Of this round."""
    first_step: int = 0
    """Steps taken before this round."""
    step: int = 0
    """Steps taken by the model that is now asked about."""

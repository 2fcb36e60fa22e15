"""What a trial measured."""

from filterloop.records.stored import Document


class TrialReport(Document):
    peak_memory_bytes: int
    """Of one training process: on its GPU, or else in main memory."""
    truncated_share: float
    generation_seconds: float
    """For each rollout, with all processes at work."""
    update_seconds: float
    """Likewise."""
    trained_bytes: int

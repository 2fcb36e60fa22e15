"""Settings of how a run is kept going. None of them changes a result."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from filterloop.config.section import Section


class RecoveryConfig(Section):
    retries: NonNegativeInt = 2
    """How often a stage is tried again after a fault that may pass, such as a killed worker."""
    retry_seconds: NonNegativeFloat = 10.0
    """The wait before each retry."""
    stall_minutes: PositiveFloat | None = 30.0
    """A worker that makes no progress for this long is ended. Loading or saving a model counts as no progress."""
    checkpoint_minutes: NonNegativeFloat = 15.0
    """Training keeps its progress after the first step that ends this long after the last time; at 0, after each."""
    grace_seconds: NonNegativeFloat = 60.0
    """How long a worker that is being ended may take to finish its update and keep its progress."""


class StoreConfig(Section):
    shared_folder: str | None = None
    """With an MLflow server: a folder that all your machines reach. Large files go there instead of being uploaded."""
    upload_limit_mb: NonNegativeFloat = 100.0
    """Files above this size count as large."""

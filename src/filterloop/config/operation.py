"""Settings of how a run is kept going, stored and tracked. None of them changes a result."""

import re
from typing import Annotated, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
)

from filterloop.config.section import (
    PATH,
    Section,
)

_Destination = Literal["tensorboard", "wandb", "mlflow", "all", "none"]
Grace = Literal["auto"] | NonNegativeFloat


def _as_destinations(value: object) -> object:
    names = [] if value is None else value if isinstance(value, list) else [value]
    if unknown := [name for name in names if name not in get_args(_Destination)]:
        raise ValueError(f"curves cannot go to {unknown[0]!r}. Choose from: {', '.join(get_args(_Destination))}")
    if "none" in names and len(names) > 1:
        raise ValueError("none cannot stand beside others")
    return names


def _checked_model_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,199}", name):
        raise ValueError("a name in the registry starts with a letter or a digit, and holds only those and _ . -")
    return name


Destinations = Annotated[list[_Destination], BeforeValidator(_as_destinations)]
ModelName = Annotated[str, AfterValidator(_checked_model_name)]


class RecoveryConfig(Section):
    retries: NonNegativeInt = 2
    """How often a stage is tried again after a fault that may pass, such as a killed worker."""
    retry_seconds: NonNegativeFloat = 10.0
    """The wait before each retry."""
    stall_minutes: PositiveFloat | None = 30.0
    """A worker that makes no progress for this long is ended. Loading or saving a model counts as no progress."""
    checkpoint_minutes: NonNegativeFloat = 15.0
    """Training keeps its progress after the first step that ends this long after the last time; at 0, after each."""
    grace_seconds: Grace = "auto"
    """How long a worker that is being ended may take to finish its update and keep its progress. `auto` is 60, and in
    training 8 more for each GB of the resume point."""


class StoreConfig(Section):
    shared_folder: Annotated[str | None, PATH] = None
    """With an MLflow server: a folder that all your machines reach. Large files go there instead of being uploaded."""
    upload_limit_mb: NonNegativeFloat = 100.0
    """Files above this size count as large."""

"""Asking a busy Prefect server again without a long pause."""

from functools import cache

from prefect.client import base

_SOONER: dict[float, float] = {2: 0.1, 4: 0.5}


@cache
def shorten_first_pauses() -> None:
    """On SQLite, the server refuses a write that meets another, as a round's start often does. The other takes
    milliseconds, but the client pauses for 2, 4, 8… seconds, and has no setting for that."""
    if with_jitter := vars(base).get("clamped_poisson_interval"):
        vars(base)["clamped_poisson_interval"] = lambda pause, jitter: with_jitter(_SOONER.get(pause, pause), jitter)

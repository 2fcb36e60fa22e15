"""Errors that are explained to the user without a traceback."""

import difflib
from collections.abc import Iterable

from filterloop.faults import DISK_FULL, is_disk_full
from filterloop.privacy import redact


class FilterloopError(Exception):
    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class StageFailed(FilterloopError):
    """A stage could not finish. Running again may help."""


class RetryableError(StageFailed):
    """A fault that is worth a retry, such as a killed worker."""


class InputChanged(StageFailed):
    """A file was edited after the run had read it."""

    unchanged_until = 0.0
    """The last time at which the file was seen unchanged."""


class StopRequested(Exception):
    """The run was asked to stop, or its time is up. This is not a fault."""


class BadInput(FilterloopError):
    """The config, the data or a user's function is at fault. Running again will not help."""

    exit_status = 2


class Unusable(ValueError):
    """A row is set aside. Rows are counted by reason, so what differs between them goes in `detail`."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        super().__init__(reason)
        self.detail = detail


class Broken(Unusable):
    """A medium is missing or cannot be read."""


def explain(error: BaseException) -> str:
    if isinstance(error, FilterloopError):
        return str(error)
    if is_disk_full(error):
        return DISK_FULL
    # Prefect turns SIGTERM into an exception of its own.
    return redact(f"{type(error).__name__}: {error}") if isinstance(error, Exception) else "It was interrupted."


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the closest choice, or lists them all when none is close."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}." if known else "There are none."

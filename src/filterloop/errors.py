"""Errors that are explained to the user without a traceback."""

import difflib
from collections.abc import Iterable


class FilterloopError(Exception):
    exit_status = 1


class StageFailed(FilterloopError):
    """A stage could not finish. Running again may help."""


class BadInput(FilterloopError):
    """The config, the data or a user's function is at fault. Running again will not help."""

    exit_status = 2


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, or lists them all when none is close."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}."

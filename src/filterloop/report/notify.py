"""Telling a user's function that a run has ended."""

import threading
from collections.abc import Callable

from filterloop import plugins
from filterloop.records.summary import RunSummary

_TIMEOUT_SECONDS = 60


def notify(reference: str, summary: RunSummary, say: Callable[[str], None]) -> None:
    """Tell the user's function that the run has ended. An error or a hang in it does not change how the run ends."""
    problems = [f"it took longer than {_TIMEOUT_SECONDS} s"]

    def call() -> None:
        try:
            plugins.load(reference)(summary.model_dump(mode="json"))
            problems.clear()
        except BaseException as error:
            problems.append(f"{type(error).__name__}: {error}")

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(_TIMEOUT_SECONDS)
    if problems:
        say(f"notify failed: {problems[-1]}")

"""SIGTERM as an exception, raised only where the weights are those of a whole step."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Preempted(BaseException):
    """Not an Exception, so that no library's handler swallows it."""


class Preemption:
    def __init__(self) -> None:
        self._was_asked = False
        self._is_deferred = False
        signal.signal(signal.SIGTERM, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        # The signal often comes twice: from a scheduler, and from our own tether.
        is_first, self._was_asked = not self._was_asked, True
        if is_first and not self._is_deferred:
            raise Preempted

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._is_deferred = True
        yield
        self._is_deferred = False
        if self._was_asked:
            raise Preempted

    def ignore(self) -> None:
        """For a worker that is on its way out."""
        self._is_deferred = True

"""SIGTERM as an exception, raised only where the weights are those of a whole step."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from filterloop.training.distributed.ranks import Ranks

T = TypeVar("T")


class Preempted(BaseException):
    """This is no Exception, so that no library's handler swallows it."""


@contextmanager
def ending_by_the_signal() -> Iterator[None]:
    """Turn Preempted back into SIGTERM, so that the worker's exit status tells of the preemption."""
    try:
        yield
    except Preempted:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


class Preemption:
    """Preemption of a rank that can save the progress by itself. It interrupts anywhere, unless it is deferred."""

    def __init__(self, *, is_deferred: bool = False) -> None:
        self._was_asked = False
        self._is_deferred = is_deferred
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

    def droppable(self, work: Callable[[], T]) -> T:
        """Run work that is this rank's alone, and that preemption may cut short."""
        return work()

    def ignore(self) -> None:
        """Ignore further signals, since the worker is on its way out."""
        self._is_deferred = True


class JointPreemption(Preemption):
    """Preemption of ranks that save the progress together. If any gets the signal, all raise at the same place.

    All must therefore make the same calls. If one has died, the others fail in the exchange, or are ended in it.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        super().__init__(is_deferred=True)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        yield
        self._stop_if_any_was_asked()

    def droppable(self, work: Callable[[], T]) -> T:
        with suppress(Preempted):
            self._is_deferred = False
            if not self._was_asked:
                result = work()
            self._is_deferred = True
        self._stop_if_any_was_asked()
        return result

    def _stop_if_any_was_asked(self) -> None:
        if any(self._ranks.all_gather([self._was_asked])):
            raise Preempted

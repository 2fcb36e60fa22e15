"""Keeping the garbage collector out of large imports, where it takes a third of the time and frees nothing."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def quick_imports() -> Iterator[None]:
    """Whatever exists by the block's end is left out of every later collection, those at exit included."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_seldom() -> None:
    """This suits a process whose libraries import lazily, but no worker, whose garbage may hold GPU memory."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)


def collect_everything_at_exit() -> None:
    """A file that a module has left open is flushed only when it is collected."""
    atexit.unregister(gc.unfreeze)
    atexit.register(gc.unfreeze)

"""Going on when the reader of our output has left, as `head` does."""

import io
import os
import stat
import sys
from typing import Any, TextIO


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            # The descriptor itself, so that native code and children can write to it too.
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.fileno())
            return len(data)


def outlive_closed_pipes() -> None:
    """Any print could otherwise end a run, such as one in a user's policy. The run's log keeps every line."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout = _unbreakable(sys.stdout)
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.stderr = _unbreakable(sys.stderr)


def _unbreakable(stream: TextIO) -> TextIO:
    if not stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
        return stream
    stream.flush()
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)

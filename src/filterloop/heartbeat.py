"""How a worker shows that it is getting somewhere. Only real work beats, so a hung worker falls silent."""

import time
from contextlib import suppress
from pathlib import Path

_SECONDS_BETWEEN_BEATS = 0.25

_file: Path | None = None
_last = 0.0


def send_to(file: Path) -> None:
    global _file
    _file = file
    beat()


def beat() -> None:
    global _last
    if _file and time.monotonic() - _last >= _SECONDS_BETWEEN_BEATS:
        _last = time.monotonic()
        with suppress(OSError):
            _file.touch()

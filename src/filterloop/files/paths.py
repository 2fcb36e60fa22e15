"""Paths as people write them."""

import os
from pathlib import Path


def expand_home(path: str | Path) -> Path:
    """As in a shell, `~name` stays if there is no such user. Path's own method raises, without naming the path."""
    return Path(os.path.expanduser(path))  # noqa: PTH111

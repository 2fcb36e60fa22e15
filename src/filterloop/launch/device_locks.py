"""Locks by which all filterloop runs on a host, of any user and any store, keep off each other's devices."""

import fcntl
import hashlib
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from filterloop.records.machines import Device

# Not the temporary folder, which schedulers and users set to one of their own.
_USUAL_FOLDER = "/tmp/filterloop-devices"


def take_free(candidates: Sequence[Device], count: int, held: ExitStack) -> list[Device] | None:
    """All or none, so that two jobs never each wait for the other's. The locks end with `held`, or with the process."""
    folder = Path(os.environ.get("FILTERLOOP_DEVICE_LOCKS") or _USUAL_FOLDER)
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    with ExitStack() as choosing, ExitStack() as taken:
        _lock(folder / "choosing", choosing, wait=True)
        chosen: list[Device] = []
        for device in candidates:
            name = hashlib.sha256(device.identity.encode()).hexdigest()[:16]
            if len(chosen) < count and _lock(folder / name, taken, wait=False):
                chosen.append(device)
        if len(chosen) < count:
            return None
        held.enter_context(taken.pop_all())
        return chosen


def _lock(file: Path, held: ExitStack, *, wait: bool) -> bool:
    """Opened only to read, since the file may be another user's."""
    with suppress(FileExistsError):
        created = os.open(file, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o644)
        os.close(created)
    descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        return False
    held.callback(os.close, descriptor)
    return True

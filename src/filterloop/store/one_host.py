"""Keeping to one host at a time what cannot be shared over a network file system."""

import fcntl
import socket
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from filterloop.errors import BadInput
from filterloop.files.mounts import mount_of

_held: dict[Path, IO[str]] = {}


def keep_to_this_host(path: Path, why: str, cure: str) -> None:
    """Until this process ends, other hosts are refused. Any number of this host's processes may share `path`.

    A note beside it names the host, and each process there holds a shared lock. Where hosts see each other's locks,
    the last one's end frees the path. Elsewhere nothing shows that a host has finished, so its note stands.
    """
    if path in _held:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    mount, here, note = mount_of(path), socket.gethostname(), Path(f"{path}.host")
    are_locks_shared = mount.has_shared_inodes and not mount.option_for_local_locks
    with FileLock(f"{path}.host.lock"):
        users = Path(f"{path}.users.lock").open("a+")  # noqa: SIM115 (it stays open, to hold the lock)
        if are_locks_shared:
            with suppress(BlockingIOError):
                fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                note.unlink(missing_ok=True)
        # Exclusive creation is atomic on a network file system even where locks are not shared.
        with suppress(FileExistsError), note.open("x", encoding="utf-8") as file:
            file.write(here)
        if (host := note.read_text("utf-8")) != here:
            users.close()
            wait = "wait until it has ended there" if are_locks_shared else f"delete {note} once nothing runs there"
            raise BadInput(f"{why}, and the host {host!r} has it. Run this on that host, or {wait}. {cure}")
        fcntl.flock(users, fcntl.LOCK_SH)
        _held[path] = users

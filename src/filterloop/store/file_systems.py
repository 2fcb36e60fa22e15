"""What the store needs of its file systems: working locks, and one host at a time for SQLite on a network mount."""

import fcntl
import socket
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from filterloop.errors import BadInput
from filterloop.files.mounts import mount_of, nearest_existing
from filterloop.store.databases import MLFLOW_DATABASE, Database, sqlite_file
from filterloop.store.home import Home

_held: dict[Path, IO[str]] = {}


def require_locks(folder: Path, setting: str) -> None:
    """Left to itself, filelock would fall back on marker files, which outlast a killed process."""
    # A folder that cannot be written is explained by whoever needs to write there.
    with suppress(OSError), tempfile.TemporaryFile(dir=nearest_existing(folder)) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise BadInput(
                f"The file system of {folder} refuses file locks ({error.strerror}), which keep runs and workers "
                f"apart. Set {setting} to a folder elsewhere, or have locks turned on: Lustre needs the mount option "
                "`flock`, and NFS version 3 its lock service."
            ) from None


def claim_store(home: Home) -> None:
    """Call this before opening MLflow's database, or before inferring from a free lock that a run is dead."""
    if option := mount_of(home.folder).option_for_local_locks:
        claim_for_this_host(
            home.subfolder("locks") / "store",
            f"{home.folder} is mounted with `{option}`, so hosts do not see each other's locks",
            "To start runs from several hosts, have it mounted with locks that all hosts share.",
        )
    claim_database(MLFLOW_DATABASE, home.tracking_uri)


def claim_database(database: Database, url: str) -> None:
    """SQLite keeps its writers apart by locks and shared memory, which can be trusted only within one host."""
    if (file := sqlite_file(url)) and (mount := mount_of(file)).is_network:
        claim_for_this_host(
            file.resolve(),
            f"{database.owner}'s SQLite database {file} is on a network file system ({mount.kind}), where two hosts "
            "at once would corrupt it",
            f"To start runs from several hosts at once, use PostgreSQL: {database.variable}={database.example}.",
        )


def require_shared_locks(home: Home, launcher: str) -> None:
    """Workers claim chunks and resume points with locks, so those on two hosts would write over each other."""
    if launcher != "local" and (option := mount_of(home.folder).option_for_local_locks):
        raise BadInput(
            f"{home.folder} is mounted with `{option}`, so workers on other hosts would not see each other's locks. "
            f"Set compute.launcher to local in place of {launcher}, or have it mounted with locks that all hosts share."
        )


def warning_about_locks(shared_folder: str | None) -> str | None:
    """The shared folder's files are named by content, so unshared locks there can only waste work."""
    if not (shared_folder and (option := mount_of(Path(shared_folder)).option_for_local_locks)):
        return None
    return f"Warning: {shared_folder} is mounted with `{option}`, so two machines may compute the same stage at once."


def claim_for_this_host(path: Path, why: str, cure: str) -> None:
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

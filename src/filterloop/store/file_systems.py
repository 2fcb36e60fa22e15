"""What the store needs of the file systems that it lies on: locks, and one host at a time under SQLite."""

import fcntl
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filterloop.errors import BadInput
from filterloop.files.mounts import mount_of, nearest_existing
from filterloop.store.databases import MLFLOW_DATABASE, Database, sqlite_file
from filterloop.store.home import Home
from filterloop.store.one_host import keep_to_this_host

_already_given: set[str] = set()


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
    """Call it before opening MLflow's database, or taking a run whose lock is free for a dead one."""
    if option := mount_of(home.folder).option_for_local_locks:
        keep_to_this_host(
            home.subfolder("locks") / "store",
            f"{home.folder} is mounted with `{option}`, so hosts do not see each other's locks",
            "To start runs from several hosts, have it mounted with locks that all hosts share.",
        )
    claim_database(MLFLOW_DATABASE, home.tracking_uri)


def claim_database(database: Database, url: str) -> None:
    """SQLite keeps its writers apart by locks and shared memory, which can be trusted only within one host."""
    if (file := sqlite_file(url)) and (mount := mount_of(file)).is_network:
        keep_to_this_host(
            file.resolve(),
            f"{database.owner}'s SQLite database {file} is on a network file system ({mount.kind}), where two hosts "
            "at once would corrupt it",
            f"To start runs from several hosts at once, use PostgreSQL: {database.variable}={database.example}.",
        )


def new_warnings(home: Home, shared_folder: str | None = None) -> list[str]:
    """Those that this process has not been given yet."""
    folders = [home.folder, *([Path(shared_folder)] if shared_folder else [])]
    warnings = [text for text in _about_locks(folders) if text not in _already_given]
    _already_given.update(warnings)
    return warnings


def _about_locks(folders: list[Path]) -> Iterator[str]:
    for folder in folders:
        if option := mount_of(folder).option_for_local_locks:
            yield (
                f"Warning: {folder} is mounted with `{option}`, so other hosts do not see this host's locks. Use it "
                "from one host only, or have it mounted with locks that all hosts share."
            )

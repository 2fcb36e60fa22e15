"""The file system that a path lies on, as Linux lists it. On other systems, every path counts as local."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mountinfo")

# On these file systems, a file has the same inode number on every host.
_CLUSTER_KINDS = {"nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "gfs2", "ocfs2"}
_OTHER_NETWORK_KINDS = {"cifs", "smb3", "afs", "pvfs2", "glusterfs", "ceph-fuse", "sshfs", "juicefs", "seaweedfs"}
_BUCKET_KINDS = {"s3fs", "gcsfuse", "rclone"}
_OPTIONS_FOR_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}


@dataclass(frozen=True)
class Mount:
    kind: str = "unknown"
    source: str = ""
    options: frozenset[str] = frozenset()

    @property
    def is_network(self) -> bool:
        return self.kind in _CLUSTER_KINDS | _OTHER_NETWORK_KINDS | _BUCKET_KINDS

    @property
    def has_shared_inodes(self) -> bool:
        return self.kind in _CLUSTER_KINDS

    @property
    def option_for_local_locks(self) -> str | None:
        """The mount option, if any, that hides this host's locks from other hosts."""
        return min(self.options & _OPTIONS_FOR_LOCAL_LOCKS, default=None)


def nearest_existing(path: Path) -> Path:
    # Unlike Path's method, this does not raise below a folder that may not be read.
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def mount_of(path: Path) -> Mount:
    """The path need not exist yet."""
    return mount_of_device(nearest_existing(path).stat().st_dev)


@cache
def mount_of_device(device: int) -> Mount:
    with suppress(OSError):
        for line in MOUNT_TABLE.read_text("utf-8", errors="replace").splitlines():
            place, _, described = line.partition(" - ")
            if place.split(" ")[2] == f"{os.major(device)}:{os.minor(device)}":
                kind, source, options = described.split(" ", 2)
                return Mount(kind.removeprefix("fuse."), source, frozenset(options.split(",")))
    return Mount()

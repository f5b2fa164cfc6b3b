"""Says what a mount can be trusted with. Not all can be probed: rclone's flock succeeds, and excludes no other host."""

import os
from typing import NamedTuple

_FUSE_DISKS = ("fuseblk", "fuse.fuse-overlayfs", "fuse.juicefs", "fuse.ceph-fuse", "fuse.ceph", "fuse.glusterfs")
_HOST_ONLY_OPTIONS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "noflock", "nobrl"}
_HOST_ONLY_FLOCK = ("gpfs", "mmfs", "beegfs", "fhgfs")


class Mount(NamedTuple):
    """A file system's type and its mount options."""

    kind: str = ""
    options: frozenset[str] = frozenset()

    @property
    def posix(self) -> bool:
        """Whether it behaves as a disk. A bucket's mount cannot append, and moves a folder one file at a time."""
        return not self.kind.startswith("fuse") or self.kind in _FUSE_DISKS

    @property
    def shares_locks(self) -> bool:
        """Whether a lock taken here holds for every host that can write here."""
        return self.posix and not (self.options & _HOST_ONLY_OPTIONS or self.needs_range_locks)

    @property
    def needs_range_locks(self) -> bool:
        """Whether flock holds on one host only, while fcntl's locks can hold on all. On BeeGFS, that is a setting."""
        return self.kind in _HOST_ONLY_FLOCK

    @property
    def extends_one_write_at_a_time(self) -> bool:
        """Whether writes to one file wait for each other unless it has its blocks, which are cheap to allocate."""
        return self.kind in ("ext4", "xfs")

    @property
    def locks_outlive_hosts(self) -> bool:
        """Whether the server keeps the locks of a host that has died, until that host's lease runs out."""
        return self.kind in ("nfs", "nfs4")


def mount_of(path: str) -> Mount:
    """Find the mount that holds a path. Where the system has no table of mounts, it is taken for a plain disk."""
    import psutil  # Only writers ask, so readers are spared its import time.

    try:
        table = psutil.disk_partitions(all=True)
    except OSError:
        return Mount()
    path = os.path.realpath(path) + "/"
    found, depth = Mount(), 0
    for row in table:
        point = row.mountpoint.rstrip("/") + "/"
        if path.startswith(point) and len(point) >= depth:  # A later mount hides an earlier one.
            found, depth = Mount(row.fstype, frozenset(row.opts.split(","))), len(point)
    return found

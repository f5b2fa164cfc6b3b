"""What a mount can be trusted with. Not all can be probed: rclone's flock succeeds, and excludes no other host."""

import os
import re
from typing import NamedTuple

MOUNT_TABLE = "/proc/self/mountinfo"
_FUSE_DISKS = ("fuseblk", "fuse.fuse-overlayfs", "fuse.juicefs", "fuse.ceph-fuse", "fuse.ceph", "fuse.glusterfs")
_HOST_ONLY_OPTIONS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "noflock", "nobrl"}


class Mount(NamedTuple):
    kind: str = ""
    options: frozenset[str] = frozenset()

    @property
    def posix(self) -> bool:
        """False where a bucket may lie behind: it cannot append, and moves a folder one file at a time."""
        return not self.kind.startswith("fuse") or self.kind in _FUSE_DISKS

    @property
    def shares_locks(self) -> bool:
        """Whether a lock taken here holds for every host that can write here."""
        return self.posix and not self.options & _HOST_ONLY_OPTIONS


def mount_of(path: str) -> Mount:
    """Where the system has no table of mounts, a plain disk is assumed."""
    try:
        with open(MOUNT_TABLE, errors="surrogateescape") as table:
            rows = [line.split() for line in table]
    except OSError:
        return Mount()
    path = os.path.realpath(path) + "/"
    found, depth = Mount(), 0
    for row in rows:
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), row[4]).rstrip("/") + "/"
        if path.startswith(point) and len(point) >= depth:  # A later mount hides an earlier one.
            found, depth = Mount(row[row.index("-") + 1], frozenset(row[-1].split(","))), len(point)
    return found

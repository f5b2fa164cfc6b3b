"""Fails the Nth call to the operating system below one folder, on every thread."""

import errno
import fcntl
import itertools
import os

CALLS = ("open", "write", "fsync", "close", "replace", "rename", "link", "unlink", "rmdir", "mkdir", "scandir")


def write_small_files_in_parallel(monkeypatch):
    """Send a tiny state's files the way of large ones: out of order, on several streams."""
    for name, value in {"LEAST_SIZE": 0, "_UNIT": 512, "_STREAMS": 2}.items():
        monkeypatch.setattr(f"restpoint._stores.parallel_write.{name}", value)


def _changes_nothing(name, target, path):
    if name == "close" and os.path.isfile(path):
        return fcntl.fcntl(target, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return name == "mkdir" and os.path.isdir(path)


class Faults:
    """Fails call number `first` on a path below `root`; with `fatal`, all from there on, as if the process had died."""

    def __init__(self, monkeypatch, root, first, *, fatal=False, calls=CALLS):
        self.hit = None
        """The name and the path of the first call that failed."""
        count = itertools.count(1)

        def faulty(name, real):
            def call(target, *args, **options):
                path = os.path.realpath(f"/proc/self/fd/{target}") if isinstance(target, int) else os.fspath(target)
                if self.armed and path.startswith(str(root)) and not _changes_nothing(name, target, path):
                    number = next(count)
                    if number == first or (fatal and number > first):
                        self.hit = self.hit or (name, path.removesuffix(" (deleted)"))
                        if name == "close":
                            real(target)
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return real(target, *args, **options)

            return call

        self.armed = False
        for name in calls:
            monkeypatch.setattr(os, name, faulty(name, getattr(os, name)))

    @property
    def left_a_draft(self):
        return self.hit[0] == "unlink" and ".draft" in self.hit[1]

    @property
    def hit_only_litter(self):
        """Whether the call was one that tidies up, or that tries out what the storage can do."""
        name, path = self.hit
        hidden = any(part.startswith(".") for part in path.split("/"))
        return "-probe-" in path or (hidden and name in ("unlink", "rmdir")) or (name, path[-4:]) == ("close", "lock")

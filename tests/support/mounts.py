"""Mounts for tests: a real rclone mount, and a disk with the system calls taken away that bucket mounts lack."""

import errno
import fcntl
import os
import stat
import subprocess
from contextlib import contextmanager

from support import parts
from support.minio import KEY, SECRET
from support.servers import wait_until


@contextmanager
def rclone_mount(minio, point):
    """The server's bucket, mounted at a new folder with no write cache."""
    rclone, fusermount = parts.require("rclone"), parts.require("fusermount3")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        parts.absent("needs /dev/fuse")
    point.mkdir()
    remote = {"TYPE": "s3", "PROVIDER": "Minio", "ENDPOINT": minio.endpoint, "REGION": "us-east-1"}
    remote |= {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
    settings = {f"RCLONE_CONFIG_TEST_{name}": value for name, value in remote.items()}
    settings |= {"PATH": parts.SEARCH_PATH, "HOME": str(point.parent), "AWS_EC2_METADATA_DISABLED": "true"}
    command = [rclone, "mount", f"test:{minio.bucket}", point, "--vfs-cache-mode", "off"]
    log = point.with_suffix(".log")
    with log.open("wb") as file:
        process = subprocess.Popen(command, env=settings, stdout=file, stderr=file)
    try:
        wait_until(lambda: os.path.ismount(point) or process.poll() is not None, "rclone has mounted")
        if process.poll() is not None:
            parts.absent(f"rclone cannot mount here: {log.read_text()[-300:]}")
        yield point
    finally:
        subprocess.run([fusermount, "-uz", point], capture_output=True)
        process.kill()
        process.wait()


def take_features_away(monkeypatch, root):
    """Below `root`, behave as mountpoint-s3 does by default, while the table of mounts still shows a disk."""

    def inside(target):
        path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.path.abspath(target)
        return os.fsdecode(path).startswith(f"{root}/")

    def refuse(module, name, code, when=lambda *args: True):
        real = getattr(module, name)

        def call(target, *args, **kwargs):
            if inside(target) and when(target, *args):
                raise OSError(code, os.strerror(code))
            return real(target, *args, **kwargs)

        monkeypatch.setattr(module, name, call)

    def changes_a_file(path, flags, *mode):
        return flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_EXCL and os.path.exists(path)

    for name in ("rename", "replace", "posix_fallocate", "pwrite", "ftruncate"):
        refuse(os, name, errno.ENOSYS)
    for name in ("link", "symlink", "chmod", "fchmod"):
        refuse(os, name, errno.EPERM)
    refuse(os, "open", errno.EPERM, changes_a_file)
    refuse(os, "fsync", errno.ENOSYS, lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode))
    refuse(fcntl, "flock", errno.ENOSYS)
    refuse(fcntl, "fcntl", errno.EINVAL, lambda _, command, flags=0: command == fcntl.F_SETFL and flags & os.O_DIRECT)

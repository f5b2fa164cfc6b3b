"""One writer on a disk: a lock that the kernel drops when its owner dies."""

import json
import os
import socket
from contextlib import suppress

import filelock

from restpoint._errors import BusyError


class FileClaim:
    """filelock closes the descriptor in forked children, so loader workers that outlive the owner hold nothing."""

    fenced = True

    def __init__(self, path: str, subject: str) -> None:
        self._lock = filelock.FileLock(
            path, thread_local=False, fallback_to_soft=False, preserve_lock_file=True, on_acquired=_sign
        )
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BusyError(
                f"{subject} is being written by {_owner(path)}. Stop that process, or use another location."
            ) from None

    def check(self) -> None:
        """A kernel lock cannot be lost."""

    def release(self) -> None:
        self._lock.release()


def _sign(descriptor: int) -> None:
    os.ftruncate(descriptor, 0)
    os.write(descriptor, json.dumps({"host": socket.gethostname(), "pid": os.getpid()}).encode())


def _owner(path: str) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError), open(path) as file:  # It may not have signed yet.
        owner = json.load(file)
        return f"PID {owner['pid']} on host {owner['host']}"
    return "another process"

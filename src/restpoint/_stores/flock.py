"""A file that is held open under an exclusive `flock`.

filelock does not serve here. Its 3.x releases, which many stacks pin, erase the file when a rival tries it, and leave
the lock to forked children.
"""

import fcntl
import os
import threading
import weakref
from contextlib import suppress

_TRIES = 3
_held: "weakref.WeakSet[LockedFile]" = weakref.WeakSet()
_no_fork = threading.Lock()
"""Keeps a fork from coming between the opening or closing of a descriptor and the record of that."""


class LockedFile:
    """Creates the file if need be, and locks it. Raises BlockingIOError if another holds the lock.

    A forked child closes its copy of the descriptor, so loader workers that outlive the owner hold nothing.
    """

    def __init__(self, path: str) -> None:
        for _ in range(_TRIES):
            with _no_fork:
                self.descriptor = _open(path)
                self._close = weakref.finalize(self, os.close, self.descriptor)
                self._close.atexit = False  # A save may still be ending when the interpreter exits.
                _held.add(self)
            try:
                fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The owner before may have deleted the file since it was opened, and a lock on that excludes nobody.
                if os.fstat(self.descriptor).st_nlink:
                    return
            except BaseException:
                self._forget()
                raise
            self._forget()
        raise BlockingIOError

    @property
    def is_locked(self) -> bool:
        """Whether this process still holds the lock."""
        return self._close.alive

    def release(self) -> None:
        """Unlock and close the file. It is not deleted."""
        if self.is_locked:
            # A child that is about to exec may have the descriptor, and closing alone would leave the lock to it.
            with suppress(OSError):
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            self._forget()

    def _forget(self) -> None:
        with _no_fork, suppress(OSError):  # The descriptor is gone even if closing reports an error.
            self._close()


def _open(path: str) -> int:
    flags = os.O_RDWR | os.O_NOFOLLOW
    try:  # In a sticky folder, O_CREAT is refused on a file of another user's, even if it may be written.
        return os.open(path, flags)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags | os.O_CREAT, 0o666)


def _close_in_child() -> None:
    _no_fork.release()
    for file in list(_held):
        file._forget()


os.register_at_fork(before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_in_child)

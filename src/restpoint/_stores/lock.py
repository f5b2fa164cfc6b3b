"""One writer on a disk or a mount."""

import hashlib
import os
import tempfile
from contextlib import suppress

import filelock
import msgspec

from restpoint._errors import NotFoundError, StorageError
from restpoint._stores import owners
from restpoint._stores.base import Store


class KernelLock:
    """A lock that the kernel drops when its owner dies.

    filelock closes the descriptor in forked children, so loader workers that outlive the owner hold nothing.
    """

    fenced = True

    def __init__(self, path: str, subject: str) -> None:
        self._path = path
        self._lock = filelock.FileLock(
            path, thread_local=False, fallback_to_soft=False, preserve_lock_file=True, on_acquired=_sign
        )
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            owner = None
            with suppress(OSError), open(path, "rb") as file:  # It may be gone already.
                owner = owners.parse_owner(file.read(4096))
            raise owners.busy(subject, owner) from None

    def check(self, *, confirm: bool = True) -> None:
        """A kernel lock cannot be lost."""

    def release(self, *, remove: bool = False) -> None:
        if remove and self._lock.is_locked:
            # Safe under the lock: filelock refuses a lock on a file that has lost its name.
            with suppress(OSError):  # A lock file that stays is only litter.
                os.unlink(self._path)
        self._lock.release()


def _sign(descriptor: int) -> None:
    os.ftruncate(descriptor, 0)
    os.write(descriptor, msgspec.json.encode(owners.this_process()))


class HostLock:
    """For mounts whose locks exclude no other host. It holds no file open on the mount.

    A lock in the temporary folder keeps this host's processes out. One on another host cannot be kept out,
    but it signs the mount, and the earlier owner stops once the mount shows it that signature.
    """

    fenced = False

    def __init__(self, store: Store, key: str, subject: str) -> None:
        self._store, self._key, self._subject = store, key, subject
        self._me = owners.this_process()
        self._interval = owners.lease_period() / 4
        self._rival: owners.Owner | None = None
        name = hashlib.sha256(os.fsencode(store.resolved().locate(key))).hexdigest()[:24]
        self._lock = KernelLock(os.path.join(tempfile.gettempdir(), f"restpoint-{os.getuid()}-{name}.lock"), subject)
        try:
            store.publish(key, msgspec.json.encode(self._me), replace=True)
        except BaseException:
            self._lock.release(remove=True)
            raise
        self._since_look = owners.Stopwatch()
        owners.warn_of_rivals(subject, "its mount has no locks that hold across hosts")

    def check(self, *, confirm: bool = True) -> None:
        if confirm and self._rival is None and self._since_look.seconds > self._interval:
            self._look()
        if self._rival:
            raise owners.taken_over(self._subject, self._rival)

    def release(self, *, remove: bool = False) -> None:
        try:
            if remove:
                with suppress(StorageError):  # A signature that stays is only litter.
                    self._look()
                    if self._rival is None:
                        self._store.delete(self._key)
        finally:
            self._lock.release(remove=True)

    def _look(self) -> None:
        with suppress(NotFoundError):
            owner = owners.parse_owner(self._store.read(self._key, 0, 4096))
            if owner and owner.token != self._me.token:
                self._rival = owner
        self._since_look = owners.Stopwatch()

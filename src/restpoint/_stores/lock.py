"""Keeps one writer on a disk or a mount."""

import errno
import fcntl
import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import filelock
import msgspec

from restpoint._errors import NotFoundError, StorageError
from restpoint._stores import files, owners
from restpoint._stores.base import Store, WriterLock
from restpoint._stores.faults import UNSUPPORTED


def lock_on_disk(store: Store, key: str, subject: str, also: Sequence[str], *, shares_locks: bool) -> WriterLock:
    """Take the locks at `also` and then the one at `key`, or none of them, each in the best way that the mount has."""
    with ExitStack() as further:
        for other in also:
            if lock := _kernel_lock(store.locate(other), subject) if shares_locks else None:
                further.callback(lock.release, remove=True)
            else:  # One signature on the mount is enough for other hosts to see.
                further.callback(KernelLock(_host_path(store, other), subject).release, remove=True)
                further.callback(_delete_litter, store, other)
        main = _kernel_lock(store.locate(key), subject) if shares_locks else None
        return _LockGroup(main or HostLock(store, key, subject), further.pop_all())


def refuse_if_held(store: Store, key: str, subject: str) -> None:
    """Raise BusyError if the lock at this key is held. It creates and signs nothing."""
    for path in (store.locate(key), _host_path(store, key)):
        # Any other error means that there is no such file, or that the mount has no locks.
        with suppress(OSError), open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise owners.busy(subject, owners.parse_owner(file.read(4096))) from None


def _kernel_lock(path: str, subject: str) -> "KernelLock | None":
    """Lock a file on the mount itself, or give None if the mount has no locks."""
    files.make_folder(os.path.dirname(path))
    try:
        return KernelLock(path, subject)
    except OSError as error:
        if error.errno not in UNSUPPORTED and error.errno != errno.ENOLCK:
            raise
    return None


def _host_path(store: Store, key: str) -> str:
    """Give the file in this host's temporary folder that stands in for a lock on a mount."""
    name = hashlib.sha256(os.fsencode(store.resolved().locate(key))).hexdigest()[:24]
    return os.path.join(tempfile.gettempdir(), f"restpoint-{os.getuid()}-{name}.lock")


def _delete_litter(store: Store, key: str) -> None:
    with suppress(StorageError):  # A lock file that stays does no harm.
        store.delete(key)


class _LockGroup:
    """A lock, with further ones that are released after it."""

    def __init__(self, main: WriterLock, further: ExitStack) -> None:
        self._main, self._further = main, further
        self.fenced = main.fenced

    def check(self, *, confirm: bool = True) -> None:
        self._main.check(confirm=confirm)

    def release(self, *, remove: bool = False) -> None:
        with self._further:
            self._main.release(remove=remove)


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
        """Do nothing, since a kernel lock cannot be lost."""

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
    """A lock for mounts whose own locks exclude no other host. It holds no file open on the mount.

    A lock in the temporary folder keeps this host's processes out. One on another host cannot be kept out,
    but it signs the mount, and the earlier owner stops once the mount shows it that signature.
    """

    fenced = False

    def __init__(self, store: Store, key: str, subject: str) -> None:
        self._store, self._key, self._subject = store, key, subject
        self._me = owners.this_process()
        self._interval = owners.lease_period() / 4
        self._rival: owners.Owner | None = None
        self._lock = KernelLock(_host_path(store, key), subject)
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

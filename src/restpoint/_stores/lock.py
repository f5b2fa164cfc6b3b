"""Keeps one writer on a disk or a mount."""

import errno
import fcntl
import hashlib
import os
import struct
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import msgspec

from restpoint._errors import BusyError, DiskFullError, NotFoundError, StorageError
from restpoint._log import log
from restpoint._stores import files, owners
from restpoint._stores.base import Store, WriterLock
from restpoint._stores.faults import FULL, UNSUPPORTED, passing_if_full, reporting
from restpoint._stores.flock import LockedFile
from restpoint._stores.mounts import Mount

_SIGNATURE_LIMIT = 4096
_NFS_LEASE_PERIODS = 5
"""An NFS server's lease is 90 s by default, and so lies within this many of our own lease periods."""


def lock_on_disk(store: Store, key: str, subject: str, also: Sequence[str], mount: Mount) -> WriterLock:
    """Take the locks at `also` and then the one at `key`, or none of them, each in the best way that the mount has."""
    with ExitStack() as further:
        for other in also:
            with passing_if_full(), reporting("write to", subject):
                if lock := _kernel_lock(store, other, subject, mount):
                    further.callback(lock.release, remove=True)
                else:  # One signature on the mount is enough for other hosts to see.
                    further.callback(KernelLock(_host_path(store, other), subject).release, remove=True)
                    further.callback(_delete_litter, store, other)
        main = _kernel_lock(store, key, subject, mount)
        if main and not main.fenced:
            owners.warn_of_rivals(subject, f"on {mount.kind}, locks may not hold across hosts")
        return _LockGroup(main or HostLock(store, key, subject), further.pop_all())


def refuse_if_held(store: Store, key: str, subject: str) -> None:
    """Raise BusyError if the lock at this key is held. It creates and signs nothing."""
    for path in (store.locate(key), _host_path(store, key)):
        # Any other error means that there is no such file, or that the mount has no locks.
        with suppress(OSError), open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise owners.busy(subject, owners.parse_owner(file.read(_SIGNATURE_LIMIT))) from None


def _kernel_lock(store: Store, key: str, subject: str, mount: Mount) -> "KernelLock | None":
    """Lock a file on the mount itself, or give None if the mount has no locks that could reach another host."""
    if not (mount.shares_locks or mount.needs_range_locks):
        return None
    try:
        return KernelLock(store.locate(key), subject, mount, store.location)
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

    The lock is on a file and not on its name, and a network file system may grant it twice. So `check` sees that the
    name still leads to that file, and that no other process has signed it.
    """

    def __init__(self, path: str, subject: str, mount: Mount | None = None, folder: str | None = None) -> None:
        """`folder` is what the lock stands for. While that stays, a lock file that is deleted is made again."""
        self._path, self._subject, self._mount = path, subject, mount or Mount()
        self.fenced = self._mount.shares_locks
        self._lost: BusyError | None = None
        self._looking = threading.Lock()
        self._folder = folder or os.path.dirname(path)
        files.make_folder(os.path.dirname(path))
        self._folder_status = os.stat(self._folder)
        self._lock = self._acquire()

    def check(self, *, confirm: bool = True) -> None:
        if confirm:
            with self._looking, reporting("confirm the lock on", self._subject):
                if self._lock.is_locked:
                    self._lost = self._lost or self._look()
        if self._lost:
            raise BusyError(*self._lost.args)

    def release(self, *, remove: bool = False) -> None:
        with self._looking:
            if remove and self._lock.is_locked and not self._lost:
                # Safe under the lock: LockedFile refuses a lock on a file that has lost its name.
                with suppress(OSError):  # A lock file that stays is only litter.
                    if os.path.samestat(os.stat(self._path), os.fstat(self._descriptor)):
                        os.unlink(self._path)
            self._lock.release()

    def _acquire(self) -> LockedFile:
        waited: owners.Stopwatch | None = None
        while True:
            with suppress(BlockingIOError), ExitStack() as on_failure:
                lock = LockedFile(self._path)
                on_failure.callback(lock.release)
                self._sign(lock.descriptor)
                on_failure.pop_all()
                return lock
            owner = None
            with suppress(OSError), open(self._path, "rb") as file:  # It may be gone already.
                owner = owners.parse_owner(file.read(_SIGNATURE_LIMIT))
            if not (self._mount.locks_outlive_hosts and owner and owner.host != owners.this_process().host):
                raise owners.busy(self._subject, owner)
            patience = _NFS_LEASE_PERIODS * owners.lease_period()
            if waited is None:
                log.info(
                    "%s is locked by %s. Waiting %g s, in case that host has died.", self._subject, owner, patience
                )
                waited = owners.Stopwatch()
            elif waited.seconds > patience:
                raise owners.busy(self._subject, owner)
            time.sleep(patience / 100)

    def _sign(self, descriptor: int) -> None:
        if self._mount.needs_range_locks:
            _lock_whole_range(descriptor)
        try:
            # Written over the old signature, whose block a full disk would not give back.
            os.ftruncate(descriptor, os.write(descriptor, msgspec.json.encode(owners.this_process())))
            if self._mount.needs_range_locks:  # Other hosts must see it before anything is deleted.
                os.fsync(descriptor)
        except OSError as error:
            if error.errno not in FULL:
                raise
            log.warning("The disk is full, so the lock %s cannot name its owner. It still holds.", self._path)
        self._descriptor = descriptor
        self._signature = os.pread(descriptor, _SIGNATURE_LIMIT, 0)

    def _look(self) -> BusyError | None:
        """Give the reason why this is no longer the folder's lock, if there is one."""
        named = _status(self._path)
        if named is None:
            folder = _status(self._folder)
            if folder and os.path.samestat(folder, self._folder_status):
                return self._acquire_again()
        if named is None or not os.path.samestat(named, os.fstat(self._descriptor)):
            return owners.removed(self._subject)
        # This read is also where NFS reports a lock that expired while the host was cut off.
        signature = os.pread(self._descriptor, _SIGNATURE_LIMIT, 0)
        rival = None if signature == self._signature else owners.parse_owner(signature)
        return owners.taken_over(self._subject, rival) if rival else None

    def _acquire_again(self) -> BusyError | None:
        """Replace a lock file that was deleted, as the purge of a scratch disk does to old files."""
        files.make_folder(os.path.dirname(self._path))
        try:
            old, self._lock = self._lock, self._acquire()
        except BusyError as error:
            return error
        old.release()
        log.warning("%s was deleted while this process held it, and has been made again.", self._path)
        return None


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            raise
    return None


def _lock_whole_range(descriptor: int) -> None:
    """Add fcntl's kind of lock, or raise BlockingIOError. Like flock's, this one belongs to the open file."""
    whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file)
    except OSError as error:
        if error.errno == errno.EACCES:
            raise BlockingIOError from error
        if error.errno not in UNSUPPORTED and error.errno != errno.ENOLCK:
            raise


class HostLock:
    """A lock for mounts whose own locks exclude no other host. It holds no file open on the mount.

    A lock in the temporary folder keeps this host's processes out. One on another host cannot be kept out,
    but it signs the mount, and the earlier owner stops once the mount shows it that signature.
    """

    fenced = False

    def __init__(self, store: Store, key: str, subject: str) -> None:
        self._store, self._key, self._subject = store, key, subject
        self._lost: BusyError | None = None
        self._looking = threading.Lock()
        self._lock = KernelLock(_host_path(store, key), subject)
        try:
            self._sign()
        except BaseException:
            self._lock.release(remove=True)
            raise
        owners.warn_of_rivals(subject, "its mount has no locks that hold across hosts")

    def check(self, *, confirm: bool = True) -> None:
        if confirm:
            with self._looking:
                self._lost = self._lost or self._look()
        if self._lost:
            raise BusyError(*self._lost.args)

    def release(self, *, remove: bool = False) -> None:
        try:
            if remove:
                with suppress(StorageError):  # A signature that stays is only litter.
                    if self._read() == self._signature:
                        self._store.delete(self._key)
        finally:
            self._lock.release(remove=True)

    def _sign(self) -> None:
        signature = msgspec.json.encode(owners.this_process())
        try:
            self._store.publish(self._key, signature, replace=True)
            self._signature: bytes | None = signature
        except DiskFullError as error:  # `prune` must still get in.
            log.warning("%s Other hosts cannot see that this process writes there.", error)
            self._signature = self._read()

    def _read(self) -> bytes | None:
        with suppress(NotFoundError):
            return self._store.read(self._key, 0, _SIGNATURE_LIMIT)
        return None

    def _look(self) -> BusyError | None:
        """Give the reason why this is no longer the folder's lock, if there is one."""
        signature = self._read()
        if signature == self._signature:
            return None
        if signature is not None:
            rival = owners.parse_owner(signature)
            return owners.taken_over(self._subject, rival) if rival else None
        if not self._store.list(self._key.rpartition("/")[0]).files:
            return owners.removed(self._subject)
        self._sign()  # Only this file was deleted, as the purge of a scratch disk does.
        return None

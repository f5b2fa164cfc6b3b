"""Checks what a storage offers: locks, rename, direct I/O and conditional writes."""

import tempfile
from collections.abc import Callable, Iterator

from restpoint._errors import BusyError, StorageError
from restpoint._format.blobs import aligned_buffer
from restpoint._format.integrity import Check
from restpoint._ops.doctor.scratch import cause_of_exit, child_process
from restpoint._stores import LocalStore, Store, probes

_PROBE_SIZE = 1 << 16
_HOLDER, _LOCK = "restpoint._ops.doctor.lock_holder", "lock"


def write_check(scratch: Store) -> Check:
    """Write a small file and read it back. Every other check of the storage needs that."""
    try:
        scratch.publish("written", b"restpoint")
        if scratch.read("written") != b"restpoint":
            return Check("write and read", "failed", "a small file did not come back as it was written")
    except StorageError as error:
        return Check("write and read", "failed", str(error))
    kind = scratch.mount.kind or "a disk" if isinstance(scratch, LocalStore) else "a bucket"
    return Check("write and read", "passed", f"on {kind}")


def feature_checks(scratch: Store) -> Iterator[Check]:
    """Try each feature. restpoint works without any of them, and a failed check says at what cost."""
    yield _lock_check(scratch)
    if isinstance(scratch, LocalStore):
        cost = "a kill can tear metrics.jsonl or a head file, and export cannot replace a folder"
        yield _offered("rename", lambda: probes.renames(scratch), cost)
        cost = "checkpoints pass through the page cache, which is slower"
        yield _offered("direct I/O", lambda: probes.has_direct_io(scratch, aligned_buffer(_PROBE_SIZE)), cost)
    else:
        for name in ("rename", "direct I/O"):
            yield Check(name, "not checked", "a bucket has none, and needs none")
    cost = "two jobs that start at once can both write"
    yield _offered("conditional writes", lambda: probes.has_conditional_writes(scratch), cost)


def _offered(name: str, probe: Callable[[], bool], cost: str) -> Check:
    try:
        return Check(name, "passed") if probe() else Check(name, "failed", f"the storage lacks it, so {cost}")
    except StorageError as error:
        return Check(name, "failed", str(error))


def _lock_check(scratch: Store) -> Check:
    """Have another process take the lock, and see that this one is kept out."""
    with child_process(_HOLDER, scratch.location, _LOCK, tempfile.gettempdir()) as holder:
        assert holder.stdout
        if not holder.stdout.readline():
            errors = holder.communicate()[1]
            return Check("locks", "failed", cause_of_exit(holder.returncode, errors))
        try:
            scratch.acquire_lock(_LOCK, scratch.location).release(remove=True)
            return Check("locks", "failed", "a second process got the lock too. Never start two jobs on one folder")
        except BusyError:
            pass
        except StorageError as error:
            return Check("locks", "failed", str(error))
        finally:
            holder.communicate()
    if not isinstance(scratch, LocalStore):
        return Check("locks", "passed", "a lease kept a second process out")
    if scratch.mount.shares_locks:
        return Check("locks", "passed", "a second process on this host was kept out")
    doubt = f"a second process on this host was kept out, but on {scratch.mount.kind} one on another host may not be"
    return Check("locks", "not checked", doubt)

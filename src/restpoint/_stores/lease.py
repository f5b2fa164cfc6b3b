"""Keeps one writer on an object store, by small objects that their owner keeps rewriting with conditional writes.

A newcomer takes one over after watching it stay unchanged for its whole period. The owner trusts it for half a period
from the start of its last renewal. Each times this alone, so their clocks need not agree.
"""

import os
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from restpoint._errors import BusyError, StorageError
from restpoint._log import log
from restpoint._stores import owners
from restpoint._stores.bucket import Bucket, Stamped, Version


def wait_until_free(bucket: Bucket, paths: Sequence[str], subject: str) -> dict[str, Version | None]:
    """Watch leases until each is absent, released or expired, and give their versions. It writes nothing.

    They are watched together, so this takes one period however many there are. A live owner raises BusyError.
    """
    own_period = owners.lease_period()
    since_entering = owners.Stopwatch()
    seen: dict[str, tuple[Stamped, owners.Stopwatch]] = {}
    free: dict[str, Version | None] = {}
    while True:
        pause = 1.0
        for path in [path for path in paths if path not in free]:
            before, unchanged_for = (seen[path][0], seen[path][1].seconds) if path in seen else (None, 0.0)
            found = bucket.get_stamped(path)
            owner = owners.parse_owner(found.data) if found else None
            period = owner.period if owner else own_period
            if not found or not period or (found == before and unchanged_for >= period):
                free[path] = found.version if found else None
                continue
            if found != before:
                if not seen:
                    log.info("%s is leased to %s. Waiting %g s to see if it lives.", subject, owner, period)
                elif before and since_entering.seconds >= period:
                    raise owners.busy(subject, owner)
                seen[path] = found, owners.Stopwatch()
            pause = min(pause, period / 10)
        if len(free) == len(paths):
            return free
        time.sleep(pause)


class _Renewal(NamedTuple):
    version: Version
    age: owners.Stopwatch


class Lease:
    """The right to be one writer, held by one object at `path` and one at each of `also`, and renewed by one thread."""

    fenced = False

    def __init__(self, bucket: Bucket, path: str, subject: str, also: Sequence[str] = ()) -> None:
        self._bucket, self._path, self._subject = bucket, path, subject
        self._period = owners.lease_period()
        self._me = owners.this_process(self._period)
        self._held: dict[str, _Renewal] = {}
        self._lost: BusyError | None = None
        self._renewing = threading.Lock()
        self._released = threading.Event()
        while not self._take([path, *also]):
            self._lost = None
            time.sleep(min(1, self._period / 10))
        threading.Thread(target=self._keep_renewing, name="restpoint-lease", daemon=True).start()

    @property
    def released(self) -> bool:
        return self._released.is_set()

    def check(self, *, confirm: bool = True) -> None:
        for _ in range(2 if confirm else 0):  # A renewal that sat out an outage is itself too old to trust.
            if any(map(self._in_doubt, self._held.copy().values())):
                self._renew(brief=False)
        if self._lost:
            raise BusyError(*self._lost.args)

    def release(self, *, remove: bool = False) -> None:
        if self._released.is_set() or self._me.pid != os.getpid():
            return
        self._released.set()
        self._give_back(remove=remove)

    def _take(self, paths: list[str]) -> bool:
        """Take all the objects or none. Rivals take them in the same order, so one of them gets all."""
        free = wait_until_free(self._bucket, paths, self._subject)
        taken = False
        try:
            if all(self._put(path, free[path], self._period, brief=False) for path in paths):
                self._test_conditions()
                taken = True
        finally:
            if not taken:
                self._give_back(remove=free[self._path] is None)
        return taken

    def _give_back(self, *, remove: bool) -> None:
        with self._renewing:
            try:
                for path in reversed(list(self._held)):
                    # A delete cannot be made conditional, so it follows a renewal, when nobody may take the lease.
                    deletes = remove or path != self._path
                    if self._rewrite(path, self._period if deletes else 0, brief=True) and deletes:
                        self._bucket.delete(path, brief=True)
            except StorageError as error:
                log.warning("%s The next writer there will wait %g s for the lease to run out.", error, self._period)
            self._held.clear()

    def _test_conditions(self) -> None:
        """Find out whether the server is one of those that accept a conditional write and ignore the condition."""
        if self._put(self._path, None, self._period, brief=False):
            self._bucket.conditional = False
        if not self._bucket.conditional:
            owners.warn_of_rivals(self._subject, "its server has no conditional writes")

    def _in_doubt(self, renewal: _Renewal) -> bool:
        return renewal.age.seconds > self._period / 2

    def _renew(self, *, brief: bool) -> None:
        with self._renewing:
            for path, renewal in list(self._held.items()):
                # The further objects skip every other round, which saves requests and still keeps them trusted.
                is_due = path == self._path or renewal.age.seconds > self._period * 0.3
                if is_due and not (self._lost or self._released.is_set()):
                    self._rewrite(path, self._period, brief=brief)

    def _rewrite(self, path: str, period: float, *, brief: bool) -> bool:
        """Write one object again if it is still ours, and tell whether it was."""
        renewal = self._held[path]
        # In doubt, look first: MinIO lets a conditional update create a lease that a later owner has removed.
        done = not self._in_doubt(renewal) and self._put(path, renewal.version, period, brief=brief)
        while not done:
            found = self._bucket.get_stamped(path, brief=brief)
            owner = owners.parse_owner(found.data) if found else None
            if not found or not owner or owner.token != self._me.token:
                self._lost = self._lost or owners.taken_over(self._subject, owner)
                del self._held[path]
                return False
            done = self._put(path, found.version, period, brief=brief)
        return True

    def _put(self, path: str, over: Version | None, period: float, *, brief: bool) -> bool:
        started = owners.Stopwatch()
        self._me.renewals += 1
        self._me.period = period
        if version := self._bucket.put_if(path, msgspec.json.encode(self._me), over, brief=brief):
            self._held[path] = _Renewal(version, started)
        return bool(version)

    def _keep_renewing(self) -> None:
        failing = False
        while not self._released.wait(self._period / 5) and not self._lost:
            try:
                self._renew(brief=True)
                failing = False
            except StorageError as error:
                if not failing:
                    log.warning("%s Still trying; nothing is committed until the lease is renewed.", error)
                failing = True

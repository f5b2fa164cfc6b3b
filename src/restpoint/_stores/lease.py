"""One writer on an object store: a small object that its owner keeps rewriting, always by conditional write.

A newcomer takes it over after watching it stay unchanged for its whole period. The owner trusts it for
half a period from the start of its last renewal. Each times this alone, so their clocks need not agree.
"""

import os
import threading
import time

import msgspec

from restpoint._errors import BusyError, StorageError
from restpoint._log import log
from restpoint._stores import owners
from restpoint._stores.bucket import Bucket, Stamped, Version


class Lease:
    fenced = False

    def __init__(self, bucket: Bucket, path: str, subject: str) -> None:
        self._bucket, self._path, self._subject = bucket, path, subject
        self._period = owners.lease_period()
        self._me = owners.this_process(self._period)
        self._lost: BusyError | None = None
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._version = self._acquire()
        self._test_conditions()
        threading.Thread(target=self._keep_renewing, name="restpoint-lease", daemon=True).start()

    @property
    def released(self) -> bool:
        return self._released.is_set()

    def check(self, *, confirm: bool = True) -> None:
        for _ in range(2 if confirm else 0):  # A renewal that sat out an outage is itself too old to trust.
            if self._in_doubt():
                self._renew(brief=False)
        if self._lost:
            raise BusyError(*self._lost.args)

    def release(self, *, remove: bool = False) -> None:
        if self._released.is_set() or self._me.pid != os.getpid():
            return
        self._released.set()
        try:
            # A delete cannot be made conditional, so it follows a renewal, when nobody may take the lease.
            self._renew(brief=True, period=self._period if remove else 0)
            if remove and not self._lost:
                self._bucket.delete(self._path, brief=True)
        except StorageError as error:
            log.warning("%s The next start there will wait %g s for the lease to run out.", error, self._period)

    def _acquire(self) -> Version:
        since_entering, since_change = owners.Stopwatch(), owners.Stopwatch()
        seen: Stamped | None = None
        while True:
            unchanged_for = since_change.seconds
            found = self._bucket.get_stamped(self._path)
            owner = owners.parse_owner(found.data) if found else None
            period = owner.period if owner else self._period
            if found and period and found != seen:
                if seen is None:
                    log.info("%s is leased to %s. Waiting %g s to see if it lives.", self._subject, owner, period)
                elif since_entering.seconds >= period:
                    raise owners.busy(self._subject, owner)
                seen, since_change = found, owners.Stopwatch()
            elif not found or not period or unchanged_for >= period:
                self._since_renewal = owners.Stopwatch()
                over = found.version if found else None
                if version := self._bucket.put_if(self._path, msgspec.json.encode(self._me), over, brief=True):
                    return version
            time.sleep(min(1, (period or self._period) / 10))

    def _test_conditions(self) -> None:
        """Some servers that speak S3 accept a conditional write and ignore the condition."""
        if version := self._bucket.put_if(self._path, msgspec.json.encode(self._me), None, brief=True):
            self._version, self._bucket.conditional = version, False
        if not self._bucket.conditional:
            owners.warn_of_rivals(self._subject, "its server has no conditional writes")

    def _in_doubt(self) -> bool:
        return self._since_renewal.seconds > self._period / 2

    def _renew(self, *, brief: bool, period: float | None = None) -> None:
        with self._renewing:
            if self._lost or (period is None and self._released.is_set()):
                return
            started = owners.Stopwatch()
            self._me.renewals += 1
            self._me.period = self._period if period is None else period
            data = msgspec.json.encode(self._me)
            # In doubt, look first: MinIO lets a conditional update create a lease that a later owner has removed.
            version = None if self._in_doubt() else self._bucket.put_if(self._path, data, self._version, brief=brief)
            while version is None:
                found = self._bucket.get_stamped(self._path, brief=brief)
                owner = owners.parse_owner(found.data) if found else None
                if not found or not owner or owner.token != self._me.token:
                    self._lost = owners.taken_over(self._subject, owner)
                    return
                version = self._bucket.put_if(self._path, data, found.version, brief=brief)
            self._version, self._since_renewal = version, started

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

"""Follows a run from another process: it yields each checkpoint, and holds it and the newer ones against pruning."""

import os
import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress

import msgspec

from restpoint._errors import CheckpointError, DamagedError, NotFoundError, StorageError, UsageError
from restpoint._format.manifest import MANIFEST, CheckpointId
from restpoint._log import listed, log
from restpoint._native.attempts import generations, newest_first
from restpoint._native.folders import occupancy_of
from restpoint._native.protection import PROTECTION, Hold, confirm_protected, has_writer, hold_period
from restpoint._native.reader import NativeReader
from restpoint._native.scan import step_in_name
from restpoint._stores import Store, owners
from restpoint._threads import on_thread

_LOCAL_PAUSE = 0.2
_REMOTE_PAUSES = (2.0, 15.0)
"""A bucket charges for each listing, so the pause grows from the first to the second while nothing is new."""


def follow(run: Store, timeout: float | None) -> Generator[NativeReader, None, None]:
    """Yield a run's checkpoints in the order of their saves, until the finished one or `timeout` quiet seconds."""
    if run.size(MANIFEST) is not None:
        raise UsageError(f"{run.location} is one checkpoint. Give follow the folder of its run.")
    watcher = _Watcher(run)
    done: NativeReader | None = None
    quiet, pause = owners.Stopwatch(), 0.0
    with closing(_HoldKeeper(run)) as holder:
        while True:
            if (reader := watcher.next_after(done)) is not None:
                try:
                    reader = confirm_protected(reader)
                except NotFoundError as error:
                    log.warning("%s The follower goes on with the next.", error)
                else:
                    yield reader
                done, quiet, pause = reader, owners.Stopwatch(), 0.0
                holder.release_up_to(reader.summary.identity)
                continue
            if done is not None and watcher.ended_with(done):
                return
            if timeout is not None and quiet.seconds >= timeout:
                log.info("%s has had no new checkpoint for %g s, so the follower stops.", run.location, timeout)
                return
            pause = min(max(1.5 * pause, _REMOTE_PAUSES[0]), _REMOTE_PAUSES[1]) if run.remote else _LOCAL_PAUSE
            time.sleep(pause if timeout is None else max(0, min(pause, timeout - quiet.seconds)))


class _Watcher:
    """Finds a run's new checkpoints. It reads each manifest once, so that a look costs two listings."""

    def __init__(self, run: Store) -> None:
        self._run = run
        self._id: str | None = None
        self._generation = 0
        self._known: dict[str, NativeReader | None] = {}
        self._warned = self._failing = False

    def next_after(self, done: NativeReader | None) -> NativeReader | None:
        """Give the oldest checkpoint after `done`. In an outage it warns, and gives those that it knows."""
        try:
            self._look()
            self._failing = False
        except StorageError as error:
            if not self._failing:
                log.warning("%s The follower keeps trying.", error)
            self._failing = True
        readers = [reader for reader in self._known.values() if reader is not None]
        if done is not None:
            if self._id not in (None, done.summary.run):
                raise CheckpointError(f"{self._run.location} now holds another run than the one that was followed.")
            readers = [reader for reader in readers if reader.summary.identity > done.summary.identity]
        return min(readers, key=lambda reader: reader.summary.identity, default=None)

    def ended_with(self, done: NativeReader) -> bool:
        """Tell whether this checkpoint is the run's end. It is not while a later start is training on from it."""
        if self._failing or not done.summary.finished:
            return False
        if self._generation > done.summary.generation and has_writer(self._run):
            return False
        return self.next_after(done) is None and not self._failing

    def _look(self) -> None:
        names = [name for name in self._run.list().folders if step_in_name(name) is not None]
        if (generation := max(generations(self._run), default=0)) != self._generation:
            attempt = next(newest_first(self._run), None)
            # A new start may save under a name that we know, once the checkpoint that had it is pruned.
            self._id, self._generation, self._known = attempt.run if attempt else None, generation, {}
        if self._id is None:
            if names and not self._warned:
                self._warned = True
                log.warning("%s has %s, but no Run has started there. Waiting.", self._run.location, listed(names))
            return
        self._known = {name: self._known[name] for name in names if name in self._known}
        for name in names:
            if name not in self._known:
                with suppress(NotFoundError):  # It is not committed yet.
                    self._known[name] = self._open(name)

    def _open(self, name: str) -> NativeReader | None:
        folder = self._run.child(name)
        if (found := occupancy_of(folder)).manifest is None:
            raise NotFoundError(name)
        try:
            reader = NativeReader(folder, found.listing)
        except DamagedError as error:
            log.warning("%s The follower passes over it.", error)
            return None
        if reader.damage:
            log.warning("%s The follower passes over it.", reader.damage)
        is_ours = (reader.summary.run, reader.summary.folder) == (self._id, name)
        return reader if is_ours and not reader.damage else None


class _HoldKeeper:
    """Keeps one follower's hold alive, from a thread of its own."""

    def __init__(self, run: Store) -> None:
        self._run = run
        self._owner = owners.this_process(hold_period())
        self._key = f"{PROTECTION}/hold-{self._owner.token}.json"
        self._after: CheckpointId | None = None
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._failing = self._written = False
        run.list()  # A location that cannot even be read is an error.
        self._write()
        on_thread(self._keep_renewing)

    def release_up_to(self, checkpoint: CheckpointId) -> None:
        """Let the run prune this checkpoint and the older ones."""
        self._after = checkpoint
        self._write()

    def close(self) -> None:
        """Give up the hold. A forked child leaves its parent's alone."""
        if self._owner.pid != os.getpid():
            return
        self._closed.set()
        with self._writing:
            try:
                if self._written:
                    self._run.delete(self._key)
            except StorageError as error:
                log.warning("%s The hold lapses in %g s.", error, self._owner.period)

    def _keep_renewing(self) -> None:
        while not self._closed.wait(self._owner.period / 5):
            self._write()

    def _write(self) -> None:
        with self._writing:
            if self._closed.is_set():
                return
            self._owner.renewals += 1
            try:
                self._run.publish(self._key, msgspec.json.encode(Hold(self._owner, self._after)), replace=True)
                self._failing, self._written = False, True
            except StorageError as error:
                if not self._failing:
                    log.warning("%s So this follower cannot hold checkpoints, and they may be pruned under it.", error)
                self._failing = True

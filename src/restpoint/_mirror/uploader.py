"""The thread that keeps a mirror up to date. Training only ever hands it news, and never waits for its requests."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from restpoint._errors import CheckpointError, DamagedError, NotFoundError, StorageError
from restpoint._format.manifest import CheckpointId
from restpoint._log import listed, log, size_text
from restpoint._mirror.backlog import SavedCheckpoint, Upload, Urgency, backlog
from restpoint._mirror.pointers import Pointers, keep_named
from restpoint._mirror.replica import MirrorTakenError, Replica
from restpoint._native.metrics import Rows
from restpoint._native.mirror_status import MirrorStatus
from restpoint._native.protection import Pin
from restpoint._native.retention import Keep, Policy
from restpoint._progress import ProgressCallback
from restpoint._stores.owners import seconds_setting
from restpoint._threads import on_thread

_LONGEST_PAUSE = 30.0
_PIN_PAUSE = 5.0
"""How often an idle thread looks for pins that other processes have set."""
_FREE_YIELD = 2.0
"""How many seconds an upload may stand still for local saves, beyond as many as it has run."""


class _Stopped(Exception):
    """Ends the upload in flight, because the run is closing without waiting for it."""


class Uploader:
    """Uploads the backlog one checkpoint at a time, and retries through an outage. Any thread may call it."""

    def __init__(self, replica: Replica, keep: Keep | Policy | None, on_status: Callable[[MirrorStatus], None]) -> None:
        self._replica, self._keep, self._on_status = replica, keep, on_status
        self._location = replica.store.location
        self._patience = seconds_setting("RESTPOINT_RETRY_SECONDS", 180)
        self.saving = False
        """Whether a local save is under way. Uploads make way for it, since they share the disk and the cores."""

        # Other threads share these, under `_changed`, which nobody holds during a request.
        self._changed = threading.Condition()
        self._local: Sequence[SavedCheckpoint] = []
        self._rows: Rows = {}
        self._damage: dict[str, str] = {}
        self._mirrored: Sequence[SavedCheckpoint] = []
        self._pins: Sequence[Pin] = []
        self._pointers: dict[CheckpointId, Pointers] = {}
        """The folder's pointer files as they last were while each checkpoint was its newest."""
        self._uploading: Upload | None = None
        self._has_news = self._working = self._pruning = self._ending = self._stopped = False
        self._least_urgent = Urgency.FOR_NOW
        self._failure: CheckpointError | None = None
        self._failures = 0

        self._overtaken = False
        self._settled: set[CheckpointId] = set()
        """What is not to be uploaded again: the mirror's rules deleted it, or the local one cannot be read."""
        self._status: tuple[dict[str, CheckpointId], list[str], str | None] | None = None
        self._sent = 0
        self._thread = on_thread(self._serve)

    @property
    def mirrored(self) -> Collection[CheckpointId]:
        """The checkpoints that were whole in the mirror when the thread last looked."""
        return self._status[0].values() if self._status else ()

    def update(self, local: Sequence[SavedCheckpoint], pointers: Pointers | None) -> None:
        """Tell the thread what the run's folder now holds. With `pointers`, those decide what is kept."""
        with self._changed:
            self._local, self._has_news = local, True
            if pointers is not None and local:
                named = {target.checkpoint for target in pointers.values()}
                self._keep = keep_named({each.candidate.name for each in local if each.summary.identity in named})
                known = {each.summary.identity for each in (*local, *self._mirrored)}
                self._pointers = {key: earlier for key, earlier in self._pointers.items() if key in known}
                self._pointers[local[-1].summary.identity] = pointers
            self._changed.notify_all()

    def add_metrics(self, rows: Rows) -> None:
        """Queue rows that were just written to the run's own file. They go with the next checkpoint or score."""
        with self._changed:
            for step, row in rows.items():
                self._rows.setdefault(step, {}).update(row)

    @contextmanager
    def pruning(self) -> Iterator[Collection[str]]:
        """Give the names that pruning must spare. No upload begins until this ends, so call `update` within it."""
        with self._changed:
            self._pruning = True
            held = [self._uploading.summary.folder] if self._uploading else []
        try:
            yield held
        finally:
            with self._changed:
                self._pruning = False
                self._changed.notify_all()

    def take_damage(self) -> dict[str, str]:
        """Give the cause for each local checkpoint that an upload has proven damaged since the last call."""
        with self._changed:
            damage, self._damage = self._damage, {}
        return damage

    def raise_if_ended(self) -> None:
        """Raise the error that has ended the thread, if one has. An outage does not end it."""
        if self._thread.done():
            self._thread.result()

    def wait(self, heartbeat: ProgressCallback, *, hurried: bool) -> None:
        """Block until the mirror has caught up, or raise StorageError once an outage has outlasted our patience.

        If `hurried`, it does not wait for older checkpoints that the rules keep only for now.
        """
        with self._changed:
            self._ending = self._has_news = True
            self._least_urgent = Urgency.FOR_GOOD if hurried else Urgency.FOR_NOW
            self._failures = 0
            self._changed.notify_all()
        progressed, sent = time.monotonic(), self._sent
        next_line, pause = progressed + 1, 2.0
        while True:
            with self._changed:
                self.raise_if_ended()
                if not (self._has_news or self._working):
                    break
                self._changed.wait(0.1)
                failure, failures, uploads = self._failure, self._failures, self._backlog()
            heartbeat(0)
            if not failures and sent != self._sent:
                progressed, sent = time.monotonic(), self._sent
            if failure is not None and failures > 1 and time.monotonic() - progressed > self._patience:
                raise self._behind([upload.summary.folder for upload in uploads], str(failure))
            if time.monotonic() >= next_line:
                left = max(0, sum(upload.summary.bytes for upload in uploads) - self._sent)
                log.info("Waiting for the mirror %s: %s left to upload.", self._location, size_text(left))
                next_line, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_PAUSE)

    def close(self, timeout: float | None) -> None:
        """Stop at the next piece of any upload, and wait up to `timeout` seconds for the mirror's lock to go."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._thread.done() and (deadline is None or time.monotonic() < deadline):
            time.sleep(0.005)

    def _behind(self, names: list[str], cause: str) -> StorageError:
        lacking = listed(names) if names else "the latest metrics or pruning"
        return StorageError(
            f"The run ends with its mirror behind: {self._location} lacks {lacking}. {cause} The checkpoints in the "
            "run's own folder are whole. To bring the mirror up to date, start the run again on this machine."
        )

    def _serve(self) -> None:
        try:
            while not self._stopped:
                try:
                    if self._await_news():
                        self._catch_up()
                except MirrorTakenError:
                    raise
                except CheckpointError as error:
                    self._sit_out(error)
        except _Stopped:
            pass
        finally:
            self._replica.close()

    def _await_news(self) -> bool:
        """Wait a while, and tell whether there is something to do."""
        with self._changed:
            self._working = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._has_news or self._stopped, _PIN_PAUSE)
            self._working = True
        return not self._stopped and (self._has_news or self._replica.pins.changed_locally())

    def _catch_up(self) -> None:
        if self._failure is not None:
            self._replica.recover()
        while self._take_turn():
            pass
        if self._ending:
            self._replica.close_metrics()
        self._note_success()

    def _take_turn(self) -> bool:
        """Bring the mirror's small files up to date, upload one checkpoint, and tell whether there was one."""
        replica, mirrored, pins = self._replica, self._replica.checkpoints, self._replica.pins.pull()
        with self._changed:
            self._changed.wait_for(lambda: not self._pruning)
            if self._stopped:
                raise _Stopped
            self._mirrored, self._pins = mirrored, [*pins.values()]
            uploads = self._backlog()
            self._uploading = upload = self._choose(uploads)
            local, rows, self._rows, self._has_news, self._sent = self._local, self._rows, {}, False, 0
            keep, pointers = self._keep, self._pointers
        try:
            replica.write_metrics(rows)
            replica.exchange_scores(local)
            replica.pins.push(pins, {each.summary.identity for each in uploads})
            if pointers:
                keep = replica.pointers.update(pointers, caught_up=not uploads)
            # A checkpoint that is kept for good may be the successor of one that the mirror has, as a new best is.
            awaited = [each.summary.identity for each in uploads if each.urgency is Urgency.FOR_GOOD]
            if keep is not None and mirrored and all(each > mirrored[-1].summary.identity for each in awaited):
                self._settled |= replica.prune(keep)
            self._report(self._failure)
            if upload is not None:
                self._upload(upload)
        finally:
            with self._changed:
                self._uploading = None
        return upload is not None

    def _backlog(self) -> list[Upload]:
        uploads = backlog(self._keep, self._local, self._mirrored, self._pins, self._settled)
        return [upload for upload in uploads if upload.urgency <= self._least_urgent]

    def _choose(self, uploads: Sequence[Upload]) -> Upload | None:
        """Choose the most urgent. But newer checkpoints overtake those kept for good only every other time."""
        for_good = next((upload for upload in uploads if upload.urgency is Urgency.FOR_GOOD), None)
        chosen = for_good if for_good and self._overtaken and not self._ending else next(iter(uploads), None)
        self._overtaken = for_good is not None and chosen is not for_good
        return chosen

    def _upload(self, upload: Upload) -> None:
        started, yielded = time.monotonic(), 0.0

        def on_progress(count: int) -> None:
            nonlocal yielded
            self._sent += count
            since = time.monotonic()
            deadline = since + _FREE_YIELD + (since - started - yielded) - yielded
            while self.saving and not (self._stopped or self._ending) and time.monotonic() < deadline:
                time.sleep(0.01)
            yielded += time.monotonic() - since
            if self._stopped:
                raise _Stopped

        try:
            self._replica.upload(upload, on_progress)
        except (DamagedError, NotFoundError) as error:
            log.warning("%s So it does not go to the mirror.", error)
            self._settled.add(upload.summary.identity)
            if isinstance(error, DamagedError):
                with self._changed:
                    self._damage[upload.summary.folder] = str(error)
            self._replica.recover()
        else:
            self._note_success()

    def _sit_out(self, error: CheckpointError) -> None:
        if self._failure is None:
            log.warning("The mirror is behind. %s Training and local saves go on, and the upload is retried.", error)
        self._report(error)
        with self._changed:
            self._failure, self._has_news = error, True
            self._failures += 1
            longest = min(_LONGEST_PAUSE, self._patience / 4)
            failures = self._failures
            # `wait` resets the count, so that a run that is ending does not sit out a long pause.
            self._changed.wait_for(
                lambda: self._stopped or self._failures != failures, min(longest, 0.05 * 2 ** min(failures, 20))
            )

    def _note_success(self) -> None:
        with self._changed:
            recovered, self._failure, self._failures = self._failure is not None, None, 0
        if recovered:
            log.info("The mirror %s can be written again.", self._location)
        self._report(None)

    def _report(self, error: CheckpointError | None) -> None:
        whole = self._replica.intact
        status = whole, sorted(self._replica.pins.common), None if error is None else str(error)
        if status != self._status:
            self._status = status
            self._on_status(MirrorStatus(location=self._location, checkpoints=whole, pins=status[1], error=status[2]))

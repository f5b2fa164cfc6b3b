"""A run's mirror as its writer holds it, from the lock to the last upload."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from restpoint._errors import CheckpointError, StorageError
from restpoint._log import log
from restpoint._mirror.backlog import saved_in
from restpoint._mirror.fetching import Fetcher
from restpoint._mirror.pairing import refuse_other_work, share_records
from restpoint._mirror.pointers import read_pointers
from restpoint._mirror.replica import Replica
from restpoint._mirror.uploader import Uploader
from restpoint._native.attempts import AttemptRecord
from restpoint._native.directory import RunDirectory
from restpoint._native.metrics import Rows
from restpoint._native.mirror_status import MirrorStatus, write_mirror_status
from restpoint._native.retention import Keep, Policy
from restpoint._progress import ProgressCallback
from restpoint._stores import Store

_GRACE = 2.0


class Mirror:
    """Holds the lock of a run's mirror. Fetch from it, then call `begin` and `start`; after that it only uploads."""

    def __init__(self, store: Store, local: RunDirectory, heartbeat: ProgressCallback) -> None:
        """Lock the mirror of a folder that is locked already. `heartbeat` is called while a download goes on."""
        self.store, self._local = store, local
        self._uploader: Uploader | None = None
        self._gave_up = False
        try:
            refuse_other_work(local.run_index, store)
            self._directory = RunDirectory(store)
            try:
                refuse_other_work(local.run_index, store)
                share_records(local, self._directory)
            except BaseException:
                self._directory.close()
                raise
        except StorageError as error:
            raise StorageError(
                f"{error} The run does not start without its mirror, {store.location}, which may hold newer "
                f"checkpoints than {local.store.location}."
            ) from error
        self._fetcher = Fetcher(local, self._directory, heartbeat)

    @property
    def fetcher(self) -> Fetcher:
        """Downloads from the mirror. The uploads use the same index of it, so this is only for the time before them."""
        assert self._uploader is None
        return self._fetcher

    def begin(self, attempt: AttemptRecord) -> None:
        """Record an attempt. The mirror comes before the run's folder, so that no crash leaves them two run ids."""
        self._attempt = self._directory.begin(attempt)

    def start(self, keep: Keep | Policy | None, metrics_from: int | None) -> None:
        """Start the uploads, with whatever the mirror lacks from earlier attempts.

        `metrics_from` is the step after which the run redoes its metrics. It is None in a framework's folder, which
        has pointer files in place of a metrics file and rules.
        """
        self._has_pointers = metrics_from is None
        replica = Replica(self._local.store, self._directory, self._attempt, metrics_from)
        self._uploader = Uploader(replica, keep, self._write_status)
        self.update()

    def set_saving(self, saving: bool) -> None:
        """Say whether a local save is under way."""
        self._started.saving = saving

    def update(self) -> None:
        """Announce a new checkpoint, score or pointer. Call it from the thread that owns the run's folder."""
        self._started.update(saved_in(self._local), read_pointers(self._local) if self._has_pointers else None)

    def add_metrics(self, rows: Rows) -> None:
        """Announce rows of metrics that are in the run's own file."""
        self._started.add_metrics(rows)

    @contextmanager
    def pruning(self) -> Iterator[Collection[str]]:
        """Give the checkpoints that pruning must spare, since they are being uploaded."""
        with self._started.pruning() as held:
            try:
                self.record_damage()
                yield held
            finally:
                self.update()

    def record_damage(self) -> None:
        """Record in the run's folder the damage that uploads have found, so that it stops counting towards `keep`."""
        for name, cause in self._started.take_damage().items():
            if any(reader.name == name for reader in self._local.run_index.managed):
                self._local.record_damage(name, cause)

    def check(self) -> None:
        """Raise BusyError if a later start of the run has taken the mirror. It never waits."""
        if self._uploader is not None:
            self._uploader.raise_if_ended()

    def wait(self, heartbeat: ProgressCallback, *, hurried: bool) -> None:
        """Block until the mirror has caught up, or raise StorageError. After that error it no longer waits."""
        if not self._gave_up:
            try:
                self._started.wait(heartbeat, hurried=hurried)
                self._require_newest()
            except StorageError:
                self._gave_up = True
                raise

    def close(self, grace: float | None) -> None:
        """Stop uploading, and release the lock. A request that hangs is given `grace` seconds."""
        if self._uploader is None:
            self._directory.close()
        else:
            self._uploader.close(_GRACE if self._gave_up else grace)

    @property
    def _started(self) -> Uploader:
        assert self._uploader is not None
        return self._uploader

    def _require_newest(self) -> None:
        """Raise if this attempt's last checkpoint was skipped, because it could not be read."""
        newest = self._local.run_index.managed[-1:]
        for reader in newest if newest and newest[0].summary.generation == self._attempt.generation else ():
            if reader.summary.identity not in self._started.mirrored:
                raise StorageError(
                    f"The run ends with its mirror behind: {reader.location} was damaged or removed before it could "
                    f"be uploaded. To check the run: restpoint verify {self._local.store.location}"
                )

    def _write_status(self, status: MirrorStatus) -> None:
        try:
            self._local.confirm()
            write_mirror_status(self._local.store, status)
        except CheckpointError as error:  # A full local disk is the very time at which uploads must go on.
            log.warning("%s So `restpoint ls` may not show what is mirrored.", error)

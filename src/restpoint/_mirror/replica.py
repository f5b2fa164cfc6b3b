"""Makes each change to a mirror's folder once the run has begun. Only the upload thread calls it."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from restpoint._errors import BusyError, NotFoundError, StorageError
from restpoint._format.manifest import CheckpointId
from restpoint._mirror.backlog import SavedCheckpoint, Upload, saved_in
from restpoint._mirror.fetching import changed_metrics
from restpoint._mirror.pins import SharedPins
from restpoint._mirror.pointers import MirroredPointers
from restpoint._mirror.transfer import transfer
from restpoint._native import folders
from restpoint._native.attempts import AttemptRecord, newest_first
from restpoint._native.directory import RunDirectory
from restpoint._native.metrics import MetricsFile, Rows
from restpoint._native.reader import NativeReader
from restpoint._native.retention import Keep, Policy
from restpoint._native.scores import ScoreNotice, log_from_outside
from restpoint._progress import ProgressCallback
from restpoint._stores import Store


class MirrorTakenError(BusyError):
    """A later start of the run holds the mirror, so this one must stop."""


class Replica:
    """The mirror's folder, under its lock. After any error, call `recover` before anything else."""

    def __init__(self, local: Store, directory: RunDirectory, attempt: AttemptRecord, metrics_from: int | None) -> None:
        """`metrics_from` is the step after which the run redoes its metrics, or None if it keeps no metrics file."""
        self.store = directory.store
        self._local, self._directory, self._attempt = local, directory, attempt
        self._metrics_from = metrics_from
        self._metrics_file: MetricsFile | None = None
        self._scores: dict[CheckpointId, Mapping[str, float]] = {}
        self.pointers = MirroredPointers(directory)
        self.pins = SharedPins(local, self.store, attempt.generation)

    @property
    def checkpoints(self) -> list[SavedCheckpoint]:
        """The checkpoints that are whole in the mirror, oldest first."""
        return saved_in(self._directory)

    @property
    def intact(self) -> dict[str, CheckpointId]:
        """Those that are not known to be damaged, by name. It makes no request, so it works in an outage too."""
        readers = self._directory.run_index.managed
        return {each.name: each.summary.identity for each in readers if folders.DAMAGED not in each.listing.files}

    def upload(self, upload: Upload, on_progress: ProgressCallback) -> None:
        """Copy a checkpoint to the mirror. DamagedError and NotFoundError are about the local one."""
        source = NativeReader(self._local.child(upload.summary.folder))
        if source.summary != upload.summary:
            raise NotFoundError(f"{source.location} was replaced after it was saved.")
        transfer(source, self._directory, on_progress, weights_only=upload.weights_only)

    def write_metrics(self, rows: Rows) -> None:
        """Add rows that the run's own file already has. The first time, it compares the two files instead."""
        if self._metrics_from is None:
            return
        if self._metrics_file is None:
            self._directory.confirm()
            self._metrics_file = MetricsFile(self.store, self._attempt.generation, self._metrics_from)
            self._metrics_from = sys.maxsize
            self._metrics_file.take_from(self._local, changed_metrics)
        elif rows:
            self._directory.confirm()
            self._metrics_file.write(rows, durable=True)

    def close_metrics(self) -> None:
        """Leave the metrics as one file."""
        if self._metrics_file is not None:
            self._directory.confirm()
            self._metrics_file.close()

    def exchange_scores(self, local: Sequence[SavedCheckpoint]) -> None:
        """Give each checkpoint the metrics that its twin got after the upload, from the run or from an evaluator."""
        names = {each.summary.identity: each.candidate.name for each in local}

        def hand_over(notice: ScoreNotice) -> None:
            if notice.checkpoint in names:
                with suppress(NotFoundError):  # The run has pruned it.
                    log_from_outside(
                        NativeReader(self._local.child(names[notice.checkpoint])), self._local, notice.values()
                    )

        self._directory.take_scores(hand_over)
        scores = {each.summary.identity: each.candidate.metrics for each in local}
        for summary, candidate in self.checkpoints:
            here, earlier = scores.get(summary.identity, {}), self._scores.get(summary.identity, {})
            # A local value that has not changed must not undo one that an evaluator has written in the mirror.
            if new := changed_metrics(changed_metrics(here, earlier), candidate.metrics):
                self._directory.add_metrics(candidate.name, new)
        self._scores = {summary.identity: scores.get(summary.identity, {}) for summary, _ in self.checkpoints}

    def prune(self, keep: Keep | Policy) -> set[CheckpointId]:
        """Apply the rules once a checkpoint of this attempt is whole in the mirror, and return what they deleted."""
        before = self.checkpoints
        if before and before[-1].summary.generation == self._attempt.generation:
            self._directory.prune(keep)
        return {each.summary.identity for each in before} - {each.summary.identity for each in self.checkpoints}

    def recover(self) -> None:
        """Read the mirror afresh, since a request that failed may yet have worked, and clear away what it left."""
        self._metrics_file = None
        self.pointers.forget()
        latest = next(newest_first(self.store), None)
        if latest is None:
            raise StorageError(f"{self.store.location} no longer holds this run: it was unmounted or emptied.")
        if (latest.run, latest.time) != (self._attempt.run, self._attempt.time):
            raise MirrorTakenError(
                f"Another start of this run took over the mirror {self.store.location} at {latest.time}, so this "
                f"one stops. The checkpoints in {self._local.location} are whole."
            )
        try:
            self._directory.confirm()
        except BusyError:
            self._directory.lock_again()
        self._directory.rescan()
        self._directory.sweep()

    def close(self) -> None:
        """Release the mirror's lock."""
        self._directory.close()

"""Copies a checkpoint or a run between stores. The source is only read, and nothing committed is overwritten."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import StrEnum

from restpoint._errors import CheckpointError, DamagedError, NotFoundError, StorageError, UsageError
from restpoint._foreign.locate import Step, find, name_of
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import Reader
from restpoint._native.attempts import HOME
from restpoint._native.metrics import METRICS
from restpoint._native.reader import NativeReader
from restpoint._ops.copy.checkpoint import LOCK, copy_checkpoint, files_to_copy, left_behind, withdraw_copy
from restpoint._ops.copy.records import copy_records, read_records, refuse_other_run
from restpoint._progress import ProgressCallback, ProgressFactory, no_bar, no_progress
from restpoint._stores import Location, Store, WriterLock, store_at


class CopyStatus(StrEnum):
    """How the copy of one checkpoint ended. The values are those of `copy --json`."""

    COPIED = "copied"
    ALREADY_THERE = "already there"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass
class CopyOutcome:
    name: str
    result: CopyStatus
    bytes: int = 0
    """Written this time."""
    detail: str = ""


@dataclass
class CopyResult:
    source: str
    destination: str
    checkpoints: list[CopyOutcome] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)
    """What lies in the source and belongs to no checkpoint."""


def copy(
    source: Location,
    destination: Location,
    *,
    step: Step = None,
    weights_only: bool = False,
    progress: ProgressFactory = no_bar,
) -> CopyResult:
    """Copy a checkpoint or a run, checking every byte as it is read and again after it is written."""
    job = Copy(source, destination, step=step, weights_only=weights_only)
    with progress("copying and checking", job.work) as on_progress:
        return job.run(on_progress)


class Copy:
    """Making one reads the source's manifests, so that `work` is known before any data moves."""

    def __init__(self, source: Location, destination: Location, *, step: Step = None, weights_only: bool = False):
        self._target = store_at(destination)
        self._weights_only = weights_only
        self._found = find(source)
        self._run_index = self._found.run_index if step is None else None
        if self._run_index:
            self._source = self._run_index.store
            self._readers: list[Reader] = [*reversed(self._run_index.own), *self._run_index.user_owned]
            if not self._readers and not self._run_index.unreadable:
                raise NotFoundError(f"{self._source.location} holds no finished checkpoint.")
        elif self._found.is_run and step is None:
            raise UsageError(
                f"{self._found.location} holds several checkpoints, and is not a run that restpoint wrote. "
                "Name one, or choose it with --step."
            )
        else:
            self._readers = [self._found.pick(step)]
            self._source = self._readers[0].store
            if weights_only and not self._readers[0].native:
                raise UsageError(
                    f"{self._readers[0].location} is a {self._readers[0].kind} checkpoint, whose weights copy cannot "
                    "take apart from the rest. restpoint export writes them alone."
                )
        if self._source.resolved().location == self._target.resolved().location:
            raise UsageError(f"{self._target.location} is the source itself.")

    @property
    def work(self) -> int:
        """What `advance` adds up to: each byte counts once as it is copied, and once as it is read back."""
        return 2 * sum(self._size(reader) for reader in self._readers)

    def run(self, on_progress: ProgressCallback = no_progress) -> CopyResult:
        if self._run_index:
            return self._copy_run(on_progress)
        reader = self._readers[0]
        with _claimed(self._target, LOCK, remove=True) as lock:
            outcome = self._copy(reader, self._target, lock, on_progress)
        return CopyResult(reader.location, self._target.location, [outcome], left_behind(reader))

    def _copy_run(self, on_progress: ProgressCallback) -> CopyResult:
        assert self._run_index
        report = CopyResult(self._source.location, self._target.location)
        records = read_records(self._source)
        refuse_other_run(records, self._source, self._target)
        with _claimed(self._target, f"{HOME}/lock", remove=False) as lock:
            refuse_other_run(records, self._source, self._target)
            # The newest goes first, so that a copy that is cut short can be trained on from the right step.
            for number, reader in enumerate(self._readers):
                report.checkpoints.append(self._try_copy(reader, lock, on_progress))
                if number == 0:
                    lock.check()
                    copy_records(records, self._target)
        for name, error in self._run_index.unreadable.items():
            result = CopyStatus.SKIPPED if name in self._run_index.recorded_damaged else CopyStatus.FAILED
            report.checkpoints.append(CopyOutcome(name, result, detail=str(error)))
        loose = [name for name in self._source.list().files if name != METRICS and not name.startswith(".")]
        inner = [f"{name_of(reader)}/{key}" for reader in self._readers for key in left_behind(reader)]
        report.left_behind = [*sorted(loose), *(f"{name}/" for name in self._run_index.unknown_dirs), *inner]
        return report

    def _try_copy(self, reader: Reader, lock: WriterLock, on_progress: ProgressCallback) -> CopyOutcome:
        """One bad checkpoint does not keep the others from safety. An outage does stop all."""
        assert isinstance(reader, NativeReader)
        if reader.damage:
            return CopyOutcome(reader.name, CopyStatus.SKIPPED, detail=reader.damage)
        target = self._target.child(reader.name)
        try:
            return self._copy(reader, target, lock, on_progress)
        except StorageError:
            raise
        except CheckpointError as error:
            lock.check()
            if _was_pruned(reader):
                withdraw_copy(target)
                return CopyOutcome(
                    reader.name, CopyStatus.SKIPPED, detail="Its run deleted or thinned it during the copy."
                )
            return CopyOutcome(reader.name, CopyStatus.FAILED, detail=str(error))

    def _copy(self, reader: Reader, target: Store, lock: WriterLock, on_progress: ProgressCallback) -> CopyOutcome:
        written = copy_checkpoint(reader, target, lock, weights_only=self._weights_only, on_progress=on_progress)
        return CopyOutcome(
            name_of(reader), CopyStatus.ALREADY_THERE if written is None else CopyStatus.COPIED, written or 0
        )

    def _size(self, reader: Reader) -> int:
        try:
            return sum(blob.size for blob in files_to_copy(reader, weights_only=self._weights_only).values())
        except (DamagedError, NotFoundError):
            return 0  # Its copy will say so.


def _was_pruned(reader: NativeReader) -> bool:
    listing = reader.store.list()
    return MANIFEST not in listing.files or NativeReader(reader.store, listing).stripped != reader.stripped


@contextmanager
def _claimed(store: Store, key: str, *, remove: bool) -> Iterator[WriterLock]:
    lock = store.acquire_lock(key, store.location)
    try:
        yield lock
    finally:
        lock.release(remove=remove)

"""Copies a checkpoint or a run between stores. The source is only read, and nothing committed is overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from restpoint._checkpoint.metrics import METRICS
from restpoint._checkpoint.native import NativeReader
from restpoint._checkpoint.starts import HOME
from restpoint._copy.checkpoint import LOCK, copy_checkpoint, files_to_copy, left_behind, withdraw_copy
from restpoint._copy.records import copy_records, read_records, refuse_other_run
from restpoint._errors import CheckpointError, DamagedError, NotFoundError, StorageError
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import Reader
from restpoint._locate import Step, find, name_of
from restpoint._log import Advance, no_progress
from restpoint._stores import Claim, Location, Store, store_at


@dataclass
class Outcome:
    name: str
    result: str
    """"copied", "already there", "skipped" or "failed"."""
    bytes: int = 0
    """Written this time."""
    detail: str = ""


@dataclass
class Report:
    source: str
    destination: str
    checkpoints: list[Outcome] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)
    """What lies in the source and belongs to no checkpoint."""


class Copy:
    """Making one reads the source's manifests, so that `work` is known before any data moves."""

    def __init__(self, source: Location, destination: Location, *, step: Step = None, weights_only: bool = False):
        self._target = store_at(destination)
        self._weights_only = weights_only
        self._found = find(source)
        self._catalog = self._found.catalog if step is None else None
        if self._catalog:
            self._source = self._catalog.store
            self._readers: list[Reader] = [*reversed(self._catalog.own), *self._catalog.users]
            if not self._readers and not self._catalog.unreadable:
                raise NotFoundError(f"{self._source.location} holds no finished checkpoint.")
        elif self._found.is_run and step is None:
            raise ValueError(
                f"{self._found.location} holds several checkpoints, and is not a run that restpoint wrote. "
                "Name one, or choose it with --step."
            )
        else:
            self._readers = [self._found.pick(step)]
            self._source = self._readers[0].store
            if weights_only and not self._readers[0].native:
                raise ValueError(
                    f"{self._readers[0].location} is a {self._readers[0].kind} checkpoint, whose weights copy cannot "
                    "take apart from the rest. restpoint export writes them alone."
                )
        if self._source.resolved().location == self._target.resolved().location:
            raise ValueError(f"{self._target.location} is the source itself.")

    @property
    def work(self) -> int:
        """What `advance` adds up to: each byte counts once as it is copied, and once as it is read back."""
        return 2 * sum(self._size(reader) for reader in self._readers)

    def run(self, advance: Advance = no_progress) -> Report:
        if self._catalog:
            return self._copy_run(advance)
        reader = self._readers[0]
        with _claimed(self._target, LOCK, remove=True) as claim:
            outcome = self._copy(reader, self._target, claim, advance)
        return Report(reader.location, self._target.location, [outcome], left_behind(reader))

    def _copy_run(self, advance: Advance) -> Report:
        assert self._catalog
        report = Report(self._source.location, self._target.location)
        records = read_records(self._source)
        refuse_other_run(records, self._source, self._target)
        with _claimed(self._target, f"{HOME}/lock", remove=False) as claim:
            refuse_other_run(records, self._source, self._target)
            # The newest goes first, so that a copy that is cut short can be trained on from the right step.
            for number, reader in enumerate(self._readers):
                report.checkpoints.append(self._try_copy(reader, claim, advance))
                if number == 0:
                    claim.check()
                    copy_records(records, self._target)
        for name, error in self._catalog.unreadable.items():
            result = "skipped" if name in self._catalog.recorded_damaged else "failed"
            report.checkpoints.append(Outcome(name, result, detail=str(error)))
        loose = [name for name in self._source.list().files if name != METRICS and not name.startswith(".")]
        inner = [f"{name_of(reader)}/{key}" for reader in self._readers for key in left_behind(reader)]
        report.left_behind = [*sorted(loose), *(f"{name}/" for name in self._catalog.strangers), *inner]
        return report

    def _try_copy(self, reader: Reader, claim: Claim, advance: Advance) -> Outcome:
        """One bad checkpoint does not keep the others from safety. An outage does stop all."""
        assert isinstance(reader, NativeReader)
        if reader.damage:
            return Outcome(reader.name, "skipped", detail=reader.damage)
        target = self._target.child(reader.name)
        try:
            return self._copy(reader, target, claim, advance)
        except StorageError:
            raise
        except CheckpointError as error:
            claim.check()
            if _was_pruned(reader):
                withdraw_copy(target)
                return Outcome(reader.name, "skipped", detail="Its run deleted or thinned it during the copy.")
            return Outcome(reader.name, "failed", detail=str(error))

    def _copy(self, reader: Reader, target: Store, claim: Claim, advance: Advance) -> Outcome:
        written = copy_checkpoint(reader, target, claim, weights_only=self._weights_only, advance=advance)
        return Outcome(name_of(reader), "already there" if written is None else "copied", written or 0)

    def _size(self, reader: Reader) -> int:
        try:
            return sum(blob.size for blob in files_to_copy(reader, weights_only=self._weights_only).values())
        except (DamagedError, NotFoundError):
            return 0  # Its copy will say so.


def _was_pruned(reader: NativeReader) -> bool:
    listing = reader.store.list()
    return MANIFEST not in listing.files or NativeReader(reader.store, listing).thinned != reader.thinned


@contextmanager
def _claimed(store: Store, key: str, *, remove: bool) -> Iterator[Claim]:
    claim = store.claim(key, store.location)
    try:
        yield claim
    finally:
        claim.release(remove=remove)

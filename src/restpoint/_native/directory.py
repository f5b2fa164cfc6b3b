"""The writer of a run's folder: it names, records, scores and deletes the run's checkpoints."""

import bisect
import dataclasses
import itertools
import uuid
from collections.abc import Callable, Collection, Mapping

import msgspec

from restpoint._errors import DamagedError, NotFoundError
from restpoint._format.manifest import CheckpointId, Summary, now
from restpoint._log import listed, log
from restpoint._native import folders, lineage, transaction
from restpoint._native.attempts import AttemptRecord, generations, write_attempt
from restpoint._native.locks import FolderLock
from restpoint._native.protection import Protections
from restpoint._native.reader import NativeReader
from restpoint._native.retention import (
    Candidate,
    Keep,
    Policy,
    ReasonKind,
    RetentionAction,
    RetentionDecision,
    RetentionReason,
    judge,
    kept_because,
    spare,
)
from restpoint._native.scan import candidate, folder_name, leftover_of, scan_run, step_in_name
from restpoint._native.scores import ScoreNotice, read_notices, write_scores
from restpoint._native.transaction import FolderTransaction
from restpoint._stores import Store


class RunDirectory:
    """Holds a run's lock until it is closed, and makes every change to the run. Use it from one thread at a time.

    The folder is read once, on locking it, so that a save costs the same however long the run is.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.lock = FolderLock(store, is_run=True)
        self.run = uuid.uuid4().hex
        self.generation = self._sequence = 0
        self._at_step: dict[int, str] = {}
        self._candidates: dict[NativeReader, Candidate] = {}
        self._continues: lineage.GlobalId | None = None
        self.protections = Protections(store, may_delete=True)
        try:
            self.rescan()
        except BaseException:
            self.lock.close()
            raise

    def rescan(self) -> None:
        """Read the folder again, after its records have changed or a write has failed."""
        self.run_index = scan_run(self.store)
        self.run = self.run_index.run or self.run
        self._sequence = max([self._sequence, *(reader.summary.sequence for reader in self.run_index.managed)])

    def lock_again(self) -> None:
        """Take the lock anew after losing it, or raise BusyError."""
        self.lock.close()
        self.lock = FolderLock(self.store, is_run=True)

    def close(self) -> None:
        """Release the run's lock."""
        self.lock.close()

    def next_attempt(
        self, step: int, resumed_from: str | None, keep: Keep | Policy | None, ranks: int
    ) -> AttemptRecord:
        """Describe a start of this run, with a generation above all so far."""
        rules = msgspec.to_builtins(dataclasses.asdict(keep)) if isinstance(keep, Keep) else None
        taken = (*generations(self.store), *(reader.summary.generation for reader in self.run_index.managed))
        generation = max(taken, default=0) + 1
        return AttemptRecord(
            run=self.run, generation=generation, step=step, resumed_from=resumed_from, keep=rules, ranks=ranks
        )

    def begin(self, attempt: AttemptRecord) -> AttemptRecord:
        """Record an attempt, and clear away what a crash left. Returns it with the generation that it got."""
        self.sweep()  # First, since what a failed save left may be what fills the disk.
        for self.generation in itertools.count(attempt.generation):
            self.lock.check()
            attempt = msgspec.structs.replace(attempt, generation=self.generation)
            if write_attempt(self.store, attempt):
                break
        # Metrics go to checkpoints in the line of descent: not to one that this or an earlier attempt went back from.
        floor = attempt.step
        for reader in reversed(self.run_index.managed):
            if reader.damage is None and reader.step is not None and reader.step <= floor:
                floor = reader.step
                self._at_step.setdefault(floor, reader.name)
        here = [*self.run_index.managed, *self.run_index.user_owned]
        self._continues = lineage.continued_after(attempt.resumed_from, attempt.step, here, self.run)
        if odd := [name for name in self.run_index.unknown_dirs if step_in_name(name) is not None]:
            log.warning("%s in %s: no restpoint manifest, so kept and not counted.", listed(odd), self.store.location)
        return attempt

    def reserve(self, summary: Summary, files: list[str]) -> FolderTransaction:
        """Begin a checkpoint's transaction in a new folder, and give its summary its place in the run."""
        name, save = self._begin_in_free_folder(summary, files)
        self._sequence += 1
        summary.run, summary.folder, summary.continues = self.run, name, self._continues
        summary.generation, summary.sequence = self.generation, self._sequence
        return save

    def reserve_for_copy(self, summary: Summary, files: list[str]) -> FolderTransaction:
        """Begin the transaction of a checkpoint that this run saved elsewhere, under its own name if that is free."""
        name = summary.folder
        copy = FolderTransaction(self.store.child(name), self.lock, self._marker(files, name))
        if self.generation and self.run_index.unfinished.get(name) == copy.marker:  # Our own try before this one.
            del self.run_index.unfinished[name]
            copy.begin()
            return copy
        return copy if copy.begin_if_empty() else self._begin_in_free_folder(summary, files)[1]

    def add_copy(self, name: str) -> NativeReader:
        """Take note of a checkpoint that was just committed here, and may be older than others."""
        reader = NativeReader(self.store.child(name))
        bisect.insort(self.run_index.managed, reader, key=lambda each: each.order_key)
        self._sequence = max(self._sequence, reader.summary.sequence)
        self._free_names_up_to(reader.step or 0)
        return reader

    def confirm(self) -> None:
        """Raise BusyError if the run has passed to another process."""
        self.lock.check()

    def add(self, name: str) -> NativeReader:
        """Take note of a checkpoint that was just committed. The reader returned is the caller's own."""
        reader = NativeReader(self.store.child(name))
        self.run_index.managed.append(reader)
        assert reader.step is not None
        self._at_step[reader.step] = name
        self._free_names_up_to(reader.step)
        return NativeReader(reader.store, reader.listing)

    def has_checkpoint_at(self, step: int) -> bool:
        """Tell whether a step has a checkpoint from which this attempt descends, or that it saved."""
        return step in self._at_step

    def is_superseded(self, checkpoint: CheckpointId) -> bool:
        """Tell whether this is a checkpoint that the run has and went back from, so that its step was or is redone."""
        readers = (reader for reader in self.run_index.managed if reader.summary.identity == checkpoint)
        return all(self._at_step.get(each.step or 0) != each.name for each in found) if (found := [*readers]) else False

    def score(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record metrics that came after a step's checkpoint."""
        self.add_metrics(self._at_step.get(step), metrics)

    def add_metrics(self, checkpoint: str | None, metrics: Mapping[str, float]) -> None:
        """Record metrics beside a checkpoint's manifest, if it is still there."""
        reader = self._still_there(checkpoint)
        if reader is not None:
            self.lock.check()
            write_scores(reader, metrics)
            self._still_there(reader.name)

    def take_scores(self, adopt: Callable[[ScoreNotice], object]) -> bool:
        """Take up the metrics that other processes have added to checkpoints, and tell whether there were any.

        `adopt` gets each notice, and must make it durable before it returns.
        """
        notices = read_notices(self.store)
        names = {reader.summary.identity: reader.name for reader in self.run_index.managed} if notices else {}
        for key, notice in notices.items():
            self._still_there(names.get(notice.checkpoint))
            adopt(notice)
            self.lock.check()
            self.store.delete(key)
        return bool(notices)

    def record_damage(self, name: str, cause: str | None) -> None:
        """Record why a checkpoint is damaged. With None, withdraw the record, since it has been read whole since."""
        folder = self.store.child(name)
        if cause is None:
            folder.delete(folders.DAMAGED)
        else:
            transaction.publish_note(folder, folders.DAMAGED, msgspec.json.encode({"cause": cause, "time": now()}))
        self._still_there(name)

    def prune(self, keep: Keep | Policy, held: Collection[str] = (), *, brief: bool = False) -> list[RetentionDecision]:
        """Delete and strip what the rules do not keep, and return what was done to each checkpoint, oldest first.

        Those that are `held` stay as they are for now, and are left out of the result. `brief` is that of `judge`.
        """
        known = self._candidates
        self._candidates = {reader: known.get(reader) or candidate(reader) for reader in self.run_index.managed}
        judged = judge(keep, list(self._candidates.values()), brief=brief)
        names = {decision.name for decision in judged}
        protected = self.protections.refresh().by_name(each for each in self.run_index.managed if each.name in names)
        decisions = [decision for decision in spare(judged, protected) if decision.name not in held]
        return [done for decision in decisions if (done := self._carry_out(decision)) is not None]

    def _carry_out(self, decision: RetentionDecision) -> RetentionDecision | None:
        """Apply one decision, and return what was done in fact; None if the checkpoint is gone or replaced."""
        if decision.action == RetentionAction.KEEP:
            return decision
        judged = next(each for each in self.run_index.managed if each.name == decision.name)
        try:
            reader = self._reread(decision.name)
        except DamagedError as error:
            return _kept_unreadable(decision.name, error)
        if reader is None:
            return None
        if kept := obstacle_to_pruning(self.store, reader):
            self.run_index.managed.remove(reader)
            return kept
        self.lock.check()
        marker = self._marker([file.name for file in reader.manifest.contents.files], reader.name)
        lists_files = transaction.announce(reader.store, marker)
        # Only what is read after the marker is sure to include every pin, hold and score that came before it.
        reasons = self.protections.refresh().of(reader)
        if not reasons and folders.late_metrics_in(reader.store.list()) != judged.late_metrics_numbers():
            reasons = [RetentionReason(ReasonKind.UNSCORED, "it was scored just now")]
        if reasons or decision.action == RetentionAction.STRIP:
            if not reasons:
                transaction.strip(reader.store, reader.state_files)
            reader.store.delete(folders.MARKER)
            self._still_there(reader.name)
            return RetentionDecision(reader.name, RetentionAction.KEEP, tuple(reasons)) if reasons else decision
        if not lists_files:
            transaction.mark_by_renaming(reader.store)
        transaction.clear(reader.store, marker)
        self.run_index.managed.remove(reader)
        return decision

    def _begin_in_free_folder(self, summary: Summary, files: list[str]) -> tuple[str, FolderTransaction]:
        assert summary.step is not None
        number = 0
        while True:
            name = folder_name(summary.step, number := number + 1)
            save = FolderTransaction(self.store.child(name), self.lock, self._marker(files, name))
            if name not in self.run_index.unreachable and save.begin_if_empty():
                return name, save

    def _marker(self, files: list[str], name: str) -> folders.Marker:
        return folders.Marker.of_run(files, name, self.run, self.generation)

    def _still_there(self, name: str | None) -> NativeReader | None:
        """Read one of the run's checkpoints afresh, or stop counting it if it is gone or unreadable."""
        try:
            return self._reread(name)
        except DamagedError as error:
            log.warning("%s It is kept, and no longer counted.", error)
            return None

    def _reread(self, name: str | None) -> NativeReader | None:
        """Read a checkpoint afresh, since people rename and replace them while a run goes on.

        Unless it is still the same checkpoint, it leaves the index.
        """
        managed = self.run_index.managed
        index = next((index for index in reversed(range(len(managed))) if managed[index].name == name), None)
        if index is None:
            return None
        try:
            fresh = NativeReader(managed[index].store)
            if fresh.summary == managed[index].summary:
                managed[index] = fresh
                return fresh
        except DamagedError:
            del managed[index]
            raise
        except NotFoundError:
            log.info("%s is gone from %s.", name, self.store.location)
        del managed[index]
        return None

    def sweep(self) -> None:
        """Finish or undo what a crash left of this run's saves, deletes and strips."""
        for name in list(self.run_index.unfinished):
            self.lock.check()
            # A resume has come between the scan and now, and `save` or `copy` may have been aimed at an empty folder.
            marker = leftover_of(folders.occupancy_of(self.store.child(name)), self.run_index.run, name)
            if marker is None:
                del self.run_index.unfinished[name]
                continue
            # An owner that lost a lease may still write here. Its marker stays, so that we never use that name.
            stale_writer_possible = not self.lock.fenced and bool(marker.files)
            transaction.clear(self.store.child(name), marker, keep_marker=stale_writer_possible)
            if not stale_writer_possible:
                del self.run_index.unfinished[name]
            if marker.files:
                log.info("Cleared away %s, which was left unfinished.", name)
        for reader in self.run_index.managed:
            if folders.MARKER in reader.listing.files:
                reader.store.delete(folders.MARKER)
            if reader.stripped and "state" in reader.listing.folders:
                transaction.strip(reader.store, NativeReader(reader.store, reader.listing).state_files)

    def _free_names_up_to(self, step: int) -> None:
        """Drop the markers that `sweep` kept, once the run is past the steps that they name."""
        for name, marker in list(self.run_index.unfinished.items()):
            if (step_in_name(name) or 0) < step:
                self.lock.check()
                folder = self.store.child(name)
                if folders.read_marker(folder) == marker:
                    transaction.clear(folder, marker)
                del self.run_index.unfinished[name]


def obstacle_to_pruning(run: Store, reader: NativeReader) -> RetentionDecision | None:
    """Return the decision to keep a checkpoint that cannot be deleted or stripped safely; else None."""
    if reader.store.resolved().location != run.resolved().locate(reader.name):
        log.info("%s is a link to another place, so it is kept, and no longer counted.", reader.name)
        return kept_because(reader.name, ReasonKind.LINKED, "it is a link to another place")
    try:
        reader.manifest  # noqa: B018
    except DamagedError as error:
        return _kept_unreadable(reader.name, error)
    return None


def _kept_unreadable(name: str, error: DamagedError) -> RetentionDecision:
    log.warning("%s It is kept, and no longer counted, since only its manifest says which files are ours.", error)
    return kept_because(name, ReasonKind.UNREADABLE, "its manifest is damaged, so its files are not known to be ours")

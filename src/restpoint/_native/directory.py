"""A run under our claim: it names, records, scores and deletes the run's checkpoints. One thread at a time."""

import dataclasses
import itertools
import uuid
from collections.abc import Mapping, Sequence

import msgspec

from restpoint._errors import DamagedError, NotFoundError
from restpoint._format.manifest import Summary, now
from restpoint._format.spans import load_spans, whole_file
from restpoint._log import ProgressCallback, listed, log, no_progress
from restpoint._native import folders
from restpoint._native.attempts import HOME, AttemptRecord, generations, write_attempt
from restpoint._native.reader import NativeReader, metrics_as_text
from restpoint._native.retention import Candidate, Keep, Policy, RetentionDecision, judge
from restpoint._native.scan import folder_name, scan_run, step_in_name
from restpoint._stores import Store


class RunDirectory:
    """The folder is read once, on claiming it, so that a save costs the same however long the run is."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.lock = store.acquire_lock(f"{HOME}/lock", store.location)
        try:
            self.run_index = scan_run(store)
        except BaseException:
            self.lock.release()
            raise
        self.run = self.run_index.run or uuid.uuid4().hex
        self.generation = 0
        self._sequence = max((reader.summary.sequence for reader in self.run_index.own), default=0)
        self._at_step: dict[int, str] = {}

    def close(self) -> None:
        self.lock.release()

    def begin(self, step: int, resumed_from: str | None, keep: Keep | Policy | None, ranks: int) -> None:
        """Take the next generation, and clear away what a crash left. Until this, nothing here has changed."""
        rules = msgspec.to_builtins(dataclasses.asdict(keep)) if isinstance(keep, Keep) else None
        taken = (*generations(self.store), *(reader.summary.generation for reader in self.run_index.own))
        for self.generation in itertools.count(max(taken, default=0) + 1):
            self.lock.check()
            start = AttemptRecord(
                run=self.run, generation=self.generation, step=step, resumed_from=resumed_from, keep=rules, ranks=ranks
            )
            if write_attempt(self.store, start):
                break
        # Metrics go to checkpoints in the line of descent: not to one that this or an earlier start went back from.
        floor = step
        for reader in reversed(self.run_index.own):
            if reader.damage is None and reader.step is not None and reader.step <= floor:
                floor = reader.step
                self._at_step.setdefault(floor, reader.name)
        self._sweep()
        if odd := [name for name in self.run_index.unknown_dirs if step_in_name(name) is not None]:
            log.warning("%s in %s: no restpoint manifest, so kept and not counted.", listed(odd), self.store.location)

    def reserve(self, summary: Summary, files: list[str]) -> str:
        """Mark a new folder for this checkpoint, and give its summary its place in the run."""
        assert summary.step is not None
        for attempt in itertools.count(1):
            self.lock.check()
            name = folder_name(summary.step, attempt)
            if folders.reserve(self.store.child(name), folders.Marker(files, name, self.run, self.generation)):
                break
        self._sequence += 1
        summary.run, summary.folder = self.run, name
        summary.generation, summary.sequence = self.generation, self._sequence
        return name

    def confirm(self) -> None:
        self.lock.check()

    def add(self, name: str) -> NativeReader:
        """Take note of a checkpoint that was just committed. The reader returned is the caller's own."""
        reader = NativeReader(self.store.child(name))
        self.run_index.own.append(reader)
        assert reader.step is not None
        self._at_step[reader.step] = name
        self._free_names_up_to(reader.step)
        return NativeReader(reader.store, reader.listing)

    def has_checkpoint_at(self, step: int) -> bool:
        return step in self._at_step

    def score(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record, beside its manifest, metrics that came after a step's checkpoint."""
        reader = self._still_there(self._at_step.get(step))
        if reader is not None:
            self.lock.check()
            name = folders.late_metrics_name(max(reader.late_metrics_numbers(), default=0) + 1)
            reader.store.publish(name, msgspec.json.encode(metrics_as_text(metrics)))
            self._still_there(reader.name)

    def record_damage(self, name: str, cause: str | None) -> None:
        """With None, withdraw the record: the checkpoint has been read whole since."""
        folder = self.store.child(name)
        if cause is None:
            folder.delete(folders.DAMAGED)
        else:
            folder.publish(folders.DAMAGED, msgspec.json.encode({"cause": cause, "time": now()}))
        self._still_there(name)

    def prune(self, keep: Keep | Policy) -> list[RetentionDecision]:
        verdicts = judge(keep, [candidate(reader) for reader in self.run_index.own])
        to_delete = [verdict for verdict in verdicts if verdict.action != "keep"]
        for verdict in to_delete:
            if (reader := self._still_there(verdict.name)) is None:
                continue
            if reader.store.resolved().location != self.store.resolved().locate(reader.name):
                log.info("%s is a link to another place, so it is kept, and no longer counted.", reader.name)
                self.run_index.own.remove(reader)
                continue
            try:
                files = reader.manifest.contents.files
            except DamagedError as error:
                log.warning("%s It is kept, since only its manifest says which files are ours.", error)
                self.run_index.own.remove(reader)
                continue
            self.lock.check()
            if verdict.action == "thin":
                folders.strip(reader.store, (file.name for file in files if file.state))
                self._still_there(reader.name)
            else:
                marker = folders.Marker([file.name for file in files], reader.name, self.run, self.generation)
                folders.withdraw(reader.store, marker)
                self.run_index.own.remove(reader)
        return verdicts

    def _still_there(self, name: str | None) -> NativeReader | None:
        """Read one of our checkpoints afresh. People rename and replace them while a run goes on."""
        own = self.run_index.own
        index = next((index for index in reversed(range(len(own))) if own[index].name == name), None)
        if index is None:
            return None
        try:
            fresh = NativeReader(own[index].store)
            if fresh.summary == own[index].summary:
                own[index] = fresh
                return fresh
        except DamagedError as error:
            log.warning("%s It is kept, and no longer counted.", error)
        except NotFoundError:
            log.info("%s is gone from %s.", name, self.store.location)
        del own[index]
        return None

    def _sweep(self) -> None:
        for name, marker in list(self.run_index.unfinished.items()):
            self.lock.check()
            # An owner that lost a lease may still write here. Its marker stays, so that we never use that name.
            stale_writer_possible = not self.lock.fenced and bool(marker.files)
            folders.clear(self.store.child(name), marker, keep_marker=stale_writer_possible)
            if not stale_writer_possible:
                del self.run_index.unfinished[name]
            log.info("Cleared away %s, which was left unfinished.", name)
        for reader in self.run_index.own:
            if folders.MARKER in reader.listing.files:
                reader.store.delete(folders.MARKER)
            if reader.stripped and "state" in reader.listing.folders:
                files = NativeReader(reader.store, reader.listing).manifest.contents.files
                folders.strip(reader.store, (file.name for file in files if file.state))

    def _free_names_up_to(self, step: int) -> None:
        """Drop the markers that `_sweep` kept, once the run is past the steps that they name."""
        for name, marker in list(self.run_index.unfinished.items()):
            if (step_in_name(name) or 0) < step:
                self.lock.check()
                folder = self.store.child(name)
                if folders.read_marker(folder) == marker:
                    folders.clear(folder, marker)
                del self.run_index.unfinished[name]


def candidate(reader: NativeReader) -> Candidate:
    return Candidate(
        reader.name, reader.step or 0, reader.metrics, not reader.stripped, reader.summary.finite, bool(reader.damage)
    )


def prune(
    store: Store, keep: Keep, *, dry_run: bool = False, on_progress: ProgressCallback = no_progress
) -> list[RetentionDecision]:
    """Prune a run from outside. A verdict for each of its own checkpoints, oldest first."""
    run_index = scan_run(store)
    if not run_index.checkpoints and not run_index.unreadable:
        raise NotFoundError(f"{store.location} holds no checkpoint that restpoint wrote.")
    if dry_run or not run_index.own:
        damage = _prove(run_index.own, keep, on_progress)
        return judge(keep, [_with_damage(reader, damage) for reader in run_index.own])
    directory = RunDirectory(store)
    try:
        for name, cause in _prove(directory.run_index.own, keep, on_progress).items():
            directory.record_damage(name, cause)
        return directory.prune(keep)
    finally:
        directory.close()


def _with_damage(reader: NativeReader, damage: Mapping[str, str]) -> Candidate:
    return msgspec.structs.replace(candidate(reader), damaged=bool(reader.damage) or reader.name in damage)


def _prove(readers: Sequence[NativeReader], keep: Keep, on_progress: ProgressCallback) -> dict[str, str]:
    """Read, whole, the checkpoint that the run would go on from, before others are deleted on the strength of it."""
    damage: dict[str, str] = {}
    if all(verdict.action == "keep" for verdict in judge(keep, [candidate(reader) for reader in readers])):
        return damage
    for reader in reversed(readers):
        if reader.damage is None and not reader.stripped:
            try:
                reader.check_files()
                load_spans(
                    (span for blob in reader.files.values() for span in whole_file(blob)), on_progress=on_progress
                )
            except DamagedError as error:
                log.warning("%s", error)
                damage[reader.name] = str(error)
            else:
                if reader.summary.finite:
                    break
    return damage

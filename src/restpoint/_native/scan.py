"""What lies in a run's folder, and whose it is. Reads only."""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from restpoint._errors import CheckpointError, DamagedError, NotFoundError, StorageError
from restpoint._format.manifest import MANIFEST, SIZE_LIMIT
from restpoint._format.reader import Reader
from restpoint._log import log
from restpoint._native import folders
from restpoint._native.attempts import newest_first
from restpoint._native.reader import NativeReader
from restpoint._native.retention import Candidate, MetricDirection, best_first
from restpoint._stores import Store
from restpoint._threads import for_each

_NAME = re.compile(r"checkpoint-([0-9]+)(-[0-9]+)?")


def folder_name(step: int, attempt: int) -> str:
    return f"checkpoint-{step}" + (f"-{attempt}" if attempt > 1 else "")


def step_in_name(name: str) -> int | None:
    """The step, if this is a name that we give to checkpoints."""
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


@dataclass
class RunIndex:
    store: Store
    run: str | None
    """None until a Run has started here."""
    own: list[NativeReader] = field(default_factory=list)
    """This run's checkpoints, oldest first. Only these are ever deleted."""
    user_owned: list[NativeReader] = field(default_factory=list)
    """Renamed, copied in from another run, or saved outside any."""
    unreadable: dict[str, CheckpointError] = field(default_factory=dict)
    """Folders with a checkpoint's name whose manifest is damaged, foreign or of a newer format."""
    recorded_damaged: set[str] = field(default_factory=set)
    """Those of `unreadable` that a resume has already passed over."""
    unfinished: dict[str, folders.Marker] = field(default_factory=dict)
    """What a crash left of this run's saves and deletes."""
    unknown_dirs: list[str] = field(default_factory=list)
    """Other folders."""

    @property
    def managed(self) -> list[NativeReader]:
        """The checkpoints that this run saved, oldest first. Only these are ever deleted."""
        return self.own

    @property
    def checkpoints(self) -> list[NativeReader]:
        """Oldest first. Until the run has one of its own, those copied in under their own names stand in."""
        if self.own:
            return self.own
        copied = [
            reader
            for reader in self.user_owned
            if reader.kind == "checkpoint" and reader.summary.run and reader.name == reader.summary.folder
        ]
        latest = max(copied, key=lambda reader: reader.summary.time).summary.run if copied else None
        return sorted((reader for reader in copied if reader.summary.run == latest), key=lambda reader: reader.rank)

    def newest(self) -> NativeReader:
        """Passes over those that are on record as damaged. Raises if one that cannot be read may be newer."""
        good = [reader for reader in self.checkpoints if reader.damage is None]
        floor = (good[-1].step or 0) if good else 0
        for name, error in sorted(self.unreadable.items(), key=lambda item: -(step_in_name(item[0]) or 0)):
            if not good or (name not in self.recorded_damaged and (step_in_name(name) or 0) >= floor):
                raise type(error)(f"{error}\n{self.advice(good[-1] if good else None)}")
        if not good:
            if self.checkpoints:
                raise DamagedError(f"{self.checkpoints[-1].damage}\n{self.advice(None)}")
            raise NotFoundError(f"{self.store.location} holds no checkpoint.")
        for reader in self.checkpoints[self.checkpoints.index(good[-1]) + 1 :]:
            log.warning("%s Opening %s instead.", reader.damage, good[-1].name)
        return good[-1]

    def advice(self, next_newest: NativeReader | None) -> str:
        other = f"{next_newest.name} is the next newest. " if next_newest else ""
        return f"{other}To check the whole run: restpoint verify {self.store.location}"


def candidate(reader: NativeReader) -> Candidate:
    """Describe a checkpoint to the retention rules."""
    return Candidate(
        reader.name, reader.step or 0, reader.metrics, not reader.stripped, reader.summary.finite, bool(reader.damage)
    )


def rank_checkpoints(readers: Sequence[Reader], metric: str, direction: MetricDirection) -> list[Reader]:
    """Rank checkpoints of any format, given oldest first, as Keep does: the best by this metric comes first."""
    # Another tool's checkpoint never stands in for an earlier one, so each gets a step of its own.
    candidates = [
        msgspec.structs.replace(candidate(reader), name=str(index))
        if isinstance(reader, NativeReader) and reader.summary.run
        else Candidate(str(index), -1 - index, reader.metrics)
        for index, reader in enumerate(readers)
    ]
    return [readers[int(ranked.name)] for ranked in best_first(candidates, metric, direction)]


def scan_run(store: Store) -> RunIndex:
    start = next(newest_first(store), None)
    run_index = RunIndex(store, start.run if start else None)
    names = [name for name in store.list().folders if not name.startswith(".")]
    for_each(lambda name: _sort_in(run_index, name), names, threads=16 if store.remote else 1)
    run_index.own.sort(key=lambda reader: reader.rank)
    run_index.user_owned.sort(key=lambda reader: reader.name)
    run_index.unknown_dirs.sort()
    return run_index


def _sort_in(run_index: RunIndex, name: str) -> None:
    folder = run_index.store.child(name)
    ours_by_name = step_in_name(name) is not None
    if not ours_by_name and folder.size(MANIFEST) is None:  # Not listed: it may hold a million sample images.
        run_index.unknown_dirs.append(name)
        return
    listing = folder.list()
    marked = folders.MARKER in listing.files
    if MANIFEST in listing.files and not (marked and _is_torn(folder)):
        try:
            reader = NativeReader(folder, listing)
        except StorageError:
            raise
        except CheckpointError as error:
            if not ours_by_name:
                run_index.unknown_dirs.append(name)
            elif folder.size(MANIFEST) is not None:  # Else the run's owner has just deleted it.
                run_index.unreadable[name] = error
                if folders.DAMAGED in listing.files:
                    run_index.recorded_damaged.add(name)
            return
        summary = reader.summary
        is_own = (
            summary.kind == "checkpoint" and run_index.run and (summary.run, summary.folder) == (run_index.run, name)
        )
        (run_index.own if is_own else run_index.user_owned).append(reader)
        return
    marker = folders.read_marker(folder) if marked else folders.Marker([]) if folders.is_vacant(listing) else None
    if ours_by_name and marker and (not marker.files or (marker.run, marker.folder) == (run_index.run, name)):
        run_index.unfinished[name] = marker
    else:
        run_index.unknown_dirs.append(name)


def _is_torn(folder: Store) -> bool:
    """Where there is no rename, a kill can cut the manifest short. Its marker is then still there."""
    try:
        msgspec.json.decode(folder.read(MANIFEST, 0, SIZE_LIMIT).removeprefix(BOM_UTF8), type=msgspec.Raw)
    except NotFoundError:
        return True
    except (msgspec.DecodeError, RecursionError) as error:
        return "truncated" in str(error)
    return False

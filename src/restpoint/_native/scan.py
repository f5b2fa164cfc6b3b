"""Finds what lies in a run's folder, and whose it is. It only reads."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec

from restpoint._errors import (
    AccessDeniedError,
    BrokenLinkError,
    CheckpointError,
    DamagedError,
    NotFoundError,
    StorageError,
)
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import Reader
from restpoint._log import listed, log
from restpoint._native import folders, lineage
from restpoint._native.attempts import newest_first
from restpoint._native.reader import NativeReader
from restpoint._native.retention import Candidate, MetricDirection, best_first
from restpoint._stores import Store
from restpoint._threads import for_each

_NAME = re.compile(r"checkpoint-([0-9]+)(-[0-9]+)?")
_LOOKS = 5


def folder_name(step: int, number: int) -> str:
    """Name the folder of the Nth save at a step."""
    return f"checkpoint-{step}" + (f"-{number}" if number > 1 else "")


def step_in_name(name: str) -> int | None:
    """Give the step in a folder's name, or None if a run would not give a checkpoint that name."""
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


@dataclass
class RunIndex:
    """The folders of a run, sorted by what they hold and whose they are."""

    store: Store
    run: str | None
    """None until a Run has started here."""
    managed: list[NativeReader] = field(default_factory=list)
    """This run's checkpoints, oldest first. Only these are ever deleted."""
    user_owned: list[NativeReader] = field(default_factory=list)
    """Renamed, copied in from another run, or saved outside any."""
    unreadable: dict[str, CheckpointError] = field(default_factory=dict)
    """Folders with a checkpoint's name whose manifest is damaged, foreign or of a newer format."""
    recorded_damaged: set[str] = field(default_factory=set)
    """Those of `unreadable` that a resume has already passed over."""
    unreachable: dict[str, StorageError] = field(default_factory=dict)
    """Links with a checkpoint's name whose disk is absent, and such folders that this user may not read."""
    unfinished: dict[str, folders.Marker] = field(default_factory=dict)
    """What a crash left of this run's saves and deletes."""
    unknown_dirs: list[str] = field(default_factory=list)
    """Other folders."""

    @property
    def has_checkpoints(self) -> bool:
        """Whether anything here is or may be a checkpoint to resume from, so that a start from zero would be wrong."""
        return bool(self.checkpoints or self.unreadable or self.unreachable)

    @property
    def checkpoints(self) -> list[NativeReader]:
        """The run's sequence, oldest first: its own checkpoints, and the copied-in ones that go on from its newest."""
        return lineage.sequence(self.managed, self.user_owned)

    def resume_order(self) -> list[NativeReader]:
        """List the checkpoints to try, newest first: the sequence, and the copied-in ones that it descends from."""
        return lineage.with_ancestors(self.checkpoints, self.user_owned, self.store)[::-1]

    def require_reachable(self, step: int | None) -> None:
        """Raise if a checkpoint that cannot be reached may be newer than the one at `step`, and warn of older ones."""
        for name, error in sorted(self.unreachable.items(), key=lambda item: -(step_in_name(item[0]) or 0)):
            if step is None or (step_in_name(name) or 0) >= step:
                raise StorageError(f"{error} It may be the run's newest checkpoint, so no other is used in its place.")
            log.warning("%s It is older than step %d, and is passed over.", error, step)

    def newest(self) -> NativeReader:
        """Give the newest checkpoint that is not on record as damaged. Raise if an unreadable one may be newer."""
        readers = self.resume_order()[::-1]
        good = [reader for reader in readers if reader.damage is None]
        self.require_reachable(good[-1].step if good else None)
        floor = (good[-1].step or 0) if good else 0
        for name, error in sorted(self.unreadable.items(), key=lambda item: -(step_in_name(item[0]) or 0)):
            if not good or (name not in self.recorded_damaged and (step_in_name(name) or 0) >= floor):
                raise type(error)(f"{error}\n{self.advice(good[-1] if good else None)}")
        if not good:
            if self.checkpoints:
                raise DamagedError(f"{self.checkpoints[-1].damage}\n{self.advice(None)}")
            raise NotFoundError(f"{self.store.location} holds no checkpoint.")
        for reader in readers[readers.index(good[-1]) + 1 :]:
            log.warning("%s Opening %s instead.", reader.damage, good[-1].name)
        return good[-1]

    def advice(self, next_newest: NativeReader | None) -> str:
        """Say what the user can do about a checkpoint that cannot be opened."""
        other = f"{next_newest.name} is the next newest. " if next_newest else ""
        return f"{other}To check the whole run: restpoint verify {self.store.location}"


def cannot_resume(where: str, causes: list[str], caveat: str = "") -> DamagedError:
    """Make the error for a run that has checkpoints, none of which it can go on from."""
    return DamagedError(
        f"{where} has checkpoints, but can resume from none of them:\n"
        + "".join(f"  {cause}\n" for cause in causes[:20])
        + f"{caveat}Nothing was deleted. To check the whole run: restpoint verify {where}\n"
        + "To start from zero, use another location."
    )


def warn_of_later_steps(chosen: Reader, readers: Iterable[Reader]) -> None:
    """Warn of the checkpoints that are further on than the one that counts as a run's newest."""
    later = [reader for reader in readers if (reader.step or 0) > (chosen.step or 0) and not reader.damage]
    if later:
        later.sort(key=lambda reader: -(reader.step or 0))
        log.warning(
            "Using %s, at step %d, and passing over %s, up to step %d. Those were copied in or renamed, or the run has "
            "gone back from them. To use one, name it: as the checkpoint to open, or to resume from in a new location.",
            chosen.location,
            chosen.step or 0,
            listed(reader.name for reader in later),
            later[0].step,
        )


def candidate(reader: Reader) -> Candidate:
    """Describe a checkpoint to the retention rules."""
    summary = reader.summary
    return Candidate(
        reader.name,
        reader.step or 0,
        reader.metrics,
        full=not reader.stripped,
        finite=summary is None or summary.finite,
        damaged=bool(reader.damage),
        finite_optimizer=summary is None or summary.finite_optimizer,
    )


def rank_checkpoints(readers: Sequence[Reader], metric: str, direction: MetricDirection) -> list[Reader]:
    """Rank checkpoints of any format, given oldest first, as Keep does: the best by this metric comes first."""
    # Another tool's checkpoint never stands in for an earlier one, so each gets a step of its own.
    candidates = [
        msgspec.structs.replace(candidate(reader), name=str(index))
        if reader.summary and reader.summary.run
        else Candidate(str(index), -1 - index, reader.metrics)
        for index, reader in enumerate(readers)
    ]
    return [readers[int(ranked.name)] for ranked in best_first(candidates, metric, direction)]


def scan_run(store: Store) -> RunIndex:
    """Read the manifests and markers of a run's folders."""
    attempt = next(newest_first(store), None)
    run_index = RunIndex(store, attempt.run if attempt else None)
    settled: set[str] = set()
    in_doubt: set[str] = set()
    # A live run may commit one folder just after we looked at it, and prune another just before. So look again.
    for _ in range(_LOOKS):
        run_index.unfinished.clear()
        run_index.unknown_dirs = [name for name in run_index.unknown_dirs if name not in in_doubt]
        listing, known = store.list(), len(run_index.managed)
        names = [name for name in (*listing.folders, *listing.broken_links) if name[0] != "." and name not in settled]
        for_each(partial(_sort_in, run_index), names, threads=16 if store.remote else 1)
        settled |= {name for name in names if step_in_name(name) is None}
        settled |= {reader.name for reader in (*run_index.managed, *run_index.user_owned)}
        settled |= {*run_index.unreadable, *run_index.unreachable}
        earlier, in_doubt = in_doubt, set(names) - settled
        if not (run_index.run and in_doubt) or in_doubt == earlier or (earlier and len(run_index.managed) > known):
            break
    run_index.managed.sort(key=lambda reader: reader.order_key)
    run_index.user_owned.sort(key=lambda reader: reader.name)
    run_index.unknown_dirs.sort()
    return run_index


def _sort_in(run_index: RunIndex, name: str) -> None:
    """File one folder or link in the index. One that cannot be entered matters only if it has a checkpoint's name."""
    try:
        _sort_by_content(run_index, name)
    except (AccessDeniedError, BrokenLinkError) as error:
        if step_in_name(name) is not None:
            run_index.unreachable[name] = error


def _sort_by_content(run_index: RunIndex, name: str) -> None:
    folder = run_index.store.child(name)
    folder.require_reachable()
    ours_by_name = step_in_name(name) is not None
    if not ours_by_name and folder.size(MANIFEST) is None:  # Not listed: it may hold a million sample images.
        run_index.unknown_dirs.append(name)
        return
    found = folders.occupancy_of(folder)
    listing = found.listing
    if found.manifest == MANIFEST:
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
        is_managed = (
            summary.kind == "checkpoint" and run_index.run and (summary.run, summary.folder) == (run_index.run, name)
        )
        (run_index.managed if is_managed else run_index.user_owned).append(reader)
        return
    folder.require_reachable(MANIFEST)
    if found.is_empty and folder.resolved().location != run_index.store.resolved().locate(name):
        raise BrokenLinkError(
            f"{folder.location} is a link to {folder.resolved().location}, which is empty. Mount its disk or, if that "
            "is gone for good, remove the link."
        )
    if ours_by_name and (marker := leftover_of(found, run_index.run, name)):
        run_index.unfinished[name] = marker
    else:
        run_index.unknown_dirs.append(name)


def leftover_of(found: folders.Occupancy, run: str | None, name: str) -> folders.Marker | None:
    """Give the marker by which a run may clear away one of its folders, or None if that folder is not its leftover."""
    if found.marker is None:
        return folders.Marker([]) if found.is_empty else None
    is_torn = found.marker.owner is None and not found.has_lock_files
    return found.marker if is_torn or found.marker.belongs_to(run, name) else None

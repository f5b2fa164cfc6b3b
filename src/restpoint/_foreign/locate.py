"""Turns what a user typed into readers: a run, a checkpoint, any file inside one, or a model on the Hub."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from restpoint._errors import CheckpointError, DamagedError, GoneError, NotFoundError
from restpoint._foreign.base import ForeignReader
from restpoint._foreign.detect import (
    could_be_checkpoint,
    file_reader,
    folder_format,
    is_ours,
    latest_files,
    open_part,
    pointed_at,
    require_own_target,
)
from restpoint._foreign.enclosing import foreign_around, if_it_holds, ours_around, ours_in
from restpoint._foreign.folder import Folder, is_numbered
from restpoint._foreign.found import Found as Found
from restpoint._foreign.found import Step as Step
from restpoint._foreign.nested import nested_run
from restpoint._foreign.runs import ForeignRun, scan_foreign
from restpoint._format.reader import Depth, Reader
from restpoint._log import log
from restpoint._native.attempts import HOME
from restpoint._native.metrics import METRICS
from restpoint._native.scan import RunIndex, scan_run
from restpoint._stores import HubStore, Location, source_at, store_at

_T = TypeVar("_T")
_TRIES = 5


def open_reader(location: Location, *, step: Step = None) -> Reader:
    """Open the checkpoint at a location, or the one that `step` picks in a run."""

    def attempt() -> Reader:
        reader = find(location).pick(step)
        reader.integrity(Depth.HEADERS)
        return reader

    return moving_on(attempt, location, step=step)


def moving_on(work: Callable[[], _T], *locations: Location, step: Step = None) -> _T:
    """Do work that opens checkpoints at these locations. If a live run prunes one meanwhile, begin again.

    That is only for a checkpoint that the run was left to choose. One that was named, by path or step, is just gone.
    """
    tries = 0
    while True:
        try:
            return work()
        except GoneError as error:
            named = (f"{store_at(location).location}/" for location in locations)
            if isinstance(step, int) or any(path.startswith(f"{error.location}/") for path in named):
                raise
            if (tries := tries + 1) == _TRIES:
                error.args = (f"{error} That happened {tries} times in a row. Let the run keep more checkpoints.",)
                raise
            log.info("%s Moving on to a newer checkpoint.", error)


def list_readers(location: Location) -> list[Reader]:
    """Open the checkpoints of a run, oldest first, and warn of those that cannot be opened."""
    found = find(location)
    for error in found.unreadable.values():
        log.warning("%s", error)
    return found.checkpoints


def find(location: Location) -> Found:
    """Find out what lies at a location."""
    folder = Folder(source_at(location))
    parent, name = folder.store.split()
    listing = folder.list()
    if not (listing.files or listing.folders) and name and parent.size(name) is not None:
        return _at_file(Folder(parent, named=name), name)
    return _at_folder(folder)


def _at_file(folder: Folder, key: str) -> Found:
    """Find the run or the checkpoint that a file belongs to, or else open the file alone."""
    reader: Reader | None
    if reader := ours_around(folder.store, key):
        return Found.single(reader)
    if key in (METRICS, *(file.key for file in latest_files())) and not folder.starts_like_tensors(key):
        return find(folder.store)
    if target := pointed_at(folder, key):
        require_own_target(folder, key)
        return find(folder.store.child(target))
    kind = None if is_ours(folder) else folder_format(folder)
    if reader := open_part(folder, key) or foreign_around(folder.store, key):
        return Found.single(reader)
    if not could_be_checkpoint(folder, key):  # A config or the like stands for its folder.
        reader = kind(folder) if kind else ours_in(folder)
    elif kind:
        with suppress(DamagedError):  # The file that was named may be intact, and is then opened alone.
            reader = if_it_holds(kind(folder), key)
    return Found.single(reader or file_reader(folder, key))


def _at_folder(folder: Folder) -> Found:
    """Take a folder as a checkpoint, as a part of one, or else as a run."""
    reader: Reader | None
    if reader := ours_in(folder) or ours_around(folder.store, ""):
        return Found.single(reader)
    kind = folder_format(folder)
    if reader := foreign_around(folder.store, "", nesting_only=kind is not None):
        return Found.single(reader)
    if kind and not (kind.traits.may_head_a_run and _holds_a_run(folder, kind)):
        return Found.single(kind(folder))
    return _as_run(folder, kind)


def _holds_a_run(folder: Folder, kind: type[ForeignReader]) -> bool:
    """Tell whether a model's folder is a run too, since the Trainer leaves its final model at the top of its run."""
    names = [name for name in folder.list().folders if not kind.owns_subfolder(name)]
    # On the Hub, the model at the top is what was published.
    return HOME in names or (any(map(is_numbered, names)) and not isinstance(folder.store, HubStore))


def _as_run(folder: Folder, top_format: type[ForeignReader] | None) -> Found:
    """List a folder of checkpoints. The sequence is ours if we have one there, and otherwise the other tool's."""
    index = scan_run(folder.store)
    has_sequence = index.has_checkpoints
    has_started = has_sequence or bool(index.run)
    foreign = ForeignRun()
    if index.unknown_dirs or not has_started:
        foreign = scan_foreign(folder, numbered_only=has_started)
    in_sequence = set(index.checkpoints)
    aside: list[Reader] = [reader for reader in index.user_owned if reader not in in_sequence]
    aside += foreign.others.values()
    if top_format:
        with suppress(DamagedError):  # It is no member of the run, and opening its file gives the error.
            aside.append(top_format(folder))
    if has_sequence:
        return _our_run(index, [*foreign.checkpoints.values(), *aside])
    if nested := nested_run(folder, foreign):
        aside += set(nested.user_owned).difference(nested.checkpoints)
        return _our_run(nested, [*foreign.checkpoints.values(), *sorted(aside, key=lambda reader: reader.location)])
    if has_started:
        return _run_taken_over(index, foreign, aside)
    return _without_our_run(folder, index, foreign, aside)


def _our_run(index: RunIndex, aside: list[Reader]) -> Found:
    """Describe a run that has checkpoints of ours. Any other tool's are outside its sequence."""
    checkpoints: list[Reader] = [*index.checkpoints]
    unreadable: dict[str, CheckpointError] = {**index.unreadable, **index.unreachable}
    return Found(index.store.location, True, checkpoints, aside, unreadable, [*index.unfinished], index)


def _run_taken_over(index: RunIndex, foreign: ForeignRun, aside: list[Reader]) -> Found:
    """Describe a run of ours that has saved nothing yet, whose sequence is still the other tool's."""
    # Weights with no step may be a checkpoint of ours that has lost its manifest, so they must not pass for the newest.
    sequence = [reader for reader in foreign.checkpoints.values() if reader.step is not None]
    others = [*aside, *(reader for reader in foreign.checkpoints.values() if reader.step is None)]
    location = index.store.location
    return Found(location, True, sequence, others, foreign.unreadable, [*index.unfinished], index, foreign.ordered)


def _without_our_run(folder: Folder, index: RunIndex, foreign: ForeignRun, aside: list[Reader]) -> Found:
    """Describe another tool's run, checkpoints that merely lie side by side, or a folder around a single one."""
    location = folder.store.location
    sequence, ordered = [*foreign.checkpoints.values()], foreign.ordered
    if not sequence and not foreign.unreadable:  # Such as the folders that `save` wrote.
        ordered = all(reader.step is not None for reader in aside)
        sequence, aside = sorted(aside, key=lambda reader: reader.step or 0), []
        if not sequence:
            has_config = " It has a config.json, but no file of weights." if folder.has("config.json") else ""
            raise NotFoundError(f"{location} holds no checkpoint.{has_config}")
    if len(sequence) == 1 and not (aside or foreign.unreadable or any(map(is_numbered, foreign.checkpoints))):
        return Found.single(sequence[0])
    return Found(location, True, sequence, aside, foreign.unreadable, [*index.unfinished], ordered=ordered)

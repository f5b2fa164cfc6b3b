"""From what a user typed to a reader: a run, a checkpoint, any file inside one, or a model on the Hub."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from restpoint._errors import CheckpointError, DamagedError, NotFoundError, StorageError
from restpoint._foreign.base import Folder, ForeignReader
from restpoint._foreign.detect import file_reader, folder_format, names_weights, pointed_at
from restpoint._foreign.formats.cosmos import LATEST
from restpoint._foreign.formats.models import ModelReader
from restpoint._foreign.runs import ForeignRun, is_numbered, scan_foreign
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import Reader, StoredEntry
from restpoint._log import listed, log
from restpoint._native.attempts import HOME
from restpoint._native.folders import MARKER
from restpoint._native.metrics import METRICS
from restpoint._native.reader import NativeReader
from restpoint._native.scan import RunIndex, scan_run
from restpoint._stores import HubStore, Location, Store, join, source_at

_R = TypeVar("_R", bound=Reader)
Step = int | str | None
_OURS = (MANIFEST, MARKER)
_CONTINUABLE = ("accelerate", "trainer", "ace-step")
_LEVELS = 3
"""How deep in a checkpoint a file can lie."""


@dataclass
class Found:
    """What lies at a location."""

    location: str
    is_run: bool
    checkpoints: list[Reader]
    """Oldest first. Just the one, if this is no run."""
    others: list[Reader] = field(default_factory=list)
    """Outside the run's sequence: renamed, copied in, a final model, or left by the tool that the run came from."""
    unreadable: dict[str, CheckpointError] = field(default_factory=dict)
    unfinished: list[str] = field(default_factory=list)
    run_index: RunIndex | None = None
    """For a run of ours."""
    ordered: bool = True
    """Whether anything says which checkpoint is the newest."""

    def pick(self, step: Step = None) -> Reader:
        if step is None or step == "latest":
            return self._newest()
        if isinstance(step, int) and not isinstance(step, bool):
            return self._at(step)
        if isinstance(step, str) and (rule := re.fullmatch(r"(lowest|highest):(.+)", step)):
            return self._best(rule[2], 1 if rule[1] == "lowest" else -1)
        raise ValueError(f'step is a number, "latest", "lowest:METRIC" or "highest:METRIC", not {step!r}.')

    def _newest(self) -> Reader:
        if not self.is_run:
            return self.checkpoints[0]
        if self.run_index and (self.run_index.checkpoints or self.run_index.unreadable):
            return self.run_index.newest()
        if not self.ordered:
            names = listed(map(name_of, self.checkpoints), 20)
            raise NotFoundError(f"Nothing says which checkpoint in {self.location} is the newest. Name one: {names}.")
        errors = list(self.unreadable.values())
        for reader in reversed(self.checkpoints):
            try:
                reader.check_files()
            except DamagedError as error:
                errors.append(error)
                continue
            for passed in errors:
                log.warning("%s Opening %s.", passed, name_of(reader))
            if aside := [other.location for other in self.others if other.step is None]:
                log.info(
                    "Opening %s, the newest with a step, and not the weights in %s.", name_of(reader), listed(aside)
                )
            return reader
        if errors:
            raise errors[-1]
        aside_text = f" Name one of: {listed(other.location for other in self.others)}." if self.others else ""
        raise NotFoundError(f"{self.location} holds no finished checkpoint.{aside_text}")

    def _at(self, step: int) -> Reader:
        for readers in (self.checkpoints, self.others):
            if matches := [reader for reader in readers if reader.step == step]:
                return ([reader for reader in matches if not _is_marked(reader)] or matches)[-1]
        for name, error in self.unreadable.items():
            if re.search(rf"(^|/)(checkpoint-|iter_0*){step}(-\d+)?$", name):
                raise error
        steps = sorted({reader.step for reader in self.checkpoints if reader.step is not None})
        there = f"It has step{'s' * (len(steps) > 1)} {listed(steps, 20)}." if steps else "It records no step."
        raise NotFoundError(f"{self.location} has no checkpoint of step {step}. {there}")

    def _best(self, metric: str, sign: int) -> Reader:
        readers = [reader for reader in self.checkpoints if not _is_marked(reader)]
        scored = [reader for reader in readers if not math.isnan(reader.metrics.get(metric, math.nan))]
        if not scored:
            seen = listed(sorted({name for reader in readers for name in reader.metrics}), 20) or "none"
            raise NotFoundError(f"No checkpoint in {self.location} has a value for {metric!r}. Metrics seen: {seen}.")
        return min(reversed(scored), key=lambda reader: sign * reader.metrics[metric])


def open_reader(location: Location, *, step: Step = None) -> Reader:
    reader = find(location).pick(step)
    if not reader.native:
        reader.weight_sets()  # A broken header should fail here, as a broken manifest does.
    return reader


def list_readers(location: Location) -> list[Reader]:
    found = find(location)
    for error in found.unreadable.values():
        log.warning("%s", error)
    return found.checkpoints


def name_of(reader: Reader) -> str:
    return reader.location.rstrip("/").rpartition("/")[2]


def find(location: Location) -> Found:
    store = source_at(location)
    parent, name = store.split()
    folder = Folder(store)
    listing = folder.list()
    if not (listing.files or listing.folders) and name and parent.size(name) is not None:
        return _at_file(parent, name)
    reader: Reader | None
    if reader := _ours(store, folder) or _ours_around(store, ""):
        return _single(reader)
    kind = folder_format(folder)
    if reader := _foreign_around(store, "", only=("cosmos", "ace-step") if kind else None):
        return _single(reader)
    # The Trainer leaves its final model at the top of its run. On the Hub, that model is what was published.
    has_numbered = any(is_numbered(name) for name in listing.folders) and not isinstance(store, HubStore)
    if kind and not (kind.may_head_a_run and (has_numbered or HOME in listing.folders)):
        return _single(kind(folder))
    return _run(store, folder, kind)


def continuable(store: Store) -> list[Reader]:
    """The other tools' checkpoints from which a Run that has none of its own may go on, oldest first.

    Raises if there are checkpoints but none can be continued. Mere weights, such as a base model, are not in the way.
    """
    folder = Folder(store)
    run = scan_foreign(store, ours=_OURS, listing=folder.list())
    readers = [*run.others.values(), *run.checkpoints.values()]
    kind = folder_format(folder)
    if kind and kind is not ModelReader and not run.checkpoints:
        raise CheckpointError(
            f"{store.location} is itself a {kind.kind} checkpoint, and a run needs a folder of checkpoints. Nothing "
            "was changed. Give the Run another location, and this one as resume_from= or init=."
        )
    broken = [error for name, error in run.unreadable.items() if is_numbered(name) or name.endswith(".ckpt")]
    trained = [r for r in readers if is_numbered(name_of(r)) or r.step is not None or _has_optimizer(r)]
    sequence = [reader for reader in run.checkpoints.values() if reader in trained]
    usable = [reader for reader in sequence if reader.kind in _CONTINUABLE and reader.step is not None]
    if usable and len(usable) == len(sequence):
        for error in broken:
            log.warning("%s It is left as it is.", error)
        return usable
    if not trained and not broken:
        return []
    advice = "A Run never starts from zero beside another tool's checkpoints, and nothing was changed."
    if not trained:
        causes = "\n".join(map(str, broken[-6:]))
        raise DamagedError(f"{store.location} holds no whole checkpoint.\n{causes}\n{advice} Use another location.")
    obstacle = next((reader for reader in reversed(sequence) if reader not in usable), trained[-1])
    option = "init" if obstacle.step is None else "resume_from"
    why = "does not record its step" if obstacle.step is None else f"is a {obstacle.kind} checkpoint"
    raise CheckpointError(
        f"Cannot continue in {store.location}: {name_of(obstacle)} {why}. {advice} Give the Run another location, "
        f"and {option}={obstacle.location!r}."
    )


def _has_optimizer(reader: Reader) -> bool:
    with suppress(DamagedError):
        return any(entry.role == "optimizer" for entry in reader.entries.values())
    return False


def _is_marked(reader: Reader) -> bool:
    return isinstance(reader, NativeReader) and reader.damage is not None


def _single(reader: Reader) -> Found:
    return Found(reader.location, False, [reader])


def _run(store: Store, folder: Folder, kind: type[ForeignReader] | None) -> Found:
    run_index = scan_run(store)
    ours = bool(run_index.run or run_index.checkpoints or run_index.unreadable)
    foreign = ForeignRun()
    if run_index.unknown_dirs or not ours:
        foreign = scan_foreign(store, ours=_OURS, listing=folder.list(), numbered_only=ours)
    others: list[Reader] = [reader for reader in run_index.user_owned if reader not in run_index.checkpoints]
    others += foreign.others.values()
    if kind:
        with suppress(DamagedError):  # It is no member of the run; opening its file gives the error.
            others.append(kind(folder))
    found = Found(
        store.location, True, [*run_index.checkpoints], others, dict(run_index.unreadable), [*run_index.unfinished]
    )
    found.run_index = run_index if ours else None
    if run_index.checkpoints or run_index.unreadable:
        found.others[:0] = foreign.checkpoints.values()
        return found
    found.checkpoints, found.unreadable = [*foreign.checkpoints.values()], foreign.unreadable
    if ours:  # Mere weights here may be a checkpoint of ours that has lost its manifest.
        found.others += [reader for reader in found.checkpoints if reader.step is None]
        found.checkpoints = [reader for reader in found.checkpoints if reader.step is not None]
    found.ordered = foreign.ordered
    if (
        ours
        or found.unreadable
        or (found.checkpoints and not found.others and any(map(is_numbered, foreign.checkpoints)))
    ):
        return found
    if not found.checkpoints:  # Such as what `save` wrote, side by side.
        found.checkpoints, found.others = sorted(others, key=lambda reader: reader.step or 0), []
        found.ordered = all(reader.step is not None for reader in others)
    if not found.checkpoints:
        has_config = " It has a config.json, but no file of weights." if folder.has("config.json") else ""
        raise NotFoundError(f"{store.location} holds no checkpoint.{has_config}")
    is_lone = len(found.checkpoints) == 1 and not found.others
    return _single(found.checkpoints[0]) if is_lone else found


def _at_file(store: Store, key: str) -> Found:
    folder = Folder(store)
    reader: Reader | None
    if reader := _ours_around(store, key, including_self=True):
        return _single(reader)
    if key in (METRICS, LATEST):
        return find(store)
    if target := pointed_at(folder, key):
        return find(store.child(target))
    kind = None if any(map(folder.has, _OURS)) else folder_format(folder)
    reader = _foreign_around(store, key, only=None)
    if not names_weights(folder, key):
        return _single(reader or (kind(folder) if kind else _ours(store, folder) or file_reader(store, key)))
    if reader is None and kind:
        with suppress(DamagedError):  # The file that was named may be whole, and is opened alone.
            reader = _if_it_holds(kind(folder), key)
    return _single(reader or file_reader(store, key))


def _ours(store: Store, folder: Folder) -> NativeReader | None:
    if folder.has(MANIFEST):
        return NativeReader(store, folder.list())
    if folder.has(MARKER):
        raise _unfinished(store)
    if "state" in folder.list().folders and store.size("state/values.json") is not None:
        raise DamagedError(
            f"{store.location} was written by restpoint, but its {MANIFEST} is missing, so nothing in it can be "
            "checked. If it was copied here, copy it again. To read a file unchecked, name that file."
        )
    return None


def _unfinished(store: Store) -> NotFoundError:
    return NotFoundError(f"{store.location} is not a checkpoint: its save did not finish, or it is being deleted.")


def _ours_around(store: Store, key: str, *, including_self: bool = False) -> NativeReader | None:
    """Our checkpoint that lists this file, or a file in this folder."""
    for level in range(_LEVELS + 1):
        if level or including_self:
            try:
                manifest, marker = (store.size(name) is not None for name in _OURS)
            except StorageError:
                if not level:
                    raise
                return None  # Access may end at the folder that was named.
            if manifest:
                return _if_it_holds(NativeReader(store), key)
            if marker:
                raise _unfinished(store)
        store, name = store.split()
        if not name:
            break
        key = join(name, key)
    return None


def _foreign_around(store: Store, key: str, *, only: tuple[str, ...] | None) -> Reader | None:
    """The checkpoint of which this folder is a part: a pipeline's component, or one of Cosmos's DCPs."""
    parent, name = store.split()
    with suppress(StorageError, DamagedError):  # What was named is then opened alone.
        folder = Folder(parent)
        kind = folder_format(folder) if name and not is_numbered(name) else None
        if kind and kind is not ModelReader and (only is None or kind.kind in only) and not any(map(folder.has, _OURS)):
            return _if_it_holds(kind(folder), join(name, key))
    return None


def _if_it_holds(reader: _R, path: str) -> _R | None:
    """Where the path is that of one set of weights, that set becomes the default."""
    files = reader.files
    if path not in files and not any(key.startswith(f"{path}/") for key in files):
        return None
    sets = reader.weight_sets()
    if len(sets) > 1:
        homes = [name for name, entry in sets.items() if entry.folder and f"{path}/".startswith(f"{entry.folder}/")]
        if not homes and path.endswith((".safetensors", ".bin")) and not reader.native:
            homes = [name for name, entry in sets.items() if _lies_in(entry, path)]
        if len(homes) == 1:
            reader.default_set = homes[0]
    return reader


def _lies_in(entry: StoredEntry, key: str) -> bool:
    return any(chunk.blob.key == key for tensor in entry.tensors.values() for chunk in tensor.chunks[:1])

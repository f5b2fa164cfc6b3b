"""The order of writes and deletes in one checkpoint's or export's folder. Every writer follows it.

It follows from the invariants in docs/guarantees.md:

- Only restpoint's own files are deleted, under the lock (4). So a writer locks the folder, sees that it is free, and
  writes a **marker** that lists its files before it writes any of them. Whoever comes after a crash deletes those.
- Other libraries know nothing of the manifest (1). So the **data** comes before the **indexes and configs** that make
  them load a folder, and is durable before a config appears.
- A checkpoint exists exactly when its manifest does (1). So the **manifest** comes once all else is durable, and only
  if the lock and the marker are still this writer's.
- A crash must never leave files with neither manifest nor marker, since those count as the user's (4). So the
  **marker is removed** last.
- A committed file is never rewritten (2). So stripping is recorded in a new file, before the state is deleted.

A delete takes the same steps backwards: marker, manifest, configs, data, and the marker again. At any point, a crash
leaves either a manifest over whole data, or a marker that lets the next writer clear the rest away.
"""

import itertools
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from enum import IntEnum

import msgspec

from restpoint._errors import BusyError, CheckpointError, DiskFullError, StorageError
from restpoint._format.manifest import MANIFEST, recorded_sizes
from restpoint._log import log
from restpoint._native.folders import (
    MANIFESTS,
    MARKER,
    STRIPPED,
    STRIPPED_CONTENT,
    Marker,
    WriterKind,
    is_note,
    occupancy_of,
    read_marker,
)
from restpoint._native.locks import FolderLock
from restpoint._stores import Store, folders_of
from restpoint._threads import for_each

_CONFIGS = ("config.json", "adapter_config.json", "model_index.json")


class _WritePhase(IntEnum):
    DATA = 0
    INDEX = 1
    INNER_CONFIG = 2
    TOP_CONFIG = 3


def _phase_of(key: str) -> _WritePhase:
    if key.rpartition("/")[2] in _CONFIGS:
        return _WritePhase.INNER_CONFIG if "/" in key else _WritePhase.TOP_CONFIG
    return _WritePhase.INDEX if key.endswith(".index.json") else _WritePhase.DATA


def in_write_order(keys: Iterable[str]) -> list[str]:
    """Sort keys so that what makes a library load a folder comes last. The rest keep their order."""
    return sorted(keys, key=_phase_of)


class FolderTransaction:
    """Fills one folder so that it holds a whole checkpoint or export, or one that is marked as unfinished.

    Under a FolderLock, call `begin`, write the files into `store`, and then `commit` or `abort`. A writer that does
    neither leaves its files for the next one of its kind.
    """

    def __init__(self, store: Store, lock: FolderLock, marker: Marker) -> None:
        self.store = store
        """Where the files go."""
        self.lock = lock
        self.marker = marker
        self._location = store.location
        self._undecided = False

    def begin(self, *, reuse: bool = False) -> None:
        """Mark a folder that the caller has found free, and clear away what an earlier writer left unfinished.

        With `reuse`, the files that this writer is about to write stay, for it to check and keep.
        """
        found = occupancy_of(self.store)
        if found.manifest or (found.marker and found.marker.owner not in (self.marker.owner, None)):
            raise self._taken_over()
        if found.marker:
            _delete_contents(self.store, set(found.marker.files) - set(self.marker.files if reuse else ()))
        if not self._mark(replace=found.marker is not None):
            raise self._taken_over()

    def begin_if_empty(self) -> bool:
        """Mark the folder only if it holds nothing at all, and tell whether it did. A run then takes another name."""
        return occupancy_of(self.store).is_empty and self._mark(replace=False)

    def write_files(
        self,
        keys: Iterable[str],
        write: Callable[[str], object],
        *,
        threads: int = 1,
        before_configs: Callable[[], object] = lambda: None,
    ) -> None:
        """Call `write` for each key: first the data, then the indexes, and then the configs, the folder's own last.

        `before_configs` is the last chance to fail while no library would load the folder.
        """

        def checked(key: str) -> None:
            self.lock.check()
            write(key)

        phases = {phase: list(group) for phase, group in itertools.groupby(in_write_order(keys), _phase_of)}
        for phase in _WritePhase:
            if phase is _WritePhase.INNER_CONFIG:
                before_configs()
                if max(phases, default=_WritePhase.DATA) >= phase:
                    self._sync()
            for_each(checked, phases.get(phase, []), threads=threads)

    def commit(self, manifest: bytes | None, name: str = MANIFEST, *, read_back: bool = False) -> None:
        """Make the folder whole and durable. Another tool's checkpoint has no manifest, and only loses its marker."""
        self._sync()
        self.lock.check()
        # Where locks do not reach other hosts, or someone has deleted the folder, only the marker shows it.
        if read_marker(self.store) != self.marker:
            raise self._taken_over()
        self._require_files(manifest)
        self._undecided = False  # A publish that reports a failure may yet have worked, so nothing is deleted now.
        if manifest is not None:
            self._publish(name, manifest, read_back=read_back)
        self.store.delete(MARKER)
        if self.marker.owner is not WriterKind.RUN:  # A run's next start removes a marker that a power cut brings back.
            self.store.sync([""])

    def abort(self) -> None:
        """Delete what was written, unless the commit has begun. It only logs a failure, so as to hide no other."""
        try:
            self._discard()
        except CheckpointError as error:
            log.warning("%s is left unfinished, for the next try to clear away: %s", self.store.location, error)

    def _discard(self) -> None:
        if self._undecided:
            self._undecided = False
            self.lock.check()
            if read_marker(self.store) == self.marker:
                clear(self.store, self.marker)

    def _mark(self, *, replace: bool) -> bool:
        self.lock.check()
        self._undecided = True
        if not self.store.publish(MARKER, msgspec.json.encode(self.marker), replace=replace):
            self._undecided = False
        elif self.store.size(MANIFEST) is not None:  # Another writer came and finished since the folder was listed.
            self._undecided = False
            self.store.delete(MARKER)
        return self._undecided

    def _require_files(self, manifest: bytes | None) -> None:
        """Raise if a file has gone or shrunk since it was written, as a clean-up script or another job can cause."""
        sizes = {} if manifest is None else recorded_sizes(manifest)
        walked = self.store.walk() if self.store.remote else {}
        for key in self.marker.files:
            if manifest is None or key in sizes:
                found = walked[key] if key in walked else self.store.size(key)
                if found is None or found != sizes.get(key, found):
                    raise StorageError(
                        f"{self.store.locate(key)} was deleted or changed by something else before its commit, so "
                        "nothing was committed there."
                    )

    def _publish(self, name: str, manifest: bytes, *, read_back: bool) -> None:
        self.store.publish(name, manifest, replace=True)
        if read_back and self.store.read(name) != manifest:
            self.store.delete(name)
            raise StorageError(f"{self.store.locate(name)} reads back other than it was written, so it was removed.")

    def _sync(self) -> None:
        self.store.sync([*folders_of(self.marker.files), ""])

    def _taken_over(self) -> BusyError:
        return BusyError(
            f"{self._location} was taken over or removed by another process, so nothing was committed there. "
            "Stop that process, or use another location."
        )


def announce(folder: Store, marker: Marker) -> bool:
    """Mark a committed checkpoint that is about to be deleted or stripped. The marker lists its files.

    `clear` then deletes it. Until that, removing the marker takes the announcement back. On a full disk the marker
    is left empty, and this returns False: `mark_by_renaming` must then come before `clear`.
    """
    try:
        folder.publish(MARKER, msgspec.json.encode(marker), replace=True)
    except DiskFullError as error:
        log.warning("%s Pruning goes on, to make room.", error)
        with suppress(DiskFullError):  # Then no pin or hold, for which the marker is meant, can be written either.
            folder.publish(MARKER, b"", replace=True)
        return False
    return True


def mark_by_renaming(folder: Store) -> None:
    """Turn a checkpoint's manifest into its marker, which takes no room. `read_marker` finds the files in it."""
    if not folder.rename(MANIFEST, MARKER):
        raise DiskFullError(
            f"Could not delete {folder.location}: the disk is full, and its mount cannot rename. Free a few "
            "kilobytes, and try again."
        )


def clear(folder: Store, marker: Marker, *, keep_marker: bool = False) -> None:
    """Delete what a marker lists, and then the marker. Anything else in the folder is the user's, and stays."""
    _delete_contents(folder, marker.files)
    if not keep_marker:
        folder.delete(MARKER)
        folder.remove_folder("")


def strip(folder: Store, state_files: Collection[str]) -> None:
    """Record that a checkpoint's training state is gone, and then delete that state."""
    publish_note(folder, STRIPPED, STRIPPED_CONTENT)
    _delete_files(folder, state_files)


def publish_note(folder: Store, name: str, content: bytes) -> None:
    """Write a file that says by its name what has happened to a checkpoint. On a full disk it is left empty."""
    try:
        folder.publish(name, content)
    except DiskFullError as error:
        folder.publish(name, b"")
        log.warning("%s It is left empty, which says the same.", error)


def _delete_contents(folder: Store, keys: Collection[str]) -> None:
    """Delete the manifest, then the configs, and then the other keys and the notes, each durably before the next."""
    present = folder.list().files
    if manifests := [name for name in MANIFESTS if name in present]:
        _delete_files(folder, manifests)
    backwards = in_write_order(sorted(keys))[::-1]
    configs = [key for key in backwards if _phase_of(key) >= _WritePhase.INNER_CONFIG]
    if configs:
        _delete_files(folder, configs)
    _delete_files(folder, [*backwards[len(configs) :], *filter(is_note, present)])


def _delete_files(folder: Store, keys: Collection[str]) -> None:
    for_each(folder.delete, list(keys), threads=16 if folder.remote else 1)
    inner = folders_of(keys)
    for name in inner:
        folder.remove_folder(name)
    folder.sync([*inner, ""])

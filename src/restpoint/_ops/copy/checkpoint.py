"""One checkpoint's copy, in the order of a save: a marker, the data, and then the manifest."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from restpoint._errors import CheckpointError, DamagedError, NotFoundError
from restpoint._foreign.locate import name_of
from restpoint._format.blobs import Blob
from restpoint._format.manifest import MANIFEST, read_manifest
from restpoint._format.reader import Reader
from restpoint._log import ProgressCallback, listed
from restpoint._native import folders
from restpoint._native.reader import NativeReader
from restpoint._ops.copy.files import copy_file, holds_same
from restpoint._stores import Store, WriterLock, folders_of

LOCK = ".restpoint-copy.lock"
_COPYING = "copy"
"""In a marker, in place of a run's id: no run sweeps such a folder away, and a copy takes over no other."""


def files_to_copy(reader: Reader, *, weights_only: bool) -> dict[str, Blob]:
    """Weights come before the small files that make a folder load."""
    state = _state_files(reader) if weights_only else set()
    keys = sorted(reader.files, key=lambda key: (key.endswith(".json"), key.endswith("config.json"), key))
    return {key: reader.files[key] for key in keys if key not in state}


def left_behind(reader: Reader) -> list[str]:
    if reader.location != reader.store.location:
        return []
    with suppress(DamagedError, NotFoundError):  # Then its copy has failed, and said so.
        ours = {*reader.files, *_state_files(reader), MANIFEST, folders.MARKER}
        return sorted(key for key in reader.store.walk() if key not in ours and not folders.is_note(key))
    return []


def copy_checkpoint(
    reader: Reader, target: Store, lock: WriterLock, *, weights_only: bool, on_progress: ProgressCallback
) -> int | None:
    """How many bytes of data were written; None if the copy was complete already."""
    reader.check_files()
    files = files_to_copy(reader, weights_only=weights_only)
    manifest = _manifest_bytes(reader)
    notes = _notes(reader)
    if not _state_files(reader) <= files.keys():
        notes[folders.STRIPPED] = b'{"thinned":true}'
    if manifest and target.size(MANIFEST) == len(manifest) and target.read(MANIFEST) == manifest:
        return _complete(target, files, notes, lock, on_progress)
    if not manifest and _holds_all(target, files, on_progress):
        return None
    _reserve(target, reader, list(files))
    written = _copy_files(target, files, lock, on_progress)
    for name, data in notes.items():
        target.publish(name, data, replace=True)
    if manifest:
        lock.check()
        target.publish(MANIFEST, manifest, replace=True)
        if target.read(MANIFEST) != manifest:
            target.delete(MANIFEST)
            raise CheckpointError(f"{target.locate(MANIFEST)} reads back other than it was written. Copy again.")
    target.delete(folders.MARKER)
    target.sync([""])
    return written


def withdraw_copy(target: Store) -> None:
    """Clear away an unfinished copy whose source is gone."""
    marker = folders.read_marker(target)
    if marker and marker.run == _COPYING and target.size(MANIFEST) is None:
        folders.clear(target, marker)


def _reserve(target: Store, reader: Reader, keys: list[str]) -> None:
    listing = target.list()
    earlier = folders.read_marker(target)
    names = [name for name in (*listing.files, *listing.folders) if not name.startswith(".") and name != "lost+found"]
    if earlier and earlier.run == _COPYING and not _is_committed(target):
        stale = {*earlier.files, MANIFEST, *filter(folders.is_note, listing.files)} - set(keys)
        folders.delete_files(target, sorted(stale))
    elif names and not (earlier and not earlier.files and names == [folders.MARKER]):
        advice = "" if target.split()[1] == name_of(reader) else f", such as {target.locate(name_of(reader))}"
        raise CheckpointError(
            f"{target.location} already holds something else: {listed(names)}. Nothing there was changed. "
            f"Copy to a new folder{advice}."
        )
    target.publish(folders.MARKER, msgspec.json.encode(folders.Marker(keys, run=_COPYING)), replace=True)


def _copy_files(target: Store, files: Mapping[str, Blob], lock: WriterLock, on_progress: ProgressCallback) -> int:
    written = 0
    for blob in files.values():
        lock.check()
        written += copy_file(blob, target, on_progress)
    target.sync([*folders_of(files), ""])
    return written


def _complete(
    target: Store,
    files: Mapping[str, Blob],
    notes: Mapping[str, bytes],
    lock: WriterLock,
    on_progress: ProgressCallback,
) -> int | None:
    """Bring a committed copy up to date: later scores, and the training state if it had only weights."""
    there = NativeReader(target)
    there.check_files()
    if there.damage:
        raise DamagedError(there.damage)
    lacking = {key: blob for key, blob in files.items() if key not in there.files}
    on_progress(2 * sum(blob.size for key, blob in files.items() if key not in lacking))
    written = _copy_files(target, lacking, lock, on_progress) if lacking else None
    for name, data in notes.items():
        if name != folders.STRIPPED and name not in there.listing.files:
            target.publish(name, data)
    if lacking:
        target.delete(folders.STRIPPED)
    if lacking or folders.MARKER in there.listing.files:
        target.delete(folders.MARKER)
        target.sync([""])
    return written


def _holds_all(target: Store, files: Mapping[str, Blob], on_progress: ProgressCallback) -> bool:
    return target.size(folders.MARKER) is None and all(holds_same(blob, target, on_progress) for blob in files.values())


def _is_committed(target: Store) -> bool:
    try:
        NativeReader(target)
    except (NotFoundError, DamagedError):
        return False
    return True


def _state_files(reader: Reader) -> set[str]:
    if not isinstance(reader, NativeReader):
        return set()
    return {file.name for file in reader.manifest.contents.files if file.state}


def _manifest_bytes(reader: Reader) -> bytes | None:
    """As they lie, with any field that a later release has added, and proven to be the manifest that was opened."""
    if not isinstance(reader, NativeReader):
        return None
    data = reader.store.read(MANIFEST)
    if read_manifest(Blob(_InMemory(reader.store, data), MANIFEST, len(data))).summary != reader.summary:
        raise NotFoundError(f"{reader.location} was replaced after it was opened. Copy again.")
    return data


def _notes(reader: Reader) -> dict[str, bytes]:
    if not isinstance(reader, NativeReader):
        return {}
    return {name: reader.store.read(name) for name in map(folders.late_metrics_name, reader.late_metrics_numbers())}


class _InMemory:
    """A file that was read once, so that the bytes that are checked are the bytes that are copied."""

    def __init__(self, store: Store, data: bytes) -> None:
        self._store = store
        self._data = data

    def locate(self, key: str) -> str:
        return self._store.locate(key)

    def size(self, key: str) -> int:
        return len(self._data)

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        return self._data[start:][:length]

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        data = self.read(key, start, len(buffer))
        buffer[: len(data)] = data
        return len(data)

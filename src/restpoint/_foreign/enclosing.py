"""Finds the checkpoint of which a file or a sub-folder is a part."""

from contextlib import suppress
from typing import TypeVar

from restpoint._errors import DamagedError, NotFoundError, StorageError
from restpoint._foreign.detect import folder_format, is_ours
from restpoint._foreign.folder import Folder, is_numbered
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import MASTERS_OF, Reader, StoredEntry
from restpoint._native.folders import MARKER
from restpoint._native.reader import NativeReader
from restpoint._stores import Store, join

_R = TypeVar("_R", bound=Reader)
_LEVELS = 3
"""How deep in a checkpoint a file can lie."""


def ours_in(folder: Folder) -> NativeReader | None:
    """Open a folder if restpoint wrote it. Raise if it is unfinished or has lost its manifest."""
    store = folder.store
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


def ours_around(store: Store, key: str) -> NativeReader | None:
    """Open our checkpoint that lists the file `key`. With an empty key, look above the folder for one that holds it."""
    for level in range(_LEVELS + 1):
        if key:
            try:
                manifest, marker = (store.size(name) is not None for name in (MANIFEST, MARKER))
            except StorageError:
                if not level:
                    raise
                return None  # Access may end at the folder that was named.
            if manifest:
                return if_it_holds(NativeReader(store), key)
            if marker:
                raise _unfinished(store)
        store, name = store.split()
        if not name:
            break
        key = join(name, key)
    return None


def foreign_around(store: Store, key: str, *, nesting_only: bool = False) -> Reader | None:
    """Open the other tool's checkpoint one level up that holds this folder, or the file `key` in it.

    With `nesting_only`, the folder could be read by itself, and only a format that `nests_formats` takes it over.
    """
    parent, name = store.split()
    if not name or is_numbered(name):
        return None
    with suppress(StorageError, DamagedError):  # What was named is then opened alone.
        folder = Folder(parent)
        kind = None if is_ours(folder) else folder_format(folder)
        if kind and not kind.traits.bare_weights and (kind.traits.nests_formats or not nesting_only):
            return if_it_holds(kind(folder), join(name, key))
    return None


def if_it_holds(reader: _R, path: str) -> _R | None:
    """Give the reader back if a file or folder is part of it. The set of weights at that path becomes its default."""
    files = reader.files
    if path not in files and not any(key.startswith(f"{path}/") for key in files):
        return None
    sets = {name: entry for name, entry in reader.weight_sets().items() if MASTERS_OF not in entry.details}
    if len(sets) > 1:
        homes = [name for name, entry in sets.items() if entry.folder and f"{path}/".startswith(f"{entry.folder}/")]
        if not homes and path.endswith((".safetensors", ".bin")) and not reader.traits.declares_entries:
            homes = [name for name, entry in sets.items() if _lies_in(entry, path)]
        if len(homes) == 1:
            reader.default_set = homes[0]
    return reader


def _lies_in(entry: StoredEntry, key: str) -> bool:
    return any(chunk.blob.key == key for tensor in entry.tensors.values() for chunk in tensor.chunks[:1])


def _unfinished(store: Store) -> NotFoundError:
    return NotFoundError(f"{store.location} is not a checkpoint: its save did not finish, or it is being deleted.")

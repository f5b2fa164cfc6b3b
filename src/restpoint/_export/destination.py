"""How an export appears: whole, or not at all.

Where a folder can be moved in one step, the export is made in a hidden sibling and then takes its place. To replace an
earlier one, the user's own files are first linked into the new folder, and the two are exchanged.

Elsewhere it is written in place, as a checkpoint is: a marker that lists our files, the data, then what makes a
library load the folder, then the manifest. That cannot replace an export and keep it whole, so it refuses to.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import msgspec

from restpoint._errors import BusyError, CheckpointError
from restpoint._export.package import is_weight_file
from restpoint._foreign.folder import Folder
from restpoint._foreign.weights import main_files
from restpoint._format.blobs import blob_at
from restpoint._format.manifest import MANIFEST, read_manifest
from restpoint._log import listed, log
from restpoint._native import folders
from restpoint._stores import Store, WriterLock, folders_of

CONFIG_ONLY = "restpoint.config-only.json"
"""The manifest of an export without weights. Under this name, nothing takes the folder for a whole one."""

_LOCK = ".restpoint-export.lock"
_MARK = "export "


def refuse_overlap(destination: Store, inputs: Iterable[Store]) -> None:
    """The destination may be neither an input, nor inside one, nor around one."""
    here = f"{destination.resolved().location.rstrip('/')}/"
    for store in inputs:
        there = f"{store.resolved().location.rstrip('/')}/"
        if here.startswith(there) or there.startswith(here):
            relation = "is" if here == there else "lies in" if here.startswith(there) else "holds"
            raise CheckpointError(
                f"{destination.location} {relation} {store.location}, which the export reads and must not change. "
                "Nothing was written. Export to another place."
            )


class Destination:
    def __init__(self, store: Store, *, overwrite: bool, manifest: str) -> None:
        self.store = store.resolved()
        self._overwrite = overwrite
        self._manifest = manifest

    def survey(self) -> tuple[set[str], set[str]]:
        """The names at the top that are not litter of ours, and the keys that an earlier export wrote.

        Raises if the place cannot take this export.
        """
        store = self.store
        parent, name = store.split()
        if name and parent.size(name) is not None:
            raise CheckpointError(f"{store.location} is a file, and an export is a folder. Nothing was written.")
        listing = store.list()
        present = {name for name in (*listing.files, *listing.folders) if not _is_litter(name)}
        manifest = next((name for name in (MANIFEST, CONFIG_ONLY) if name in present), None)
        if marker := None if manifest else folders.read_marker(store):
            if marker.files and not marker.folder.startswith(_MARK):
                raise CheckpointError(f"{store.location} holds an unfinished checkpoint. Export to another place.")
            present = {key.partition("/")[0] for key in store.walk().keys() - {*marker.files} if not _is_litter(key)}
        if present and not self._overwrite:
            hint = "--overwrite replaces an earlier export" if manifest else "--overwrite exports beside your files"
            raise CheckpointError(f"{store.location} already exists. Nothing was written. {hint}.")
        if manifest is None:
            return present, set()
        earlier = read_manifest(blob_at(store, manifest))
        if earlier.summary.kind != "export":
            raise CheckpointError(f"{store.location} is a checkpoint, which an export never replaces.")
        if manifest == MANIFEST and self._manifest == CONFIG_ONLY:
            raise CheckpointError(f"{store.location} is a whole export, and --config-only would delete its weights.")
        return present, {manifest, *(file.name for file in earlier.contents.files)}

    @contextmanager
    def writing(self, keys: Collection[str]) -> Iterator["Site"]:
        """Claim the place for these files. Unless the site is committed, leaving takes away all that was written."""
        parent, name = self.store.split()
        moves = parent.folder_moves(name) if name else "none"
        home, lock_key = (self.store, _LOCK) if moves == "none" else (parent, f".{name}{_LOCK}")
        lock = home.acquire_lock(lock_key, self.store.location)
        site: Site | None = None
        try:
            present, earlier = self.survey()
            if earlier and moves != "exchange":
                raise CheckpointError(
                    f"The storage at {self.store.location} cannot swap two folders in one step, so a failure could "
                    "break the export that is there. Nothing was written. Export to a new folder."
                )
            if present and moves == "exchange":
                site = _Staged(self.store, lock, keys, earlier)
            elif present or moves == "none" or self.store.size(folders.MARKER) is not None:
                site = _InPlace(self.store, lock, keys)
            else:
                site = _Staged(self.store, lock, keys, None)
            site.begin()
            yield site
        finally:
            try:
                if site is not None:
                    site.clear_up()
            except CheckpointError as error:  # Whatever else went wrong is the thing to report.
                log.warning(f"The next export to {self.store.location} will clear away what this one left. {error}")
            finally:
                lock.release(remove=True)


class Site:
    """Where the files go until the commit."""

    store: Store

    def __init__(self, target: Store, lock: WriterLock, keys: Collection[str]) -> None:
        self._target = target
        self._keys = keys
        self.lock = lock

    def begin(self) -> None:
        raise NotImplementedError

    def commit(self, manifest: str, content: bytes) -> None:
        raise NotImplementedError

    def clear_up(self) -> None:
        raise NotImplementedError

    def _refuse_clashes(self, ours: Collection[str]) -> None:
        """No file of the user's is written over, or left where a library would load it in place of the export's."""
        target = self._target
        homes = {"", *folders_of(self._keys)}
        listings = {home: target.list(home) for home in homes}
        theirs = {f"{home}/{name}".lstrip("/") for home in homes for name in listings[home].files} - {*ours}
        inner = {f"{home}/{name}".lstrip("/") for home in homes for name in listings[home].folders}
        clashes = (theirs | inner) & {*self._keys} | theirs & homes
        for home in {key.rpartition("/")[0] for key in self._keys if is_weight_file(key)}:
            for name in ours:
                if name.rpartition("/")[0] == home:
                    listings[home].files.pop(name.rpartition("/")[2], None)
            loaded = main_files(Folder(target.child(home) if home else target, listings[home]))
            clashes |= {f"{home}/{name}".lstrip("/") for name in loaded if name.endswith(("tensors", ".json"))}
        if clashes:
            raise CheckpointError(
                f"{target.location} holds {listed(sorted(clashes))}, which no export wrote and this one would replace. "
                "Nothing was written. Move your files, or export to another place."
            )


class _Staged(Site):
    def __init__(self, target: Store, lock: WriterLock, keys: Collection[str], replaced: set[str] | None) -> None:
        super().__init__(target, lock, keys)
        self._parent, self._name = target.split()
        self._draft = f".{self._name}.restpoint-export"
        self._replaced = replaced
        self.store = self._parent.child(self._draft)

    def begin(self) -> None:
        if self._replaced is not None:
            marker = folders.read_marker(self._target)
            self._replaced |= {folders.MARKER, *(marker.files if marker else ())}
            self._refuse_clashes(self._replaced)
        self._parent.remove_tree(self._draft)

    def commit(self, manifest: str, content: bytes) -> None:
        self.store.sync([*folders_of(self._keys), ""])
        self.store.publish(manifest, content, replace=True)
        self.lock.check()
        if self._replaced is None:
            self._parent.move_folder(self._draft, self._name)
            return
        self._refuse_clashes(self._replaced)
        self._parent.link_tree(self._name, self._draft, skip=self._replaced)
        inside = _working_folder_in(self._target)
        self._parent.move_folder(self._draft, self._name, exchange=True)
        if inside:
            os.chdir(inside)
        self._parent.link_tree(self._draft, self._name, skip=self._replaced)  # Whatever the user added meanwhile.

    def clear_up(self) -> None:
        self._parent.remove_tree(self._draft)


class _InPlace(Site):
    def __init__(self, target: Store, lock: WriterLock, keys: Collection[str]) -> None:
        super().__init__(target, lock, keys)
        self.store = target
        # The name is this writer's own: where locks do not reach other hosts, it shows that another came in.
        self._marker = folders.Marker(sorted(keys), _MARK + os.urandom(8).hex())
        self._unfinished = False

    def begin(self) -> None:
        left = folders.read_marker(self.store)
        self._refuse_clashes(left.files if left else ())
        if left:
            _delete(self.store, left.files)
        self.store.publish(folders.MARKER, msgspec.json.encode(self._marker), replace=True)
        self._unfinished = True

    def commit(self, manifest: str, content: bytes) -> None:
        self.store.sync([*folders_of(self._keys), ""])
        self._check_owner()
        self._unfinished = False  # A publish that reports a failure may yet have worked.
        self.store.publish(manifest, content, replace=True)
        self.store.delete(folders.MARKER)
        self.store.sync([""])

    def clear_up(self) -> None:
        if self._unfinished:
            self._check_owner()
            _delete(self.store, self._marker.files)
            self.store.delete(folders.MARKER)

    def _check_owner(self) -> None:
        self.lock.check()
        if folders.read_marker(self.store) != self._marker:
            raise BusyError(f"Another export has taken over {self.store.location}, so this one was not finished.")


def last_to_write(key: str) -> tuple[bool, bool]:
    """A sort key that puts at the end what makes a library load a folder."""
    name = key.rpartition("/")[2]
    makes_loadable = name in ("config.json", "adapter_config.json", "model_index.json")
    return makes_loadable, makes_loadable and "/" not in key


def _delete(store: Store, keys: list[str]) -> None:
    folders.delete_files(store, [key for key in keys if any(last_to_write(key))])
    folders.delete_files(store, keys)


def _is_litter(name: str) -> bool:
    return name == folders.MARKER or name.startswith((_LOCK, f".{_LOCK}")) or (name[0] == "." and folders.is_note(name))


def _working_folder_in(store: Store) -> str | None:
    try:
        here = os.getcwd()
    except FileNotFoundError:
        return None
    return store.location if here == store.location else None

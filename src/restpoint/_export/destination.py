"""Decides whether a folder can take an export, and where the export's transaction is placed.

Where a folder can be moved in one step, the export is staged in a hidden sibling, which can replace an earlier export.
Elsewhere it is written in place, as a checkpoint is. That cannot keep an earlier export whole, so it refuses to try.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from restpoint._errors import CheckpointError
from restpoint._export.package import is_weight_file
from restpoint._foreign.folder import Folder
from restpoint._foreign.weights import main_files
from restpoint._format.blobs import blob_at
from restpoint._format.manifest import MANIFEST, read_manifest
from restpoint._log import listed, option
from restpoint._native.folders import CONFIG_ONLY, MANIFESTS, MARKER, Marker, Occupancy, WriterKind, occupancy_of
from restpoint._native.locks import FolderLock, lock_folder, preferring_busy
from restpoint._native.staged import StagedTransaction
from restpoint._native.transaction import FolderTransaction
from restpoint._stores import Store, folders_of
from restpoint._stores.base import FolderMoves


def refuse_overlap(destination: Store, inputs: Iterable[Store]) -> None:
    """Raise if the destination is one of the inputs, or lies inside or around one."""
    here = f"{destination.resolved().location.rstrip('/')}/"
    for store in inputs:
        there = f"{store.resolved().location.rstrip('/')}/"
        if here.startswith(there) or there.startswith(here):
            relation = "is" if here == there else "lies in" if here.startswith(there) else "holds"
            raise CheckpointError(
                f"{destination.location} {relation} {store.location}, which the export reads and must not change. "
                "Nothing was written. Export to another place."
            )


class ExportDestination:
    """The folder that an export is aimed at. `manifest` is the name that the export's manifest will have."""

    def __init__(self, store: Store, *, overwrite: bool, manifest: str) -> None:
        self.store = store.resolved()
        self._overwrite = overwrite
        self._manifest = manifest

    def check(self) -> None:
        """Raise if the folder cannot take this export. It changes nothing, and `writing` checks again."""
        with preferring_busy(self.store):
            self._inspect()

    @contextmanager
    def writing(self, keys: Collection[str]) -> Iterator[FolderTransaction]:
        """Lock the folder and begin the transaction for these files. Leaving without a commit deletes them."""
        parent, name = self.store.split()
        moves = parent.folder_moves(name) if name else "none"
        with lock_folder(self.store, self._inspect, create=moves == "none") as lock:
            transaction = self._place(lock, keys, moves)
            try:
                transaction.begin()
                yield transaction
            finally:
                transaction.abort()

    def _inspect(self) -> tuple[Occupancy, set[str]]:
        """Give what the folder holds, and the keys in it that an earlier export wrote. Raise if it is not to be had."""
        store, where = self.store, self.store.location
        parent, name = store.split()
        if name and parent.size(name) is not None:
            raise CheckpointError(f"{where} is a file, and an export is a folder. Nothing was written.")
        found = occupancy_of(store)
        if found.marker and found.marker.owner not in (WriterKind.EXPORT, None):
            raise CheckpointError(f"{where} holds {found.marker.describe()}. Export to another place.")
        if not (found.is_free_for(WriterKind.EXPORT) or self._overwrite):
            effect = "replaces an earlier export" if found.manifest else "exports beside your files"
            raise CheckpointError(f"{where} already exists. Nothing was written. {option('overwrite', True)} {effect}.")
        if found.manifest is None:
            return found, {MARKER, *MANIFESTS, *found.marker.files} if found.marker else set()
        earlier = read_manifest(blob_at(store, found.manifest))
        if earlier.summary.kind != "export":
            raise CheckpointError(f"{where} is a checkpoint, which an export never replaces.")
        if found.manifest == MANIFEST and self._manifest == CONFIG_ONLY:
            raise CheckpointError(
                f"{where} is a whole export, and {option('config_only', True)} would delete its weights."
            )
        return found, {MARKER, found.manifest, *(file.name for file in earlier.contents.files)}

    def _place(self, lock: FolderLock, keys: Collection[str], moves: FolderMoves) -> FolderTransaction:
        found, ours = self._inspect()
        if found.manifest and moves != "exchange":
            raise CheckpointError(
                f"The storage at {self.store.location} cannot swap two folders in one step, so a failure could "
                "break the export that is there. Nothing was written. Export to a new folder."
            )
        marker = Marker.of_export(list(keys))
        refuse_clashes = partial(_refuse_clashes, self.store, keys, ours)
        refuse_clashes()
        if lock.inside and moves != "exchange":
            return FolderTransaction(self.store, lock, marker)
        return StagedTransaction(self.store, lock, marker, ours, before_swap=refuse_clashes)


def _refuse_clashes(target: Store, keys: Collection[str], ours: Collection[str]) -> None:
    """Raise if a user's file would be written over, or be loaded by a library in place of the export's."""
    homes = {"", *folders_of(keys)}
    listings = {home: target.list(home) for home in homes}
    theirs = {f"{home}/{name}".lstrip("/") for home in homes for name in listings[home].files} - {*ours}
    inner = {f"{home}/{name}".lstrip("/") for home in homes for name in listings[home].folders}
    clashes = (theirs | inner) & {*keys} | theirs & homes
    for home in {key.rpartition("/")[0] for key in keys if is_weight_file(key)}:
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

"""Copies one checkpoint into one folder, by the same transaction as a save."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from restpoint._errors import CheckpointError, DamagedError, NotFoundError
from restpoint._format.blobs import Blob
from restpoint._format.integrity import Depth
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import Reader
from restpoint._native import folders
from restpoint._native.folders import Marker, Occupancy, WriterKind, occupancy_of
from restpoint._native.locks import FolderLock
from restpoint._native.reader import NativeReader
from restpoint._native.transaction import FolderTransaction, clear, in_write_order
from restpoint._ops.copy.files import copy_file, holds_same
from restpoint._progress import ProgressCallback
from restpoint._stores import Store, folders_of


class CheckpointCopy:
    """The copy of one checkpoint of any format. A copy that fails keeps its files, for the next try to go on from."""

    def __init__(self, reader: Reader, target: Store, *, weights_only: bool) -> None:
        self.reader = reader
        self.target = target
        self._weights_only = weights_only

    @cached_property
    def files(self) -> Mapping[str, Blob]:
        """The files to copy, in the order in which they are written."""
        left_out = self.reader.state_files if self._weights_only else ()
        return {key: self.reader.files[key] for key in in_write_order(sorted(self.reader.files)) if key not in left_out}

    @property
    def size(self) -> int:
        """The bytes to copy. It is 0 for a checkpoint that cannot be read, whose copy will say so."""
        try:
            return sum(blob.size for blob in self.files.values())
        except (DamagedError, NotFoundError):
            return 0

    def refuse_other_work(self) -> Occupancy:
        """Raise unless the target is free, or seems to hold this checkpoint already. It reads no data."""
        found = occupancy_of(self.target)
        if not (found.is_free_for(WriterKind.COPY) or self._seems_copied(found)):
            raise self._refusal(found)
        return found

    def run(self, lock: FolderLock, on_progress: ProgressCallback) -> int | None:
        """Make or finish the copy. Return how many bytes of data were written, or None if it was complete already."""
        self.reader.integrity(Depth.FILES)
        found = self.refuse_other_work()
        if found.is_free_for(WriterKind.COPY):
            return self._write(lock, on_progress)
        if self._manifest is not None:
            return self._update(lock, on_progress)
        if not all(holds_same(blob, self.target, on_progress) for blob in self.files.values()):
            raise self._refusal(found)
        return None

    def abandon(self, lock: FolderLock) -> None:
        """Clear away the unfinished copy, of this try or an earlier one, of a source that is gone."""
        marker = occupancy_of(self.target).marker
        if marker and marker.owner is WriterKind.COPY:
            lock.check()
            clear(self.target, marker)

    def left_behind(self) -> list[str]:
        """List what lies in the source's folder and is no part of the checkpoint."""
        reader = self.reader
        if reader.location != reader.store.location:
            return []
        with suppress(DamagedError, NotFoundError):  # Then its copy has failed, and said so.
            ours = {*reader.files, *reader.state_files, MANIFEST, folders.MARKER, folders.RUN_LOCK, *folders.TOP_LOCKS}
            return sorted(key for key in reader.store.walk() if key not in ours and not folders.is_note(key))
        return []

    @cached_property
    def _manifest(self) -> bytes | None:
        return self.reader.manifest_bytes()

    def _seems_copied(self, found: Occupancy) -> bool:
        if self._manifest is None:
            sizes_match = (self.target.size(key) == blob.size for key, blob in self.files.items())
            return folders.MARKER not in found.listing.files and all(sizes_match)
        return found.listing.files.get(MANIFEST) == len(self._manifest) and self.target.read(MANIFEST) == self._manifest

    def _write(self, lock: FolderLock, on_progress: ProgressCallback) -> int:
        manifest, notes = self._manifest, self.reader.late_metrics_files()
        if not self.files.keys() >= set(self.reader.state_files):
            notes[folders.STRIPPED] = folders.STRIPPED_CONTENT
        transaction = FolderTransaction(self.target, lock, Marker.of_copy(list(self.files)))
        transaction.begin(reuse=True)
        written: list[int] = []
        transaction.write_files(
            self.files, lambda key: written.append(copy_file(self.files[key], self.target, on_progress))
        )
        for name, data in notes.items():
            self.target.publish(name, data, replace=True)
        transaction.commit(manifest, read_back=True)
        return sum(written)

    def _update(self, lock: FolderLock, on_progress: ProgressCallback) -> int | None:
        """Add to a committed copy what it lacks: later metrics, and the training state if it had only weights.

        This is a strip in reverse, so the record of the strip goes only once the state is durable.
        """
        target = self.target
        there = NativeReader(target)
        there.integrity(Depth.FILES)
        if there.damage:
            raise DamagedError(there.damage)
        lacking = {key: blob for key, blob in self.files.items() if key not in there.files}
        on_progress(2 * sum(blob.size for key, blob in self.files.items() if key not in lacking))
        written = 0
        for blob in lacking.values():
            lock.check()
            written += copy_file(blob, target, on_progress)
        for name, data in self.reader.late_metrics_files().items():
            if name not in there.listing.files:
                target.publish(name, data)
        if lacking:
            target.sync([*folders_of(lacking), ""])
            target.delete(folders.STRIPPED)
        if lacking or folders.MARKER in there.listing.files:
            target.delete(folders.MARKER)
            target.sync([""])
        return written if lacking else None

    def _refusal(self, found: Occupancy) -> CheckpointError:
        target, name = self.target, self.reader.name
        advice = "" if target.split()[1] == name else f", such as {target.locate(name)}"
        return CheckpointError(
            f"{target.location} already holds something else: {found.obstacle()}. Nothing there was changed. "
            f"Copy to a new folder{advice}."
        )

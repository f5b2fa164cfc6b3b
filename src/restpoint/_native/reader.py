"""Reads what restpoint wrote: a checkpoint or an export. The manifest drives everything."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import msgspec

from restpoint._errors import CheckpointError, DamagedError, GoneError, NotFoundError, StorageError
from restpoint._format.blobs import BLOCK, Blob, MemorySource, blob_at
from restpoint._format.dtypes import DTYPES
from restpoint._format.manifest import (
    DATA_PARALLEL,
    MANIFEST,
    EntryRecord,
    Manifest,
    Summary,
    TensorRecord,
    read_chunks,
    read_manifest,
    read_summary,
)
from restpoint._format.reader import Reader, Role, StoredEntry, Traits
from restpoint._format.tensorfile import is_safetensors, read_tensor_file
from restpoint._format.tensors import LazyChunks, Region, StoredChunk, StoredTensor
from restpoint._format.tree import decode_tree
from restpoint._log import log
from restpoint._native import folders
from restpoint._stores import Listing, Store

_TRAITS = {
    "checkpoint": Traits(
        checksummed=True, declares_entries=True, separable_state=True, marks_buffers=True, restores_directly=True
    ),
    "export": Traits(checksummed=True, declares_entries=True, separable_state=True),
}
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


class NativeReader(Reader):
    """Reads a folder with a manifest. Making one reads only the manifest's summary."""

    summary: Summary

    def __init__(self, store: Store, listing: Listing | None = None) -> None:
        self.store = store
        self.location = store.location
        self.listing = store.list() if listing is None else listing
        if MANIFEST not in self.listing.files:
            raise NotFoundError(f"{self.location} is not a checkpoint: it has no {MANIFEST}.")
        self._blob = Blob(store, MANIFEST, self.listing.files[MANIFEST])
        self._blob.require_present = partial(_require_manifest, store)
        self.summary = read_summary(self._blob)
        self._blob.require_present = self.require_present
        self.kind = self.summary.kind
        self.traits = _TRAITS[self.summary.kind]
        self.step = self.summary.step
        self._trees: dict[str, Any] = {}

    @cached_property
    def name(self) -> str:
        return self.store.split()[1]

    @property
    def order_key(self) -> tuple[int, int]:
        """The key that sorts the checkpoints of one run, oldest first."""
        return self.summary.generation, self.summary.sequence

    @property
    def ranks(self) -> int:
        return self.summary.ranks

    @property
    def stripped(self) -> bool:
        return folders.STRIPPED in self.listing.files

    @cached_property
    def damage(self) -> str | None:
        if folders.DAMAGED not in self.listing.files:
            return None
        return str(self._note(folders.DAMAGED).get("cause", "it was found damaged"))

    @cached_property
    def manifest(self) -> Manifest:
        """The whole manifest, which must still be the one that was opened."""
        manifest = read_manifest(self._blob)
        if manifest.summary != self.summary:
            raise GoneError.at(self.location, "was replaced")
        return manifest

    @cached_property
    def metrics(self) -> Mapping[str, float]:
        texts: dict[str, Any] = dict(self.summary.metrics)
        for number in self.late_metrics_numbers():
            texts |= self._note(folders.late_metrics_name(number))
        return {name: float(text) for name, text in texts.items() if _is_number(text)}

    def require_present(self, key: str = "") -> None:
        self.store.require_reachable(key)
        # Before the manifest, since a delete takes the manifest first and this note afterwards.
        was_stripped = not self.stripped and self.store.size(folders.STRIPPED) is not None
        try:
            summary = read_summary(blob_at(self.store, MANIFEST))
        except StorageError:
            raise
        except CheckpointError:  # If it is there but damaged, the fault that led here is damage too.
            _require_manifest(self.store, MANIFEST)
            return
        if summary != self.summary:
            raise GoneError.at(self.location, "was replaced")
        if was_stripped and key != MANIFEST and (not key or key in self.state_files):
            raise GoneError.at(self.location, "has only its weights left: its run stripped its training state")

    def manifest_bytes(self) -> bytes:
        # The bytes are read once, so that those that are checked are those that are copied. They keep any field that
        # a later release has added.
        data = self._blob.read()
        if read_manifest(MemorySource(data, beside=self.store).blob(MANIFEST)).summary != self.summary:
            raise GoneError.at(self.location, "was replaced")
        return data

    def late_metrics_files(self) -> dict[str, bytes]:
        names = map(folders.late_metrics_name, self.late_metrics_numbers())
        return {name: self._file(name, self.listing.files[name]).read() for name in names}

    def late_metrics_numbers(self) -> list[int]:
        """List the numbers of the files of metrics that were added after the commit, in order."""
        return folders.late_metrics_in(self.listing)

    @property
    def config(self) -> dict[str, Any] | None:
        return self.manifest.contents.config

    @property
    def details(self) -> Mapping[str, Any]:
        fields = ("run", "generation", "sequence", "finished", "finite", "ranks", "time", "versions", "code")
        details: dict[str, Any] = {name: msgspec.to_builtins(getattr(self.summary, name)) for name in fields}
        notes = {"thinned": self.stripped, "damage": self.damage, "provenance": self.manifest.contents.provenance}
        return details | {name: note for name, note in notes.items() if note}

    @cached_property
    def files(self) -> Mapping[str, Blob]:
        records = self.manifest.contents.files
        return {
            record.name: blob
            for record, blob in zip(records, self._blobs, strict=True)
            if not (record.state and self.stripped)
        }

    @property
    def state_files(self) -> Collection[str]:
        return {record.name for record in self.manifest.contents.files if record.state}

    @cached_property
    def entries(self) -> Mapping[str, StoredEntry]:
        return self.entries_of_rank(0)

    def entries_of_rank(self, rank: int) -> dict[str, StoredEntry]:
        """Give the entries as one rank held them: the common ones, overlaid with its rank-local state."""
        records = self.manifest.contents.entries
        local = {record.name: record for record in records if record.rank == rank and self._is_stored(record)}
        return {
            record.name: self._entry(record, local.get(record.name))
            for record in records
            if record.rank is None and (record.role == "weights" or not self.stripped)
        }

    def rank_local_weights(self) -> dict[str, bool]:
        records = self.manifest.contents.entries
        return {r.name: self._is_stored(r) for r in records if r.rank is not None and _has_parameters(r)}

    def is_data_parallel(self, name: str) -> bool:
        records = self.manifest.contents.entries
        return all(r.details.get(DATA_PARALLEL) for r in records if r.name == name and r.rank is not None)

    def _is_stored(self, local: EntryRecord) -> bool:
        """Tell whether a rank's own record has outlived any stripping, which leaves only a rank's own weights."""
        if not self.stripped:
            return True
        # Release 0.1.0 wrote those to the files of training state.
        keys = [local.values, *(chunk.blob.key for tensor in local.tensors for chunk in self._chunks(tensor))]
        return local.role == "weights" and all(key in self.files for key in keys if key is not None)

    def all_entries(self) -> list[StoredEntry]:
        entries = super().all_entries()
        local = {(record.rank, record.name) for record in self.manifest.contents.entries if record.rank}
        for rank in sorted({rank for rank, _ in local}):
            entries += [entry for name, entry in self.entries_of_rank(rank).items() if (rank, name) in local]
        return entries

    def unread_tensors(self) -> list[str]:
        entries = self.manifest.contents.entries
        read = {
            chunk.blob.key
            for entry in entries
            for tensor in entry.tensors
            if tensor.same_as is None
            for chunk in self._chunks(tensor)
        }
        unread = [blob for key, blob in self.files.items() if key not in read and key.endswith(_TENSOR_SUFFIXES)]
        # A module without parameters leaves a file of no tensors.
        hollow = [
            blob for blob in unread if is_safetensors(blob.read(0, min(blob.size, 9))) and not read_tensor_file(blob)[0]
        ]
        return [f"all in {blob.key}, which was copied as it is" for blob in unread if blob not in hollow]

    def rank_local_entries(self) -> dict[str, Role]:
        return {record.name: record.role for record in self.manifest.contents.entries if record.rank is not None}

    def _check_files(self) -> None:
        found = self.store.walk() if self.store.remote else {}
        for key, blob in self.files.items():
            blob.check_size(found[key] if key in found else self.store.size(key))

    @cached_property
    def _blobs(self) -> list[Blob]:
        contents = self.manifest.contents
        return [self._file(file.name, file.size, file.xxh3, contents.block) for file in contents.files]

    def _file(self, key: str, size: int, checksums: list[str] | None = None, block: int = BLOCK) -> Blob:
        blob = Blob(self.store, key, size, checksums, block)
        blob.require_present = self.require_present
        return blob

    def _entry(self, common: EntryRecord, local: EntryRecord | None) -> StoredEntry:
        tensors = self._tensors([*common.tensors, *(local.tensors if local else ())])
        value = partial(self._value, common.name, (local or common).values, tensors)
        # A module's extra state may hold tensors too. Their names start with a slash, and they are not weights.
        shown = {name: t for name, t in tensors.items() if common.role != "weights" or not name.startswith("/")}
        return StoredEntry(common.name, common.role, shown, value, common.layout, common.folder, common.details)

    def _tensors(self, records: Iterable[TensorRecord]) -> dict[str, StoredTensor]:
        by_name = {record.name: record for record in records}
        stored = {
            name: StoredTensor(DTYPES[r.dtype], r.shape, LazyChunks(partial(self._chunks, r)), r.buffer, r.device)
            for name, r in by_name.items()
            if r.same_as is None
        }
        return {name: stored[name if record.same_as is None else record.same_as] for name, record in by_name.items()}

    def _chunks(self, record: TensorRecord) -> list[StoredChunk]:
        chunks = []
        whole = Region.whole(record.shape)
        for chunk in read_chunks(self._blob, record):
            region = Region(chunk.offsets, chunk.shape)
            fits = (region == whole and all(whole.shape)) or (
                len(region.offsets) == len(region.shape) == len(whole.shape) and region.overlap(whole) == region
            )
            if not (fits and 0 <= chunk.file < len(self._blobs) and chunk.start >= 0):
                raise self._blob.damaged(f"is not a valid manifest: a chunk of {record.name} lies out of bounds")
            chunks.append(StoredChunk(region, self._blobs[chunk.file], chunk.start))
        if sum(math.prod(chunk.region.shape) for chunk in chunks) != math.prod(record.shape):
            raise self._blob.damaged(f"is not a valid manifest: the chunks of {record.name} do not cover it")
        return chunks

    def _value(self, name: str, key: str | None, tensors: Mapping[str, StoredTensor]) -> Any:
        if key is None:
            return None
        blob = next(blob for blob in self._blobs if blob.key == key)
        try:
            if key not in self._trees:
                self._trees[key] = msgspec.json.decode(blob.read(), type=dict[str, msgspec.Raw])
            return decode_tree(msgspec.json.decode(self._trees[key][name]), tensors)
        except (ValueError, KeyError, RecursionError) as error:
            raise blob.damaged(f"holds no valid value for {name} ({error})") from None

    def _note(self, key: str) -> dict[str, Any]:
        try:
            size = self.store.size(key)  # None if the checkpoint is being pruned, and 0 if the disk was full.
            note = self._file(key, size).json() if size else {}
        except GoneError:
            return {}
        except DamagedError as error:
            log.warning("%s The checkpoint itself does not depend on it.", error)
            return {}
        return note if isinstance(note, dict) else {}


def _require_manifest(store: Store, key: str) -> None:
    if store.size(key) is None:
        raise GoneError.at(store.location)


def _has_parameters(record: EntryRecord) -> bool:
    return record.role == "weights" and not all(tensor.buffer for tensor in record.tensors)


def metrics_as_text(metrics: Mapping[str, float]) -> dict[str, str]:
    """Write metrics as a manifest holds them: as text, since JSON has no NaN."""
    return {name: json.dumps(value) for name, value in metrics.items()}


def _is_number(text: object) -> bool:
    try:
        float(str(text))
    except ValueError:
        return False
    return True

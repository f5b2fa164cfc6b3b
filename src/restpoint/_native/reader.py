"""Reads what restpoint wrote: a checkpoint or an export. The manifest drives everything."""

import json
from collections import ChainMap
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
    OWN_DETAILS,
    EntryRecord,
    Manifest,
    Summary,
    TensorRecord,
    read_manifest,
    read_summary,
)
from restpoint._format.reader import Reader, Role, StoredEntry, Traits
from restpoint._format.tensorfile import is_safetensors, read_tensor_file
from restpoint._format.tensors import LazyChunks, StoredTensor
from restpoint._format.tree import decode_tree
from restpoint._log import listed, log
from restpoint._native import folders
from restpoint._native.chunks import chunks_of
from restpoint._native.parts import joined_details, joined_extra_state, joined_optimizer, optimizers_can_join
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
        return {name: self._joined(record) for name, record in self._common.items()}

    def entries_of_rank(self, rank: int) -> dict[str, StoredEntry]:
        """Give the entries as one rank held them: the common ones, overlaid with its rank-local state."""
        return {
            name: self._entry(record, rank) if record.parts or (name, rank) in self._local else self.entries[name]
            for name, record in self._common.items()
        }

    def rank_local_weights(self) -> dict[str, bool]:
        records = self.manifest.contents.entries
        return {r.name: self._is_stored(r) for r in records if r.rank is not None and _has_parameters(r)}

    def is_split(self, name: str) -> bool:
        return name in self._common and bool(self._common[name].parts)

    def why_not_whole(self, name: str) -> str | None:
        if (common := self._common.get(name)) is None:
            return None
        if common.role == "optimizer" and common.parts and not optimizers_can_join(self._trees_of_parts(common)):
            return "the ranks' optimizers differ in state that they do not keep by parameter"
        local = [r for r in self.manifest.contents.entries if r.name == name and r.rank is not None]
        differing = [r for r in local if _has_parameters(r) and (common.parts or r.ranks is not None)]
        if not differing or self.is_data_parallel(name):
            return None
        names = listed(dict.fromkeys(t.name for record in differing for t in record.tensors if not t.buffer), 3)
        return f"its parts do not make one model, since ranks held {names} as their own"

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
        local = (record for record in self.manifest.contents.entries if record.rank is not None)
        # The trees of parts are joined, so that only their tensors can be lost.
        return {record.name: record.role for record in local if record.tensors or not self.is_split(record.name)}

    def _check_files(self) -> None:
        found = self.store.walk() if self.store.remote else {}
        for key, blob in self.files.items():
            blob.check_size(found[key] if key in found else self.store.size(key))

    @cached_property
    def _blobs(self) -> list[Blob]:
        contents = self.manifest.contents
        return [self._file(file.name, file.size, file.xxh3, contents.block) for file in contents.files]

    @cached_property
    def _blobs_by_key(self) -> dict[str, Blob]:
        return {blob.key: blob for blob in self._blobs}

    def _file(self, key: str, size: int, checksums: list[str] | None = None, block: int = BLOCK) -> Blob:
        blob = Blob(self.store, key, size, checksums, block)
        blob.require_present = self.require_present
        return blob

    @cached_property
    def _common(self) -> dict[str, EntryRecord]:
        records = (record for record in self.manifest.contents.entries if record.rank is None)
        return {record.name: record for record in records if record.role == "weights" or not self.stripped}

    @cached_property
    def _local(self) -> dict[tuple[str, int], list[EntryRecord]]:
        """The rank-local records of each entry and rank."""
        found: dict[tuple[str, int], list[EntryRecord]] = {}
        for record in self.manifest.contents.entries:
            if record.rank is not None and self._is_stored(record):
                for rank in record.ranks or [record.rank]:
                    found.setdefault((record.name, rank), []).append(record)
        return found

    def _own_record(self, common: EntryRecord, rank: int) -> EntryRecord:
        """Give the record that has a rank's tree."""
        return next((record for record in self._local.get((common.name, rank), ()) if record.ranks is None), common)

    def _details(self, common: EntryRecord, rank: int) -> dict[str, Any]:
        own = self._own_record(common, rank)
        details: dict[str, Any] = common.details if own is common else own.details.get(OWN_DETAILS, common.details)
        return details

    def _entry(self, common: EntryRecord, rank: int) -> StoredEntry:
        local = self._local.get((common.name, rank), ())
        tensors = self._tensors([*common.tensors, *(tensor for record in local for tensor in record.tensors)])
        value = partial(self._value, common.name, self._own_record(common, rank).values, tensors)
        members = next((frozenset(part.members) for part in common.parts if rank in part.ranks), None)
        copies = {tensor.name: record.ranks or [rank] for record in local for tensor in record.tensors}
        shown = _shown(common, tensors, members)
        details = self._details(common, rank)
        return StoredEntry(
            common.name, common.role, shown, value, common.layout, common.folder, details, members, copies
        )

    def _joined(self, common: EntryRecord) -> StoredEntry:
        if not common.parts:
            return self._entry(common, 0)
        tensors = self._tensors(common.tensors)
        join = joined_optimizer if common.role == "optimizer" else joined_extra_state
        # An adapter's parts are not joined: the record has only rank 0's tensors.
        is_whole = common.role == "optimizer" or common.name not in self.rank_local_weights()
        firsts = [part.ranks[0] for part in common.parts] if is_whole else [0]

        def value() -> Any:
            return join([self._value(common.name, self._own_record(common, r).values, tensors) for r in firsts])

        details = joined_details(self._details(common, rank) for rank in firsts)
        shown = _shown(common, tensors, None)
        return StoredEntry(common.name, common.role, shown, value, common.layout, common.folder, details)

    def _trees_of_parts(self, common: EntryRecord) -> list[Any]:
        """Read each part's tree. A tensor of which a part has its own copy is another object than the common one."""
        shared = self._tensors(common.tensors)
        trees = []
        for record in (self._own_record(common, part.ranks[0]) for part in common.parts):
            own = {} if record is common else self._tensors(record.tensors)
            trees.append(self._value(common.name, record.values, ChainMap(own, shared)))
        return trees

    def _tensors(self, records: Iterable[TensorRecord]) -> dict[str, StoredTensor]:
        by_name = {record.name: record for record in records}
        stored = {
            name: StoredTensor(DTYPES[r.dtype], r.shape, self._chunks(r), r.buffer, r.device)
            for name, r in by_name.items()
            if r.same_as is None
        }
        return {name: stored[name if record.same_as is None else record.same_as] for name, record in by_name.items()}

    def _chunks(self, record: TensorRecord) -> LazyChunks:
        return chunks_of(self._blob, self._blobs, record)

    def _value(self, name: str, key: str | None, tensors: Mapping[str, StoredTensor]) -> Any:
        if key is None:
            return None
        blob = self._blobs_by_key[key]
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


def _shown(
    record: EntryRecord, tensors: dict[str, StoredTensor], members: Collection[str] | None
) -> dict[str, StoredTensor]:
    if record.role != "weights":
        return tensors
    # A module's extra state may hold tensors too. Their names start with a slash, and they are not weights.
    return {name: t for name, t in tensors.items() if not name.startswith("/") and (members is None or name in members)}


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

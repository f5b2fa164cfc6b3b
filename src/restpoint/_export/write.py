"""Writes a package's files, and the manifest that describes them."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from restpoint._errors import CheckpointError
from restpoint._export.package import Package, PackagedModel
from restpoint._export.stream import tensor_parts
from restpoint._format.blobs import Blob
from restpoint._format.manifest import ChunkRecord, Contents, EntryRecord, FileRecord, TensorRecord
from restpoint._format.tensorfile import index_file, read_tensor_file, shard
from restpoint._native.stream import FilePart, StreamWriter, copy_parts, text_parts
from restpoint._native.transaction import FolderTransaction, in_write_order
from restpoint._progress import ProgressCallback
from restpoint._stores import Store, folders_of


class Files:
    """The files of a package, in the order in which they are to be written."""

    def __init__(self, package: Package, shard_limit: int) -> None:
        self.not_finite: set[str] = set()
        self._models = [(model, dict.fromkeys(model.copied, "")) for model in package.models]
        files: list[tuple[str, list[FilePart]]] = []
        texts = list(package.texts.items())
        for model, prefixes in self._models:
            for weights in model.weights:
                sizes = weights.sizes()
                shards = {weights.key: list(sizes)} if weights.whole else shard(weights.key, sizes, shard_limit)
                files += [(key, tensor_parts(weights, names, self.not_finite)) for key, names in shards.items()]
                texts += [index_file(weights.key, shards, sum(sizes.values()))] if len(shards) > 1 else []
                prefixes |= dict.fromkeys(shards, weights.prefix)
        files += [(key, copy_parts(blob)) for key, blob in package.copies.items()]
        files += [(key, text_parts(data)) for key, data in texts]
        by_key = dict(files)
        self.parts = {key: by_key[key] for key in in_write_order(by_key)}
        if len(self.parts) < len(files) or self.parts.keys() & folders_of(self.parts):
            raise CheckpointError("Two parts of the export would write files of the same name. Nothing was written.")
        self.size = sum(part.size for parts in self.parts.values() for part in parts)
        self._records: dict[str, FileRecord] = {}

    def write(
        self, transaction: FolderTransaction, on_progress: ProgressCallback, *, before_configs: Callable[[], object]
    ) -> None:
        """Write every file. `before_configs` is called while no library would load the folder yet."""

        def advanced(count: int) -> None:
            transaction.lock.check(confirm=False)
            on_progress(count)

        with StreamWriter(transaction.store, advanced) as writer:

            def write_file(key: str) -> None:
                self._records[key] = writer.write(key, self.parts[key])

            transaction.write_files(self.parts, write_file, before_configs=before_configs)

    def contents(self, store: Store, provenance: dict[str, Any]) -> Contents:
        """Describe, for the manifest, the files that were written to this store."""
        entries = [self._entry(store, model, prefixes) for model, prefixes in self._models]
        return Contents(files=list(self._records.values()), entries=entries, provenance=provenance)

    def _entry(self, store: Store, model: PackagedModel, prefixes: Mapping[str, str]) -> EntryRecord:
        """Describe a model's tensors from the headers as they were written, which serves for copied files too."""
        numbers = {key: number for number, key in enumerate(self._records)}
        buffers = {
            w.prefix + name for w in model.weights for name, t in w.tensors.items() if getattr(t, "buffer", False)
        }
        records = []
        for key, prefix in prefixes.items():
            for name, tensor in read_tensor_file(Blob(store, key, self._records[key].size)).tensors.items():
                chunks = [
                    ChunkRecord(numbers[key], chunk.start, *chunk.region) for chunk in tensor.chunks if tensor.count
                ]
                encoded = msgspec.Raw(msgspec.json.encode(chunks))
                name = prefix + name
                records.append(TensorRecord(name, tensor.dtype.code, tensor.shape, encoded, buffer=name in buffers))
        return EntryRecord(
            model.name, "weights", records, layout=model.layout, folder=model.folder, details=model.details
        )

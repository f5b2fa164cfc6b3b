"""Weights without training state: a Transformers, Diffusers or adapter folder, or one safetensors file or index."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from restpoint._adapters.heads.file import HeadReader, is_head
from restpoint._foreign.base import ForeignEntry, ForeignReader
from restpoint._foreign.containers import TorchSaveFile
from restpoint._foreign.contents import as_state, weight_sets
from restpoint._foreign.folder import Folder
from restpoint._foreign.formats.lightning import LightningReader
from restpoint._foreign.formats.saved import SavedReader
from restpoint._foreign.values import plain
from restpoint._foreign.weights import INDEX, is_shard, main_files, read_weights, reads_as_safetensors, sets_in
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import Reader, Traits
from restpoint._format.tensors import StoredTensor
from restpoint._stores import Store


class ModelReader(ForeignReader):
    """Reads a model's folder, or one file of it. Its kind is that of its weights, so making one reads their headers."""

    traits = Traits(bare_weights=True, may_head_a_run=True)

    def __init__(self, folder: Folder, key: str | None = None) -> None:
        super().__init__(folder, key)
        self._sets = [read_weights(folder, key, "model")] if key else list(sets_in(folder))
        self._whole = _training_checkpoint(folder, self._sets[0])
        self.kind = str(self._main.layout)
        if self._whole:
            self.step = self._whole.step
        if self._whole and self.kind == Layout.MODULE:
            self.kind = self._whole.kind
        elif self.kind == Layout.MODULE:
            self.kind = "torch" if any(isinstance(c, TorchSaveFile) for c in self._main.containers) else "safetensors"

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        return bool(main_files(folder))

    @classmethod
    def recognises_file(cls, folder: Folder, key: str) -> bool:
        return _has_library_name(key) or reads_as_safetensors(key, folder.head(key))

    @classmethod
    def open_file(cls, folder: Folder, key: str) -> Reader:
        """Open a file of weights, or a head if its metadata says that it is one."""
        reader = cls(folder, key)
        is_bare = traits_of(reader._main.layout).whole_model and not _has_library_name(key)
        return (
            HeadReader(folder.store, key) if is_bare and is_head(reader._main.details.get("metadata", {})) else reader
        )

    @property
    def _main(self) -> ForeignEntry:
        return next(iter(self.entries.values()))

    def read_entries(self) -> Iterable[ForeignEntry]:
        first, *others = self._sets
        if self._whole:
            rest = [replace(entry, containers=first.containers) for entry in self._whole.entries.values()]
            if not first.tensors:  # The file has several sets of weights.
                return [*rest, *others]
            return [first, *others, *(entry for entry in rest if entry.role != "weights")]
        if others or first.layout != Layout.MODULE or first.value():
            return self._sets
        split = [replace(entry, containers=first.containers) for entry in weight_sets("model", first.tensors)]
        return split if len(split) > 1 else self._sets

    def places(self) -> list[Store]:
        # Bare weights do not make the folder around them theirs.
        keys = [key for container in self.containers for key in container.file_keys]
        return super().places() if any(key.endswith("config.json") for key in keys) else [*map(self.store.child, keys)]

    @property
    def metrics(self) -> Mapping[str, float]:
        return self._whole.metrics if self._whole else {}

    @property
    def details(self) -> Mapping[str, Any]:
        details = self._main.details
        own: dict[str, Any] = {key: plain(details[key]) for key in ("class", "metadata") if key in details}
        return {**(self._whole.details if self._whole else {}), **own}


def _training_checkpoint(folder: Folder, weights: ForeignEntry) -> SavedReader | None:
    """Open the file of these weights by its content, if it is no plain state dict, whatever its name promises."""
    file = weights.containers[0]
    if not isinstance(file, TorchSaveFile):
        return None
    tree = as_state(folder.torch_file(file.key).value)
    is_flat = any(isinstance(value, StoredTensor) and value in weights.tensors.values() for value in tree.values())
    if is_flat or not any(isinstance(value, dict) for value in tree.values()):
        return None
    reader = (LightningReader if LightningReader.recognises_file(folder, file.key) else SavedReader)(folder, file.key)
    return reader if reader.weight_sets() else None


def _has_library_name(key: str) -> bool:
    """Tell whether a file has a name that a library gives to an index, a shard or an adapter."""
    return bool(INDEX.fullmatch(key)) or is_shard(key) or key.startswith(("adapter_model.", "pytorch_lora_weights."))

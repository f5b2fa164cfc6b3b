"""Weights without training state: a Transformers, Diffusers or adapter folder, or one safetensors file or index."""

from collections.abc import Iterable, Mapping
from typing import Any

from restpoint._foreign.base import Folder, ForeignReader
from restpoint._foreign.contents import weight_sets
from restpoint._foreign.values import plain
from restpoint._foreign.weights import main_files, read_weights, sets_in
from restpoint._format.reader import StoredEntry, Traits
from restpoint._stores import Store


class ModelReader(ForeignReader):
    """With `key`, that file alone. Its kind is that of its weights, so making one reads their headers."""

    traits = Traits(bare_weights=True, may_head_a_run=True)
    may_head_a_run = True

    def __init__(self, folder: Folder, key: str | None = None) -> None:
        super().__init__(folder)
        self._key = key
        if key:
            self.location = self.store.locate(key)
            self.whole_folder = False
        layout = next(iter(self.entries.values())).layout
        container = "safetensors" if "safetensors" in folder.unsummed.values() else "torch"
        self.kind = container if layout == "module" else layout

    @staticmethod
    def recognises(folder: Folder) -> bool:
        return bool(main_files(folder))

    def read_entries(self) -> Iterable[StoredEntry]:
        found = [read_weights(self.folder, self._key, "model")] if self._key else list(sets_in(self.folder))
        if len(found) == 1 and found[0].layout == "module" and not found[0].value():
            split = list(weight_sets("model", found[0].tensors))
            return split if len(split) > 1 else found
        return found

    def places(self) -> list[Store]:
        if any(name.endswith("config.json") for name in self.folder.blobs):
            return super().places()
        return [self.store.child(name) for name in self.folder.blobs]

    @property
    def details(self) -> Mapping[str, Any]:
        own = next(iter(self.entries.values())).details
        return {key: plain(own[key]) for key in ("class", "metadata") if key in own}

"""Opens the folders that an export takes files from: a base, a processor, a bundle, or a checkpoint's own."""

import re
from collections.abc import Mapping
from functools import cached_property

from restpoint._errors import DamagedError, NotFoundError
from restpoint._foreign.base import ForeignEntry
from restpoint._foreign.folder import Folder
from restpoint._foreign.formats.pipeline import PIPELINE_INDEX
from restpoint._foreign.locate import open_reader
from restpoint._foreign.weights import main_files, read_weights
from restpoint._format.blobs import Blob
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import Reader
from restpoint._format.tensors import StoredTensor
from restpoint._hf.skeleton import Config
from restpoint._native.folders import MARKER
from restpoint._native.reader import NativeReader
from restpoint._stores import Listing, Location, Store, join, source_at

CONFIG = "config.json"
_OWN_CONFIG = re.compile(r"(?!adapter_|train|.*tokenizer_|.*processor_)\w+_config\.json")


class ModelFolder(Folder):
    """A folder as a loader sees it: its configs, its main weights and its own code."""

    def __init__(
        self,
        store: Store,
        listing: Listing | None = None,
        checked: Mapping[str, Blob] | None = None,
        reader: Reader | None = None,
    ) -> None:
        """`reader` has the weights if the store is a lone file, which stands for a folder with nothing else."""
        super().__init__(store, listing, checked)
        self._reader = reader

    def __str__(self) -> str:
        return self.store.location

    def tree(self) -> dict[str, Blob]:
        """List every file at any depth, except hidden ones and restpoint's own."""
        below = {join(name, key): blob for name in self.folders for key, blob in self.child(name).tree().items()}
        return {key: blob for key, blob in self.files.items() if not key.startswith((".", "restpoint."))} | below

    def config(self, name: str = CONFIG) -> Config | None:
        """Read a JSON config, or return None if the folder has no such file."""
        return self.json(name) if name in self.files else None

    @property
    def is_pipeline(self) -> bool:
        return PIPELINE_INDEX in self.files

    @property
    def is_checksummed(self) -> bool:
        """Whether restpoint wrote it, as a checkpoint or an export."""
        return bool(self._checked)

    @property
    def has_weights(self) -> bool:
        return self._reader is not None or self._main is not None

    @property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """The weights that the folder's library would load. Only headers are read."""
        if self._reader is not None:
            return self._reader.weight_set().tensors
        return self._weights.tensors if self._weights else {}

    @property
    def weight_files(self) -> dict[str, Blob]:
        """The files that hold `tensors`, with their index."""
        used = {chunk.blob for tensor in self.tensors.values() for chunk in tensor.chunks}
        keys = self._weights.file_keys if self._weights else []
        return {key: blob for key in keys if (blob := self.blob(key)) in used or key == self._main}

    def side_files(self) -> dict[str, Blob]:
        """List what a loader reads beside the config and the weights: further configs, and the model's own code."""
        return {name: blob for name, blob in self.files.items() if _OWN_CONFIG.fullmatch(name)} | self.code()

    def code(self) -> dict[str, Blob]:
        """List the Python files, if a config tells the loader to run code from the folder."""
        code = {name: blob for name, blob in self.files.items() if name.endswith(".py")}
        configs = (self.json(name) for name in self.files if name.endswith("config.json"))
        return code if code and any("auto_map" in config for config in configs) else {}

    @cached_property
    def _main(self) -> str | None:
        """The file or the index of the model's weights. An adapter's file does not count."""
        if found := main_files(self):
            return next((key for key in found if "adapter_" not in key and "_weights." not in key), None)
        loose = [name for name in self.files if name.endswith(".safetensors")]
        return loose[0] if len(loose) == 1 else None

    @cached_property
    def _weights(self) -> ForeignEntry | None:
        return read_weights(self, self._main, "model") if self._main else None


def open_folder(spec: Location, revision: str | None = None) -> ModelFolder:
    """Open the folder at a path, URL or Hub id. A file stands for a folder with nothing but those weights."""
    store = source_at(spec, revision)
    listing = store.list()
    if MANIFEST in listing.files:
        return ModelFolder(store, listing, NativeReader(store, listing).files)
    if MARKER in listing.files:
        raise DamagedError(f"{store.location} was never finished, so it cannot be a part of an export.")
    if listing.files or listing.folders:
        return ModelFolder(store, listing)
    parent, name = store.split()
    if not name or parent.size(name) is None:
        raise NotFoundError(f"There is nothing in {store.location}.")
    return ModelFolder(store, listing, reader=open_reader(store))


def folder_of(reader: Reader, name: str = "") -> ModelFolder:
    """Open a checkpoint's folder, or one of its subfolders. Files with checksums are read through them."""
    return ModelFolder(reader.store, checked=reader.files if reader.traits.checksummed else None).child(name)

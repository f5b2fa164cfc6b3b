"""A folder that an export takes files from: a base, a processor, a bundle, or a checkpoint's own."""

import re
from collections.abc import Mapping
from functools import cached_property

from restpoint._errors import DamagedError, NotFoundError
from restpoint._export.configs import Config, read_config
from restpoint._foreign.folder import Folder
from restpoint._foreign.locate import open_reader
from restpoint._foreign.weights import main_files, read_weights
from restpoint._format.blobs import Blob, is_safe_key
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import Reader
from restpoint._format.tensors import StoredTensor
from restpoint._native.folders import MARKER
from restpoint._native.reader import NativeReader
from restpoint._stores import Location, Store, join, source_at

CONFIG = "config.json"
PIPELINE_INDEX = "model_index.json"
_OWN_CONFIG = re.compile(r"(?!adapter_|train|.*tokenizer_|.*processor_)\w+_config\.json")


class ModelFolder:
    def __init__(self, store: Store, checked: Mapping[str, Blob] | None = None, reader: Reader | None = None) -> None:
        """`checked` has the files that are read through checksums. `reader` has the weights, if they are one file."""
        self.store = store
        self._checked = checked or {}
        self._reader = reader
        self._files = Folder(store, checked=checked)

    def __str__(self) -> str:
        return self.store.location

    @cached_property
    def files(self) -> dict[str, Blob]:
        """Those directly in the folder. One that a manifest lists counts even if it is gone, so that this shows."""
        listed = {name: Blob(self.store, name, size) for name, size in sorted(self._files.list().files.items())}
        return listed | {key: blob for key, blob in self._checked.items() if "/" not in key}

    @property
    def folders(self) -> list[str]:
        return [name for name in self._files.list().folders if not name.startswith(".")]

    def child(self, name: str) -> "ModelFolder":
        prefix = f"{name}/"
        inner = {key.removeprefix(prefix): blob for key, blob in self._checked.items() if key.startswith(prefix)}
        return ModelFolder(self.store.child(name), inner) if name else self

    def tree(self) -> dict[str, Blob]:
        """Every file at any depth, but hidden ones and our own."""
        below = {join(name, key): blob for name in self.folders for key, blob in self.child(name).tree().items()}
        return {key: blob for key, blob in self.files.items() if not key.startswith((".", "restpoint."))} | below

    def config(self, name: str = CONFIG) -> Config | None:
        return read_config(self.files[name]) if name in self.files else None

    @property
    def is_pipeline(self) -> bool:
        return PIPELINE_INDEX in self.files

    def components(self) -> list[str]:
        """A pipeline's parts. One that was left out is [null, null] in its index."""
        names = [
            name
            for name, value in (self.config(PIPELINE_INDEX) or {}).items()
            if isinstance(value, list) and len(value) == 2 and all(value) and not name.startswith("_")
        ]
        for name in names:
            if not is_safe_key(name):
                raise self.files[PIPELINE_INDEX].damaged(f"names the part {name!r}, which leads out of the folder")
        return names

    @property
    def has_weights(self) -> bool:
        return self._reader is not None or self._main is not None

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """The weights that the folder's library would load. Only headers are read."""
        if self._reader is not None:
            return self._reader.weight_set().tensors
        return {} if self._main is None else read_weights(self._files, self._main, "model").tensors

    @property
    def weight_files(self) -> dict[str, Blob]:
        """The files that hold `tensors`, with their index."""
        used = {chunk.blob for tensor in self.tensors.values() for chunk in tensor.chunks}
        keys = read_weights(self._files, self._main, "model").file_keys if self._main and not self._reader else []
        return {key: blob for key in keys if (blob := self._files.blob(key)) in used or key == self._main}

    def side_files(self) -> dict[str, Blob]:
        """What a loader reads beside the config and the weights: further configs, and the model's own code."""
        return {name: blob for name, blob in self.files.items() if _OWN_CONFIG.fullmatch(name)} | self.code()

    def code(self) -> dict[str, Blob]:
        code = {name: blob for name, blob in self.files.items() if name.endswith(".py")}
        configs = (self.config(name) or {} for name in self.files if name.endswith("config.json"))
        return code if code and any("auto_map" in config for config in configs) else {}

    @cached_property
    def _main(self) -> str | None:
        keys = [key for key in main_files(self._files) if "adapter_" not in key and "_weights." not in key]
        loose = [name for name in self.files if name.endswith(".safetensors") and not main_files(self._files)]
        return keys[0] if keys else loose[0] if len(loose) == 1 else None


def open_folder(spec: Location, revision: str | None = None) -> ModelFolder:
    """The folder at a path, URL or Hub id. A file stands for a folder with nothing but those weights."""
    store = source_at(spec, revision)
    listing = store.list()
    if MANIFEST in listing.files:
        return ModelFolder(store, NativeReader(store, listing).files)
    if MARKER in listing.files:
        raise DamagedError(f"{store.location} was never finished, so it cannot be a part of an export.")
    if listing.files or listing.folders:
        return ModelFolder(store)
    parent, name = store.split()
    if not name or parent.size(name) is None:
        raise NotFoundError(f"There is nothing in {store.location}.")
    return ModelFolder(store, reader=open_reader(store))


def folder_of(reader: Reader, name: str = "") -> ModelFolder:
    return ModelFolder(reader.store, reader.files if reader.traits.checksummed else None).child(name)

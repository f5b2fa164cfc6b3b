"""Lays out on the local disk the files from which a library loads a model, with or without an adapter."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from restpoint._adapters.detect import PEFT_CONFIG
from restpoint._adapters.loadable import without_stale_ranks
from restpoint._adapters.names import PEFT_PREFIX, TRAINED
from restpoint._adapters.parts import Adapter
from restpoint._export.folder import CONFIG, ModelFolder
from restpoint._export.package import PackagedWeights, is_weight_file
from restpoint._export.processors import processor_files
from restpoint._export.stream import tensor_parts
from restpoint._foreign.formats.pipeline import components
from restpoint._format.blobs import Blob
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._hf.config import library_of
from restpoint._hf.skeleton import Config
from restpoint._log import size_text
from restpoint._native.stream import StreamWriter, copy_parts
from restpoint._progress import no_progress
from restpoint._stores import LocalStore, Store

GENERATION_CONFIG = "generation_config.json"


class CannotLoadError(Exception):
    """No installed library can load or run this model. That says nothing against the model."""


class AdapterRecipe(msgspec.Struct):
    """An adapter, and the library that puts it on its model."""

    library: Literal["peft", "diffusers", "lycoris"]
    path: str
    """PEFT's folder, or the others' file."""
    replaces: list[str] = []
    """The tensors of the model that it holds whole, so that the base may lack them."""
    modules: int = 0
    """How many modules it adapts. Diffusers only warns of those that it cannot place."""
    multiplier: float = 1.0
    pipeline: str | None = None
    """For Diffusers, the pipeline whose `load_lora_weights` takes the file. Without one, the model itself does."""
    component: str = ""


class Recipe(msgspec.Struct):
    """How to load one model: `from_pretrained` on a folder, then the trained tensors, then the adapter."""

    folder: str
    trained: str | None = None
    """A safetensors file with tensors that replace the folder's."""
    adapter: AdapterRecipe | None = None
    average: "list[tuple[Recipe, float]]" = []
    """If given, the model is the mean of these, by their shares. The last one gives it its config."""
    newest: int = 0
    """Which of `average` gives it its integer buffers."""


class Scratch:
    """A temporary folder. Local files are linked into it, and others are copied."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._pipelines: dict[str, str] = {}

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self._path)

    def folder_with(self, files: Mapping[str, Blob | Config], folder: str | None = None) -> str:
        """Put stored files and configs in a folder, by default a new one, and return its path."""
        store = LocalStore(folder or self.new_folder())
        with StreamWriter(store, no_progress, sha256=False) as writer:
            for key, file in files.items():
                if not isinstance(file, Blob):
                    store.publish(key, json.dumps(file).encode())
                elif isinstance(file.source, LocalStore):
                    os.makedirs(os.path.dirname(store.locate(key)), exist_ok=True)
                    os.symlink(os.path.abspath(file.source.locate(file.key)), store.locate(key))
                else:
                    writer.write(key, copy_parts(file))
        return store.location

    def copy_of(self, store: Store) -> str:
        """Return a local folder with a store's files, without any training state. A local one is not copied."""
        if isinstance(store, LocalStore):
            return os.path.abspath(store.location)
        sizes = {key: size for key, size in store.walk().items() if not key.startswith(("state/", "."))}
        return self.folder_with({key: Blob(store, key, size) for key, size in sizes.items()})

    def tensor_file(
        self,
        name: str,
        tensors: Mapping[str, StoredTensor],
        metadata: Mapping[str, str] | None = None,
        folder: str | None = None,
    ) -> str:
        """Write tensors as they are to a safetensors file, by default in a new folder, and return the file's path."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size > 0.9 * shutil.disk_usage(self._path).free:
            raise CannotLoadError(f"the temporary folder has no room for a copy of {size_text(size)}. Set TMPDIR")
        store = LocalStore(folder or self.new_folder())
        weights = PackagedWeights(name, dict(tensors), metadata=dict(metadata or {}))
        with StreamWriter(store, no_progress, sha256=False) as writer:
            writer.write(name, tensor_parts(weights, tensors, set()))
        return store.locate(name)

    def model_folder(
        self,
        tensors: Mapping[str, StoredTensor],
        home: ModelFolder | None,
        config: Config,
        more: Mapping[str, Blob | Config] | None = None,
        folder: str | None = None,
    ) -> str:
        """Make a folder for `from_pretrained`. The weight files of `home` are used if they are just these tensors."""
        name = traits_of(library_of(config)).file
        files: dict[str, Blob | Config] = {**(processor_files(home) | home.code() if home else {}), **(more or {})}
        files[CONFIG] = config
        if home is not None and _holds(home, tensors, name):
            return self.folder_with({**files, **home.weight_files}, folder)
        return self.folder_with(files, os.path.dirname(self.tensor_file(name, tensors, folder=folder)))

    def pipeline_folder(self, base: ModelFolder) -> str:
        """Make a folder with just the files of a pipeline that its loader reads. It is made only once."""
        if str(base) not in self._pipelines:
            top = self.folder_with({key: blob for key, blob in base.files.items() if key.endswith((".json", ".py"))})
            for name in components(base):
                part, folder = base.child(name), os.path.join(top, name)
                files = {key: blob for key, blob in part.tree().items() if not is_weight_file(key)}
                if part.has_weights:
                    self.model_folder(part.tensors, part, part.config() or {}, files, folder)
                else:
                    self.folder_with(files, folder)
            self._pipelines[str(base)] = top
        return self._pipelines[str(base)]

    def peft_adapter(self, adapter: Adapter, **settings: Any) -> AdapterRecipe:
        """Lay an adapter out as PEFT saves it."""
        is_bare = not any(key.startswith("base_model.") for key in adapter.tensors)
        prefix = PEFT_PREFIX if is_bare and adapter.kind == "lora" else ""
        tensors = {prefix + key: tensor for key, tensor in adapter.tensors.items()}
        folder = os.path.dirname(self.tensor_file(traits_of(Layout.PEFT).file, tensors))
        self.folder_with({PEFT_CONFIG: without_stale_ranks(adapter.config or {}, tensors) | settings}, folder)
        return AdapterRecipe("peft", folder, list(adapter.replacements))

    def trained_file(self, entry: StoredEntry, adapter: Adapter) -> str | None:
        """Write the trained tensors that an adapter's own file has no place for, if there are any."""
        beside = {id(tensor) for name, tensor in entry.tensors.items() if name.startswith(TRAINED)}
        tensors = {name: t for name, t in adapter.replacements.items() if id(t) in beside or not adapter.tensors}
        return self.tensor_file("trained.safetensors", tensors) if tensors else None


def _holds(folder: ModelFolder, tensors: Mapping[str, StoredTensor], file: str) -> bool:
    """Tell whether a folder's weights are these tensors, under their names and in files that a library looks for."""

    def places(of: Mapping[str, StoredTensor]) -> set[tuple[str, int]]:
        return {(chunk.blob.source.locate(chunk.blob.key), chunk.start) for t in of.values() for chunk in t.chunks}

    if not {file, f"{file}.index.json"} & folder.weight_files.keys():
        return False
    return folder.tensors.keys() <= tensors.keys() and places(folder.tensors) == places(tensors)

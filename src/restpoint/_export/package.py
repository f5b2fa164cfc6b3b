"""The description of all that an export will write. Building one reads headers and configs, and writes nothing."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from restpoint._errors import CheckpointError
from restpoint._export.left_out import LeftOut, Reason, Supplier
from restpoint._format.blobs import Blob
from restpoint._format.computed import AnyTensor, is_castable
from restpoint._format.dtypes import DType
from restpoint._format.tensorfile import nbytes
from restpoint._format.tensors import Shape
from restpoint._stores import join


@dataclass
class PackagedWeights:
    """One model's tensors, to be written as `key`, or as shards and an index that are named after it."""

    key: str
    tensors: dict[str, AnyTensor]
    dtypes: dict[str, DType] = field(default_factory=dict)
    """The dtype of each tensor that is cast."""
    metadata: dict[str, str] = field(default_factory=dict)
    whole: bool = False
    """Whether it must stay one file, because its library loads no shards."""
    prefix: str = ""
    """What the manifest puts before each name."""

    def dtype_of(self, name: str) -> DType:
        return self.dtypes.get(name, self.tensors[name].dtype)

    def sizes(self) -> dict[str, int]:
        return {name: nbytes((self.dtype_of(name), tensor.shape)) for name, tensor in self.tensors.items()}

    def main_dtype(self) -> DType | None:
        return main_dtype({name: (self.dtype_of(name), tensor.shape) for name, tensor in self.tensors.items()})


@dataclass
class PackagedModel:
    """A set of weights in the export: written anew, or lying in safetensors files that are `copied` as they are."""

    name: str
    folder: str
    layout: str
    weights: list[PackagedWeights] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Package:
    """The models and the other files of an export. `copies` are taken as they are, and `texts` are written anew."""

    models: list[PackagedModel] = field(default_factory=list)
    copies: dict[str, Blob] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)
    left_out: LeftOut = field(default_factory=LeftOut)
    carried: dict[Supplier, list[str]] = field(default_factory=dict)
    """The files and tensors that ship although restpoint does not know what they are for."""
    moved: set[str] = field(default_factory=set)
    """The checkpoint's files that ship in another folder, as a pipeline's tokenizer does."""
    further_entries: set[str] = field(default_factory=set)
    """The entries of the checkpoint whose tensors ship in a sub-folder, in the place of a stock part's."""

    def leave_out(self, place: Supplier, reason: Reason, names: Iterable[str]) -> None:
        """Record that these tensors, entries, files or folders do not ship."""
        self.left_out.add(place, reason, names)

    def has(self, name: str) -> bool:
        """Tell whether it holds a file, or anything in a folder whose name is given with a slash."""
        keys = [*self.copies, *self.texts, *(weights.key for model in self.models for weights in model.weights)]
        return any(key.startswith(name) for key in keys) if name.endswith("/") else name in keys

    def config_at(self, folder: str) -> dict[str, Any] | None:
        """Read the config.json that it holds in a folder."""
        key = join(folder, "config.json")
        config = (
            json.loads(self.texts[key])
            if key in self.texts
            else self.copies[key].json()
            if key in self.copies
            else None
        )
        return config if isinstance(config, dict) else None

    def add(self, key: str, content: Blob | bytes | Mapping[str, Any]) -> None:
        """Add a file to copy, bytes to write, or a config to write as JSON."""
        if key in self.copies or key in self.texts:
            raise CheckpointError(f"Two parts of the export would both write {key}. Nothing was written.")
        if isinstance(content, Blob):
            self.copies[key] = content
        elif isinstance(content, bytes):
            self.texts[key] = content
        else:
            self.texts[key] = json.dumps(content, indent=2).encode() + b"\n"

    def drop_weights(self) -> None:
        """Remove the weights, and keep every other file."""
        self.copies = {key: blob for key, blob in self.copies.items() if not is_weight_file(key)}
        self.models = []


def is_weight_file(key: str) -> bool:
    """Tell from its name whether a file holds tensors, or is an index of files that do."""
    suffixes = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".onnx_data", ".gguf")
    return key.endswith(suffixes) or any(f"{suffix}.index." in key for suffix in suffixes)


def main_dtype(specs: Mapping[str, tuple[DType, Shape]]) -> DType | None:
    """Return the float dtype that most values have."""
    counts: Counter[DType] = Counter()
    for dtype, shape in specs.values():
        if is_castable(dtype):
            counts[dtype] += nbytes((dtype, shape)) // dtype.size
    return counts.most_common(1)[0][0] if counts else None

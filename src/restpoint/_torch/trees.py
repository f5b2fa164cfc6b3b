"""Encodes trees of values as JSON, with torch's types added to those of the format."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from restpoint._format.dtypes import Array
from restpoint._format.tree import Encoder
from restpoint._torch.shards import GlobalTensor, LiveTensor
from restpoint._torch.tensors import TiedTensorIndex, flattened, is_sharded, local, local_region, unsavable
from restpoint._torch.wrappers import is_omegaconf


class _TorchEncoder(Encoder):
    def __init__(self, label: str, prefix: str, libraries: Collection[str], may_pack: bool) -> None:
        super().__init__(label, may_pack=may_pack)
        self.tensors: dict[str, LiveTensor] = {}
        self._prefix = prefix
        self._libraries = libraries
        self._objects: set[int] = set()
        self._tied = TiedTensorIndex()

    def encode(self, value: Any, path: str = "", depth: int = 0) -> Any:
        if type(value) is torch.Tensor and not unsavable(value):  # Most of an optimizer's leaves.
            return {"$": "tensor", "v": self._keep(value, path)}
        return Encoder.encode(self, value, path, depth)  # `super` would add a tenth to each leaf.

    def keep_array(self, array: Array, path: str) -> str:
        return self._keep(torch.from_numpy(np.require(array, requirements=["C", "A", "W"])), path)

    def encode_other(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            if value.is_sparse:
                parts = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
                return {"$": "sparse", "v": self.encode(parts, path, depth)}
            if is_sharded(value) and flattened(local(value)) is not None:
                # Quantised blocks cannot be cut anew, so each rank keeps its own.
                place = self.encode(tuple(local_region(value)), path, depth)
                return self.instance("own shard", value, place, self.encode(local(value), path, depth))
            if (flat := flattened(value)) is not None:
                parts = [*flat, tuple(value.shape), value.stride()]
                return self.instance("tensor subclass", value, *(self.encode(part, path, depth) for part in parts))
            if cause := unsavable(value):
                raise self.refusal(path, cause)
            tree = {"$": "tensor", "v": self._keep(value, path)}
            return {"$": "parameter", "v": [tree, value.requires_grad]} if type(value) is torch.nn.Parameter else tree
        if isinstance(value, GlobalTensor):
            return {"$": "tensor", "v": self._keep(value, path)}
        if isinstance(value, torch.dtype):
            return {"$": "dtype", "v": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"$": "device", "v": str(value)}
        if isinstance(value, torch.Size):
            return {"$": "size", "v": list(value)}
        if is_omegaconf(value):
            return self.encode(dict(value) if isinstance(value, Mapping) else list(value), path, depth)
        if hasattr(value, "state_dict") or isinstance(value, torch.Generator):
            raise self.refusal(path, f"a {type(value).__name__} needs a name of its own at the top of the state")
        if is_record_of(type(value), self._libraries):
            if id(value) in self._objects:
                raise self.refusal(path, f"one {type(value).__name__} stands in two places, and would come back as two")
            self._objects.add(id(value))
            return self.instance("object", value, self.encode(vars(value), path, depth))
        return super().encode_other(value, path, depth)

    def _keep(self, tensor: LiveTensor, path: str) -> str:
        name = self._prefix + (path.lstrip("/") or "value")
        while name in self.tensors:  # The keys 1 and "1" have the same path.
            name += "'"
        first = self._tied.first_name(tensor, name)
        self.tensors.setdefault(first, tensor)
        return first


def is_record_of(kind: type, libraries: Collection[str]) -> bool:
    """Tell whether a class is from one of these packages, and its objects are nothing but their attributes."""
    methods = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__del__")
    return kind.__module__.partition(".")[0] in libraries and not any(
        name in vars(base) for base in kind.__mro__[:-1] for name in methods if base.__module__ not in ("abc", "typing")
    )


def encode_tree(
    value: Any, entry: str, *, prefix: str = "", libraries: Collection[str] = (), may_pack: bool = False
) -> tuple[Any, dict[str, LiveTensor]]:
    """Encode a value as a JSON tree, and return that with the live tensors that it refers to by name.

    Simple objects of the packages in `libraries` are encoded as their attributes. `may_pack` is that of `Encoder`.
    """
    encoder = _TorchEncoder(entry, prefix, libraries, may_pack)
    return encoder.encode_root(value), encoder.tensors

"""Encodes trees of values as JSON, with torch's types added to those of the format."""

from typing import Any

import numpy as np
import torch

from restpoint._format.dtypes import Array
from restpoint._format.tree import Encoder
from restpoint._torch.shards import GlobalTensor, LiveTensor
from restpoint._torch.tensors import TiedTensorIndex, unsavable


class _TorchEncoder(Encoder):
    def __init__(self, label: str, prefix: str) -> None:
        super().__init__(label)
        self.tensors: dict[str, LiveTensor] = {}
        self._prefix = prefix
        self._tied = TiedTensorIndex()

    def encode(self, value: Any, path: str = "", depth: int = 0) -> Any:
        if type(value) is torch.Tensor and not unsavable(value):  # Most of an optimizer's leaves.
            return {"$": "tensor", "v": self._keep(value, path)}
        return super().encode(value, path, depth)

    def keep_array(self, array: Array, path: str) -> str:
        return self._keep(torch.from_numpy(np.require(array, requirements=["C", "A", "W"])), path)

    def encode_other(self, value: object, path: str, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            if value.is_sparse:
                parts = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
                return {"$": "sparse", "v": self.encode(parts, path, depth)}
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
        if hasattr(value, "state_dict") or isinstance(value, torch.Generator):
            raise self.refusal(path, f"a {type(value).__name__} needs a name of its own at the top of the state")
        return super().encode_other(value, path, depth)

    def _keep(self, tensor: LiveTensor, path: str) -> str:
        name = self._prefix + (path.lstrip("/") or "value")
        while name in self.tensors:  # The keys 1 and "1" have the same path.
            name += "'"
        first = self._tied.first_name(tensor, name)
        self.tensors.setdefault(first, tensor)
        return first


def encode_tree(value: Any, entry: str, *, prefix: str = "") -> tuple[Any, dict[str, LiveTensor]]:
    """Encode a value as a JSON tree, and return that with the live tensors that it refers to by name."""
    encoder = _TorchEncoder(entry, prefix)
    return encoder.encode(value), encoder.tensors

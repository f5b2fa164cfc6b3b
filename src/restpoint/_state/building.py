"""Rebuilds a saved tree as `torch.load` would give it: new containers, and new tensors with their saved strides."""

from collections import namedtuple
from collections.abc import Callable, Collection, Mapping
from enum import Enum, Flag
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from restpoint._device import accelerator_kind
from restpoint._format.tensors import StoredTensor
from restpoint._format.tree import Tagged, fields_of
from restpoint._state.classes import KnownClasses
from restpoint._torch.shards import GlobalTensor
from restpoint._torch.tensors import (
    TORCH_DTYPES,
    advise_huge_pages,
    flattened,
    is_sharded,
    local,
    local_region,
    read_tensor,
)
from restpoint._torch.trees import is_record_of
from restpoint._torch.wrappers import is_omegaconf
from restpoint._trees import KeyPath, tree_map, value_at

if TYPE_CHECKING:
    from restpoint._state.plan import RestorePlan

Reuse = Callable[[KeyPath, StoredTensor, torch.Tensor], bool]
"""Given a path, the stored tensor and the live one there, it plans to fill the live one and says so, or declines."""
_PLAIN = (dict, list, type(None))
_AS_STORED = {bool, int, float, str, type(None), np.ndarray}


class TreeBuilder:
    """Builds one saved tree for `RestorePlan.build`, which describes the arguments."""

    def __init__(
        self,
        plan: "RestorePlan",
        label: str,
        live: Any,
        like: torch.Tensor | None,
        reuse: Reuse | None,
        libraries: Collection[str],
    ) -> None:
        self._plan = plan
        self._label = label
        self._live = live
        self._like = None if like is None or torch.nn.parameter.is_lazy(like) else like
        self._reuse = reuse
        self._libraries = libraries
        self._classes = KnownClasses(live)

    def build(self, saved: Any, path: KeyPath = ()) -> Any:
        return tree_map(self._leaf, saved, keys=True, path=path, container=self._container, plain=_AS_STORED)

    def _name(self, path: KeyPath) -> str:
        return ".".join((self._label, *map(str, path)))

    def _container(self, built: Any, path: KeyPath) -> Any:
        if type(built) not in (dict, list) or type(live := value_at(self._live, path)) in _PLAIN:
            return built
        fits = isinstance(live, Mapping) == isinstance(built, dict)
        return type(live)(built) if fits and is_omegaconf(live) else built

    def _leaf(self, leaf: Any, path: KeyPath) -> Any:
        if isinstance(leaf, StoredTensor):
            return self._tensor(leaf, path)
        if not isinstance(leaf, Tagged):
            return leaf
        if leaf.tag == "dtype":
            return self._dtype(leaf.content, path)
        if leaf.tag == "device":
            return torch.device(leaf.content)
        if leaf.tag == "size":
            return torch.Size(leaf.content)
        builders: dict[str, Callable[..., Any]] = {
            "parameter": self._parameter,
            "sparse": self._sparse,
            "enum": self._enum,
            "named tuple": self._named_tuple,
            "tensor subclass": self._subclass,
            "object": self._object,
            "own shard": self._own_shard,
        }
        return builders[leaf.tag](path, *leaf.content)

    def _tensor(self, stored: StoredTensor, path: KeyPath) -> Any:
        plan, live = self._plan, value_at(self._live, path)
        if isinstance(live, GlobalTensor):  # Only its engine could make another.
            plan.fill(self._name(path), stored, live)
            return live
        if self._reuse and isinstance(live, torch.Tensor) and not live.is_sparse and self._reuse(path, stored, live):
            plan.built.setdefault(stored, live)
            return live
        return plan.new_tensor(stored, like=self._like, live=live)

    def _dtype(self, name: str, path: KeyPath) -> Any:
        dtype = vars(torch).get(name)
        if not isinstance(dtype, torch.dtype):
            self._plan.mismatch(f"{self._name(path)} is the dtype {name}, which this torch does not have")
        return dtype

    def _parameter(self, path: KeyPath, stored: StoredTensor, requires_grad: bool) -> Any:
        tensor = self._tensor(stored, path)
        return tensor if tensor is value_at(self._live, path) else torch.nn.Parameter(tensor, requires_grad)

    def _sparse(
        self, path: KeyPath, indices: StoredTensor, values: StoredTensor, shape: list[int], coalesced: bool
    ) -> torch.Tensor:
        sparse = torch.sparse_coo_tensor(
            read_tensor(indices), read_tensor(values), shape, is_coalesced=coalesced, check_invariants=True
        )
        return sparse.to(_device_for(values, self._like, value_at(self._live, path)))

    def _enum(self, path: KeyPath, module: str, name: str, member: str | None, value: Any) -> Any:
        kind = self._classes.find(Enum, module, name, value_at(self._live, path))
        if kind is None:
            self._note_unknown(path, f"the enum {module}.{name}", "its name" if value is None else "its value")
            return member if value is None else value
        if member in kind.__members__:
            return kind[member]
        if issubclass(kind, Flag) and not value & ~sum({flag.value for flag in kind.__members__.values()}):
            return kind(value)
        return self._plan.mismatch(f"{self._name(path)} is {name}.{member} in the checkpoint, which {name} lacks here")

    def _named_tuple(self, path: KeyPath, module: str, name: str, fields: tuple[str, ...], values: Any) -> Any:
        kind = self._classes.find(tuple, module, name, value_at(self._live, path))
        if kind is None:
            self._note_unknown(path, f"the named tuple {module}.{name}", "another named tuple with the same fields")
            kind = _stand_in(fields)
        elif fields_of(kind) != fields:
            return self._plan.mismatch(
                f"{self._name(path)} has the fields {list(fields)} in the checkpoint, {list(fields_of(kind))} here"
            )
        return getattr(kind, "_make", kind)([self.build(item, (*path, index)) for index, item in enumerate(values)])

    def _subclass(
        self, path: KeyPath, module: str, name: str, inner: dict[str, Any], context: Any, shape: Any, strides: Any
    ) -> Any:
        kind = self._classes.find(torch.Tensor, module, name, value_at(self._live, path))
        if not hasattr(kind, "__tensor_unflatten__"):
            return self._plan.mismatch(f"{self._name(path)} is a {module}.{name}; import that class before restoring")
        parts = {key: self.build(item, (*path, key)) for key, item in inner.items()}
        tensor = kind.__tensor_unflatten__(parts, self.build(context, path), torch.Size(shape), strides)
        kept, _ = flattened(tensor) or ({}, None)
        for key, part in kept.items():
            if part is not parts[key] and isinstance(
                inner[key], StoredTensor
            ):  # It copied a tensor that is still empty.
                self._plan.fill(self._name((*path, key)), inner[key], part)
        return tensor

    def _own_shard(self, path: KeyPath, _module: str, _name: str, region: Any, shard: Tagged) -> Any:
        like: Any = self._like
        if not is_sharded(like) or tuple(local_region(like)) != region:
            return self._plan.mismatch(
                f"{self._name(path)} was saved as each rank's own quantised shard, and is sharded otherwise here"
            )
        values = TreeBuilder(self._plan, self._name(path), None, local(like), None, ()).build(shard)
        if values is None:
            return None
        return type(like).from_local(values, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())

    def _object(self, path: KeyPath, module: str, name: str, attributes: dict[str, Any]) -> Any:
        kind = self._classes.find(object, module, name, value_at(self._live, path))
        if kind is None or not is_record_of(kind, self._libraries):
            return self._plan.mismatch(f"{self._name(path)} is a {module}.{name}, which its library does not have here")
        built = object.__new__(kind)
        vars(built).update(self.build(attributes, path))
        return built

    def _note_unknown(self, path: KeyPath, what: str, instead: str) -> None:
        self._plan.note(
            f"{self._name(path[:1])} holds {what}, which the state does not show and the script has not defined "
            f"exactly once. It comes back as {instead}."
        )


@cache
def _stand_in(fields: tuple[str, ...]) -> Any:
    return namedtuple("Restored", fields, rename=True)


def empty_for(stored: StoredTensor, strides: Any, like: torch.Tensor | None, live: Any) -> torch.Tensor:
    """Allocate a tensor for a stored one, on the device and with the sharding of `live` or else of `like`."""
    dtype, device = TORCH_DTYPES[stored.dtype], _device_for(stored, like, live)
    if like is not None and stored.shape and is_sharded(like):
        fits = stored.shape == like.shape
        tensor = torch.empty_like(like, dtype=dtype) if fits else like.new_empty(stored.shape, dtype=dtype)
    elif is_sharded(live) and stored.shape == live.shape:
        tensor = torch.empty_like(live, dtype=dtype)
    elif like is not None and stored.shape == like.shape and strides is None:
        tensor = torch.empty_like(like, dtype=dtype, device=device)
    elif strides and (device.type == "cpu" or all(strides)):  # torch refuses to copy into an expanded tensor.
        tensor = torch.empty_strided(stored.shape, strides, dtype=dtype, device=device)
    else:
        tensor = torch.empty(stored.shape, dtype=dtype, device=device)
    advise_huge_pages(local(tensor))
    return tensor


def _device_for(stored: StoredTensor, like: torch.Tensor | None, live: Any) -> torch.device:
    if isinstance(live, torch.Tensor) and not live.is_meta:
        return live.device
    if like is not None and (stored.shape or stored.device != "cpu"):
        return like.device
    accelerator = accelerator_kind() if stored.device != "cpu" and torch.accelerator.is_available() else None
    return accelerator or torch.device("cpu")

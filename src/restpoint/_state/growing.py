"""Enlarges stored tensors to the shape of live ones that have grown, as an embedding does when tokens are added.

A grown tensor has the saved chunks, and chunks in memory for the rest. So filling, resharding and the read-back treat
it like any other.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from restpoint._format.blobs import MemorySource
from restpoint._format.tensors import Region, Shape, StoredChunk, StoredTensor
from restpoint._format.tree import Tagged
from restpoint._state.skipping import means
from restpoint._torch.shards import LiveTensor, local_parts
from restpoint._torch.tensors import TORCH_DTYPES, as_bits, identity, unsavable
from restpoint._trees import KeyPath, leaves, tree_map, value_at

_MOMENT = re.compile(r"(max_)?exp_(avg|inf)\w*|momentum(_buffer)?|square_avg|grad_avg|acc_delta|sum")
"""The optimizer states that begin at zero. Others, such as a copy of the weights, would be wrong with zeros."""


class Growth:
    """The tensors that the `grow` patterns of one restore let be larger than the saved ones."""

    def __init__(self, patterns: Iterable[str], entries: Collection[str]) -> None:
        self.patterns = tuple(patterns)
        self.unused = set(self.patterns)
        """The patterns that have named no tensor so far."""
        self.saved_shapes: dict[Hashable, Shape] = {}
        """The saved shape of each live tensor that has grown, by its `identity`."""
        self.labels: list[str] = []
        self.changes: set[tuple[Shape, Shape]] = set()
        """The saved and the live shape of each tensor that has grown."""
        self._entries = entries
        self._allowed: set[Hashable] = set()
        self._grown: dict[tuple[StoredTensor, Hashable], StoredTensor] = {}

    def apply(
        self, entry: str, saved: Mapping[str, StoredTensor], live: Mapping[str, LiveTensor]
    ) -> dict[str, StoredTensor]:
        """Give the saved tensors, with those grown that may. A pattern for one of tied names counts for them all."""
        if not self.patterns:
            return dict(saved)
        for name in self.find(entry, {name: stored.shape for name, stored in saved.items()}, live):
            if (key := (saved[name], identity(live[name]))) not in self._grown:
                self._grown[key] = _with_live_rest(saved[name], live[name])
        return {name: self.of(stored, live.get(name)) for name, stored in saved.items()}

    def apply_to_tree(self, entry: str, saved: Any, live: Any, fill: Callable[[str, StoredTensor, Any], None]) -> Any:
        """Do as `apply` does, for the tensors in an object's state or in plain data, which are named by their paths.

        Such a tensor may come back in its saved shape, but not one that follows a grown weight, as an average does.
        That is given to `fill`, which reports the mismatch.
        """

        def grown(leaf: Any, path: KeyPath) -> Any:
            if isinstance(leaf, Tagged) and leaf.tag == "parameter":
                return Tagged(leaf.tag, [grown(leaf.content[0], path), *leaf.content[1:]])
            if not isinstance(leaf, StoredTensor) or not isinstance(own := value_at(live, path), torch.Tensor):
                return leaf
            name = ".".join(map(str, path))
            stored = self.apply(entry, {name: leaf}, {name: own})[name]
            if not unsavable(own) and (stored.shape, tuple(own.shape)) in self.changes:
                fill(".".join(map(str, (entry, *path))), stored, own)
            return stored

        return tree_map(grown, saved) if self.patterns else saved

    def find(self, entry: str, shapes: Mapping[str, Shape], live: Mapping[str, LiveTensor]) -> list[str]:
        """Name the live tensors that are larger than these saved shapes, and may be."""
        pairs = {name: live[name] for name in shapes if name in live and not unsavable(live[name])}
        for name, tensor in pairs.items():
            if self.names(entry, name):
                self._allowed.add(identity(tensor))
        grown = []
        for name, tensor in pairs.items():
            old, new = shapes[name], tuple(tensor.shape)
            if self.allows(tensor) and old != new and is_within(old, new):
                if identity(tensor) not in self.saved_shapes:
                    self.labels.append(f"{entry}{f'.{name}' if name else ''} from {list(old)} to {list(new)}")
                self.changes.add((old, new))
                self.saved_shapes[identity(tensor)] = old
                grown.append(name)
        return grown

    def names(self, entry: str, name: str) -> bool:
        """Tell whether a pattern names the tensor of this name, and count such a pattern as used."""
        hits = [pattern for pattern in self.patterns if means(pattern, entry, name, self._entries)]
        self.unused.difference_update(hits)
        return bool(hits)

    def allows(self, live: LiveTensor) -> bool:
        """Tell whether a pattern names this tensor."""
        return identity(live) in self._allowed

    def saved_shape_of(self, live: LiveTensor) -> Shape | None:
        """Give the shape that a tensor was saved with, if it has grown."""
        return None if unsavable(live) else self.saved_shapes.get(identity(live))

    def of(self, stored: StoredTensor, live: LiveTensor | None) -> StoredTensor:
        """Give what stands for a stored tensor where it fills this live one."""
        if not self._grown or live is None or unsavable(live):
            return stored
        return self._grown.get((stored, identity(live)), stored)

    @property
    def originals(self) -> set[StoredTensor]:
        """The stored tensors that have grown."""
        return {stored for stored, _ in self._grown}


def is_moment(key: object) -> bool:
    """Tell whether a field of an optimizer's state has one value for each element, which begins at zero."""
    return bool(_MOMENT.fullmatch(str(key)))


def is_within(shape: Shape, larger: Shape) -> bool:
    """Tell whether a shape has the other's axes, and is no longer along any."""
    return len(shape) == len(larger) and all(size <= most for size, most in zip(shape, larger, strict=True))


def _with_live_rest(stored: StoredTensor, live: LiveTensor) -> StoredTensor:
    """Extend a stored tensor with the values that a larger live one has beyond it, as far as this rank holds them."""
    chunks = list(stored.chunks)
    for rest in _beyond(stored.shape, tuple(live.shape)):
        for region, part in local_parts(live):
            if shared := rest.overlap(region):
                values = part.detach()[shared.within(region).slices].to("cpu", TORCH_DTYPES[stored.dtype])
                source = MemorySource(as_bits(values.contiguous()).tobytes())
                chunks.append(StoredChunk(shared, source.blob("the script's values"), 0))
    return dataclasses.replace(stored, shape=tuple(live.shape), chunks=chunks)


def grown_state(state: Any, saved_shape: Shape, shape: Shape) -> dict[Any, Any] | None:
    """Extend one parameter's moments with zeros, or give None if its optimizer state is of another kind."""
    if not isinstance(state, Mapping):
        return None
    grown = dict(state)
    for key, item in state.items():
        is_float = isinstance(item, StoredTensor) and item.dtype.kind == "float"
        if is_float and is_moment(key) and item.shape == saved_shape:
            grown[key] = _with_zeros(item, shape)
        elif isinstance(item, Tagged) or any(
            tensor.count > 1 or tensor.shape == saved_shape for _, tensor in leaves(item, StoredTensor)
        ):
            return None
    return grown


def _with_zeros(stored: StoredTensor, shape: Shape) -> StoredTensor:
    zeros = [
        StoredChunk(rest, MemorySource(bytes(math.prod(rest.shape) * stored.dtype.size)).blob("zeros"), 0)
        for rest in _beyond(stored.shape, shape)
    ]
    return dataclasses.replace(stored, shape=shape, chunks=[*stored.chunks, *zeros])


def _beyond(inner: Shape, outer: Shape) -> Iterator[Region]:
    """Yield regions that, with the leading part `inner`, cover `outer` exactly once."""
    for axis, (size, most) in enumerate(zip(inner, outer, strict=True)):
        if most > size:
            offsets = (*[0] * axis, size, *[0] * (len(outer) - axis - 1))
            yield Region(offsets, (*inner[:axis], most - size, *outer[axis + 1 :]))

"""Keeps the strides of the tensors in a tree, which a file stores row-major. A kernel's rounding can depend on them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import Shape, StoredTensor
from restpoint._torch.shards import LiveTensor
from restpoint._trees import leaves

_KEY = "strides"


def stride_details(tensors: Mapping[str, LiveTensor], usual: Mapping[int, Shape] | None = None) -> dict[str, Any]:
    """Return the record of each tensor that is not row-major, or else has not the strides in `usual` for its id."""
    usual = usual or {}
    record = {
        name: [list(tensor.shape), list(tensor.stride())]
        for name, tensor in tensors.items()
        if type(tensor) is torch.Tensor
        and (tensor.stride() != usual[id(tensor)] if id(tensor) in usual else not tensor.is_contiguous())
    }
    return {_KEY: record} if record else {}


def recorded_strides(saved: StoredEntry) -> Iterator[tuple[StoredTensor, Shape]]:
    """Yield the stored tensors of an entry whose strides were recorded, each with those."""
    if not (record := saved.details.get(_KEY)):
        return
    tensors = dict(saved.tensors)
    if saved.role == "weights":
        tensors |= {"/".join(map(str, ("", *path))): tensor for path, tensor in leaves(saved.value(), StoredTensor)}
    for name, (shape, strides) in record.items():
        if name in tensors and tensors[name].shape == tuple(shape):  # The record is rank 0's.
            yield tensors[name], tuple(strides)

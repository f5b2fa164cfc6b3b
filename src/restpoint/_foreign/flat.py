"""Describes a tensor whose flattened values lie in ranges of other, flat tensors."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from restpoint._format.ranges import regions_of_range
from restpoint._format.tensors import LazyChunks, Shape, StoredChunk, StoredTensor


class StoredRange(NamedTuple):
    """Some consecutive values of a contiguous tensor with one axis."""

    source: StoredTensor
    first: int
    length: int


def from_ranges(like: StoredTensor, shape: Shape, ranges: Callable[[], Iterable[StoredRange]]) -> StoredTensor:
    """Make a tensor of `like`'s dtype from ranges that follow each other. They are asked for when values are read."""

    def chunks() -> list[StoredChunk]:
        found, done = [], 0
        for source, first, length in ranges():
            blob, start = source.chunks[0].blob, source.chunks[0].start + first * like.dtype.size
            for region in regions_of_range(shape, done, done + length):
                found.append(StoredChunk(region, blob, start))
                start += math.prod(region.shape) * like.dtype.size
            done += length
        assert done == math.prod(shape)
        return found

    return StoredTensor(like.dtype, shape, LazyChunks(chunks), device=like.device)


def is_flat(value: object) -> bool:
    """Tell whether a value is a contiguous tensor with one axis."""
    if not isinstance(value, StoredTensor) or len(value.shape) != 1:
        return False
    return value.count < 2 or value.chunks[0].strides in (None, (1,))

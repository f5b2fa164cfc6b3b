"""Turns a range of a flattened tensor, which is how ZeRO partitions one, into regions."""

import math
from collections.abc import Iterator

from restpoint._format.tensors import Region, Shape


def regions_of_range(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """Split a range of the flattened tensor into regions, each of which is contiguous, in order."""
    if not shape and start < stop:
        yield Region((), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if rows := 0 if inside else (stop - start) // row:
            yield Region((index, *(0 for _ in shape[1:])), (rows, *shape[1:]))
            start += rows * row
        else:
            length = min(row - inside, stop - start)
            for inner in regions_of_range(shape[1:], inside, inside + length):
                yield Region((index, *inner.offsets), (1, *inner.shape))
            start += length

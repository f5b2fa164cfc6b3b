"""Describes stored tensors, each a dtype, a shape and the byte ranges of its values, and reads regions of them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, overload

import numpy as np

from restpoint._format.blobs import Blob
from restpoint._format.dtypes import Array, DType
from restpoint._format.spans import Span, load_spans

Shape = tuple[int, ...]
TILE = 32 << 20
_SPAN = 8 << 20
_SPLIT_AXES = 6


class Region(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.offsets, self.shape, strict=True))

    def overlap(self, other: "Region") -> "Region | None":
        """Give the part that both regions have, or None."""
        firsts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        shape = tuple(stop - first for first, stop in zip(firsts, stops, strict=True))
        return Region(firsts, shape) if all(size > 0 for size in shape) else None

    def within(self, outer: "Region") -> "Region":
        """Give this region with its offsets counted from the corner of another."""
        return Region(tuple(a - b for a, b in zip(self.offsets, outer.offsets, strict=True)), self.shape)


class StoredChunk(NamedTuple):
    """A region of a tensor, and where its values lie. They are row-major from byte `start`, unless `strides` is given.

    Strides count elements, not bytes.
    """

    region: Region
    blob: Blob
    start: int
    strides: Shape | None = None


class LazyChunks(Sequence[StoredChunk]):
    """Chunks that are found on first use, so that listing a checkpoint does not pay for that."""

    def __init__(self, find: Callable[[], Sequence[StoredChunk]]) -> None:
        self._find = find
        self._found: Sequence[StoredChunk] | None = None

    def _chunks(self) -> Sequence[StoredChunk]:
        if self._found is None:
            self._found = self._find()
        return self._found

    def near(self, region: Region) -> Sequence[StoredChunk]:
        """Give the chunks that overlap a region, and perhaps others."""
        return self._chunks()

    def __len__(self) -> int:
        return len(self._chunks())

    def __iter__(self) -> Iterator[StoredChunk]:
        return iter(self._chunks())

    @overload
    def __getitem__(self, index: int) -> StoredChunk: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[StoredChunk]: ...
    def __getitem__(self, index: int | slice) -> StoredChunk | Sequence[StoredChunk]:
        return self._chunks()[index]


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor in a checkpoint, whose chunks cover it exactly once. Tied names share one StoredTensor."""

    dtype: DType
    shape: Shape
    chunks: Sequence[StoredChunk]
    buffer: bool = False
    """Known to be a module's buffer, where infinity is no fault."""
    device: str = "cpu"
    """The kind of device that it was saved from."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.size

    def __repr__(self) -> str:
        return f"<tensor {self.dtype.name} {list(self.shape)}>"

    def chunks_near(self, region: Region) -> Sequence[StoredChunk]:
        """Give the chunks that overlap a region, and perhaps others. Of very many, this finds only those."""
        return self.chunks.near(region) if isinstance(self.chunks, LazyChunks) else self.chunks

    def read_bits(self, region: Region | None = None) -> Array:
        """Read the tensor, or a region of it, as `dtype.bits`."""
        target = np.empty(self.shape if region is None else region.shape, self.dtype.bits)
        load_spans(self.spans_into(target, region))
        return target

    def read(self, region: Region | None = None) -> Array:
        """Read the tensor, or a region of it, as `dtype.numpy`."""
        return self.read_bits(region).view(self.dtype.numpy)

    def spans_into(self, target: Array, region: Region | None = None) -> Iterator[Span]:
        """Yield the reads that fill an array of `dtype.bits`. Hand those of many tensors to `load_spans` at once."""
        region = region or Region.whole(self.shape)
        for chunk in self.chunks_near(region):
            if part := chunk.region.overlap(region):
                yield from chunk_spans(chunk, self.dtype, part, ArraySink(view_of(target, part.within(region).slices)))


class Sink:
    """Receives the values of a region as they are read."""

    flat: bool
    """Whether `put` can take a range of the flattened region."""

    def put(self, where: slice | tuple[slice, ...], bits: Array) -> None:
        """Take checked values, which are valid only during the call. Called from several threads."""
        raise NotImplementedError


class ArraySink(Sink):
    """Puts the values into a NumPy array."""

    def __init__(self, target: Array) -> None:
        self._target = target
        self.flat = target.flags.c_contiguous

    def put(self, where: slice | tuple[slice, ...], bits: Array) -> None:
        if isinstance(where, slice):
            self._target.reshape(-1)[where] = bits
        else:
            view_of(self._target, where)[...] = bits


def view_of(array: Any, slices: tuple[slice, ...]) -> Array:
    """Take a view of an array, even of one with no axes, which plain indexing turns into a scalar."""
    view: Array = array[(*slices, ...)]
    return view


def chunk_spans(chunk: StoredChunk, dtype: DType, part: Region, sink: Sink) -> Iterator[Span]:
    """Yield the reads, each of a bounded size, that bring one part of a chunk to a sink of that part's shape."""
    strides = chunk.strides or row_major(chunk.region.shape)
    size = dtype.size

    def span(start: int, shape: Shape, steps: Shape, where: slice | tuple[slice, ...]) -> Span:
        byte_steps = tuple(step * size for step in steps)

        def deliver(data: memoryview) -> None:
            sink.put(where, np.ndarray(shape, dtype.bits, data, strides=byte_steps))

        return Span(chunk.blob, start, start + _extent(shape, steps) * size, deliver)

    def start_of(offsets: Iterable[int]) -> int:
        return chunk.start + size * sum(a * b for a, b in zip(offsets, strides, strict=True))

    corner = part.within(chunk.region).offsets
    dense = all(n == 1 or a == b for n, a, b in zip(part.shape, strides, row_major(part.shape), strict=True))
    if dense and sink.flat:
        # Cut at block boundaries, so that no block is read twice.
        start, done, count = start_of(corner), 0, math.prod(part.shape)
        while done < count:
            run = min(count - done, max(1, (chunk.blob.block - start % chunk.blob.block) // size))
            yield span(start, (run,), (1,), slice(done, done + run))
            start, done = start + run * size, done + run
        return
    regions = [Region.whole(part.shape)]
    while regions:
        region = regions.pop()
        if _extent(region.shape, strides) * size > _SPAN:
            regions += _halves(
                region, max(range(len(strides)), key=lambda axis: strides[axis] * (region.shape[axis] > 1))
            )
        else:
            yield span(
                start_of(map(sum, zip(corner, region.offsets, strict=True))), region.shape, strides, region.slices
            )


def tiles(shape: Sequence[int], itemsize: int, limit: int = TILE) -> Iterator[Region]:
    """Yield regions of at most `limit` bytes that, one after another, give a tensor's values in row-major order."""
    if math.prod(shape) * itemsize <= limit or not shape:
        yield Region.whole(shape)
        return
    inner = tuple(shape[1:])
    if rows := limit // (math.prod(inner) * itemsize):
        for first in range(0, shape[0], rows):
            yield Region((first, *(0,) * len(inner)), (min(rows, shape[0] - first), *inner))
    else:
        for row in range(shape[0]):
            for region in tiles(inner, itemsize, limit):
                yield Region((row, *region.offsets), (1, *region.shape))


def same_bits(a: StoredTensor, b: StoredTensor) -> bool:
    """Tell whether two stored tensors have the same dtype, shape and bits, reading them in bounded memory."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return a.chunks == b.chunks or all(
        a.read_bits(region).tobytes() == b.read_bits(region).tobytes() for region in tiles(a.shape, a.dtype.size)
    )


def covers_exactly(regions: Iterable[Region], shape: Sequence[int]) -> bool:
    """Tell whether the regions cover a tensor of this shape with no gap and no overlap. Empty ones do not count.

    They do exactly when their corners, with alternating signs, cancel the tensor's own, which takes linear time.
    Raises ValueError if the tensor is split along more than six axes.
    """
    whole = Region.whole(shape)
    parts = [region for region in regions if all(region.shape)]
    if not parts or not all(shape):
        return not parts and not all(shape)
    if any(
        len(part.offsets) != len(shape) or len(part.shape) != len(shape) or min(part.shape, default=1) < 0
        for part in parts
    ):
        return False
    if len(parts) == 1:
        return parts[0] == whole
    axes = [a for a, size in enumerate(shape) if any((part.offsets[a], part.shape[a]) != (0, size) for part in parts)]
    if len(axes) > _SPLIT_AXES:
        raise ValueError(f"a tensor is split along more axes than the limit of {_SPLIT_AXES}")
    signs = [(-1) ** sum(far) for far in product((0, 1), repeat=len(axes))]
    corners: Counter[Shape] = Counter()
    for weight, (offsets, sizes) in ((-1, whole), *((1, part) for part in parts)):
        for sign, corner in zip(signs, product(*((offsets[a], offsets[a] + sizes[a]) for a in axes)), strict=True):
            corners[corner] += weight * sign
    return not any(corners.values())


def row_major(shape: Sequence[int]) -> Shape:
    """Give the strides, in elements, of a contiguous tensor."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _extent(shape: Shape, strides: Shape) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _halves(region: Region, axis: int) -> list[Region]:
    def changed(values: Shape, value: int) -> Shape:
        return (*values[:axis], value, *values[axis + 1 :])

    half = region.shape[axis] // 2
    return [
        Region(changed(region.offsets, region.offsets[axis] + half), changed(region.shape, region.shape[axis] - half)),
        Region(region.offsets, changed(region.shape, half)),
    ]

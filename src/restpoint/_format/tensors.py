"""Tensors at rest: a dtype, a shape, and the byte ranges that hold the values."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np

from restpoint._format.blobs import Blob
from restpoint._format.dtypes import Array, DType
from restpoint._format.spans import Span, load_spans

Shape = tuple[int, ...]
SLAB = 32 << 20
_SPAN = 8 << 20


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.offsets, self.shape, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        firsts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        shape = tuple(stop - first for first, stop in zip(firsts, stops, strict=True))
        return Box(firsts, shape) if all(size > 0 for size in shape) else None

    def within(self, outer: "Box") -> "Box":
        """This box as seen from the corner of another."""
        return Box(tuple(a - b for a, b in zip(self.offsets, outer.offsets, strict=True)), self.shape)


class Piece(NamedTuple):
    """A box of a tensor, and where its values lie: from byte `start`, row by row unless `strides` (in elements)."""

    box: Box
    blob: Blob
    start: int
    strides: Shape | None = None


class LazyPieces(Sequence[Piece]):
    """Pieces that cost something to find, so that listing a checkpoint does not."""

    def __init__(self, find: Callable[[], Sequence[Piece]]) -> None:
        self._find = find

    @cached_property
    def _pieces(self) -> Sequence[Piece]:
        return self._find()

    def __len__(self) -> int:
        return len(self._pieces)

    @overload
    def __getitem__(self, index: int) -> Piece: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Piece]: ...
    def __getitem__(self, index: int | slice) -> Piece | Sequence[Piece]:
        return self._pieces[index]


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Tied names share one StoredTensor. Its pieces cover it exactly once."""

    dtype: DType
    shape: Shape
    pieces: Sequence[Piece]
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

    def read_bits(self, box: Box | None = None) -> Array:
        """The tensor, or a box of it, as `dtype.bits`."""
        target = np.empty(self.shape if box is None else box.shape, self.dtype.bits)
        load_spans(self.spans_into(target, box))
        return target

    def read(self, box: Box | None = None) -> Array:
        return self.read_bits(box).view(self.dtype.numpy)

    def spans_into(self, target: Array, box: Box | None = None) -> Iterator[Span]:
        """The reads that fill an array of `dtype.bits`. Hand those of many tensors to `load_spans` at once."""
        box = box or Box.whole(self.shape)
        for piece in self.pieces:
            if part := piece.box.overlap(box):
                yield from piece_spans(piece, self.dtype, part, ArraySink(view_of(target, part.within(box).slices)))


class Sink:
    """Where the values of a box go."""

    flat: bool
    """Whether `put` can take a range of the flattened box."""

    def put(self, where: slice | tuple[slice, ...], bits: Array) -> None:
        """Take checked values, which are valid only during the call. Called from several threads."""
        raise NotImplementedError


class ArraySink(Sink):
    def __init__(self, target: Array) -> None:
        self._target = target
        self.flat = target.flags.c_contiguous

    def put(self, where: slice | tuple[slice, ...], bits: Array) -> None:
        if isinstance(where, slice):
            self._target.reshape(-1)[where] = bits
        else:
            view_of(self._target, where)[...] = bits


def view_of(array: Any, slices: tuple[slice, ...]) -> Array:
    """A view even of an array with no axes, which plain indexing turns into a scalar."""
    view: Array = array[(*slices, ...)]
    return view


def piece_spans(piece: Piece, dtype: DType, part: Box, sink: Sink) -> Iterator[Span]:
    """The reads, each of a bounded size, that bring one part of a piece to a sink of that part's shape."""
    strides = piece.strides or row_major(piece.box.shape)
    size = dtype.size

    def span(start: int, shape: Shape, steps: Shape, where: slice | tuple[slice, ...]) -> Span:
        byte_steps = tuple(step * size for step in steps)

        def deliver(data: memoryview) -> None:
            sink.put(where, np.ndarray(shape, dtype.bits, data, strides=byte_steps))

        return Span(piece.blob, start, start + _extent(shape, steps) * size, deliver)

    def start_of(offsets: Iterable[int]) -> int:
        return piece.start + size * sum(a * b for a, b in zip(offsets, strides, strict=True))

    corner = part.within(piece.box).offsets
    dense = all(n == 1 or a == b for n, a, b in zip(part.shape, strides, row_major(part.shape), strict=True))
    if dense and sink.flat:
        # Cut at block boundaries, so that no block is read twice.
        start, done, count = start_of(corner), 0, math.prod(part.shape)
        while done < count:
            run = min(count - done, max(1, (piece.blob.block - start % piece.blob.block) // size))
            yield span(start, (run,), (1,), slice(done, done + run))
            start, done = start + run * size, done + run
        return
    boxes = [Box.whole(part.shape)]
    while boxes:
        box = boxes.pop()
        if _extent(box.shape, strides) * size > _SPAN:
            boxes += _halves(box, max(range(len(strides)), key=lambda axis: strides[axis] * (box.shape[axis] > 1)))
        else:
            yield span(start_of(map(sum, zip(corner, box.offsets, strict=True))), box.shape, strides, box.slices)


def slabs(shape: Sequence[int], itemsize: int, limit: int = SLAB) -> Iterator[Box]:
    """Boxes of at most `limit` bytes that, one after another, give a tensor's values in row-major order."""
    if math.prod(shape) * itemsize <= limit or not shape:
        yield Box.whole(shape)
        return
    inner = tuple(shape[1:])
    if rows := limit // (math.prod(inner) * itemsize):
        for first in range(0, shape[0], rows):
            yield Box((first, *(0,) * len(inner)), (min(rows, shape[0] - first), *inner))
    else:
        for row in range(shape[0]):
            for box in slabs(inner, itemsize, limit):
                yield Box((row, *box.offsets), (1, *box.shape))


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _extent(shape: Shape, strides: Shape) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _halves(box: Box, axis: int) -> list[Box]:
    def changed(values: Shape, value: int) -> Shape:
        return (*values[:axis], value, *values[axis + 1 :])

    half = box.shape[axis] // 2
    return [
        Box(changed(box.offsets, box.offsets[axis] + half), changed(box.shape, box.shape[axis] - half)),
        Box(box.offsets, changed(box.shape, half)),
    ]

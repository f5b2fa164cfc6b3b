"""Weighted means of tensors, summed in float64 as their values are read."""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle

import numpy as np

from restpoint._format.blobs import aligned_buffer
from restpoint._format.computed import AnyTensor, ComputedTensor
from restpoint._format.dtypes import Array, DType, as_float32
from restpoint._format.spans import Span, load_spans
from restpoint._format.tensors import Region, Sink, StoredTensor, chunk_spans, view_of
from restpoint._threads import map_ahead


@dataclass(frozen=True, eq=False)
class MeanTensor(ComputedTensor):
    """The mean of stored tensors. Any region of it can be computed alone, so it need never be in memory whole."""

    terms: Sequence[tuple[StoredTensor, float]]
    buffer: bool = False


MeanPart = tuple[MeanTensor, Region]


def mean_of(terms: Sequence[tuple[AnyTensor, float]], dtype: DType) -> ComputedTensor:
    """Describe the mean of tensors with these weights. Its values are wider than `dtype`, for the writer to round."""
    shape, compute = terms[0][0].shape, partial(_whole_mean, terms, dtype)
    stored = [(tensor, weight) for tensor, weight in terms if isinstance(tensor, StoredTensor)]
    if len(stored) < len(terms):
        return ComputedTensor(dtype, shape, compute)
    return MeanTensor(dtype, shape, compute, stored, any(tensor.buffer for tensor, _ in stored))


def read_means(batches: Sequence[Sequence[MeanPart]]) -> Generator[Array, None, None]:
    """Yield the values of each part in turn. An array is valid only until the next is asked for.

    The parts of a batch are read together, so that a checksummed block which holds many of them is read once. Two
    batches are under way at a time, so that reading never pauses. Close the generator to free its threads and memory.
    """
    batches = [batch for batch in batches if batch]
    size = max((sum(map(_sum_size, batch)) for batch in batches), default=0)
    turns = zip(cycle([_Summer(size), _Summer(size)]), batches, strict=False)
    with closing(map_ahead(lambda turn: turn[0].means_of(turn[1]), turns, ahead=2)) as results:
        for means in results:
            yield from means


class _Summer:
    """Sums one batch after another in the same memory. Touching new memory would take as long as the additions."""

    def __init__(self, size: int) -> None:
        self._sums = aligned_buffer(size)
        self._windows: list[memoryview] = []

    def means_of(self, parts: Sequence[MeanPart]) -> list[Array]:
        starts = accumulate(map(_sum_size, parts), initial=0)
        sums: list[Array] = [
            np.ndarray(region.shape, _sum_type(tensor.dtype), self._sums, start)
            for (tensor, region), start in zip(parts, starts, strict=False)
        ]
        # One source follows another, so that the order of the additions, and with it the result, is always the same.
        for index in range(max(len(tensor.terms) for tensor, _ in parts)):
            spans = (
                span
                for (tensor, region), total in zip(parts, sums, strict=True)
                if index < len(tensor.terms)
                for span in _spans_onto(total, region, *tensor.terms[index], is_first=not index)
            )
            idle, self._windows = deque(self._windows), []
            load_spans(spans, allocate=partial(self._window, idle))
        return [_divided(total, tensor.terms, tensor.dtype) for (tensor, _), total in zip(parts, sums, strict=True)]

    def _window(self, idle: deque[memoryview], size: int) -> memoryview:
        try:
            memory = idle.pop()
        except IndexError:
            memory = memoryview(b"")
        self._windows.append(memory := memory if len(memory) >= size else aligned_buffer(size))
        return memory


def _sum_size(part: MeanPart) -> int:
    return math.prod(part[1].shape) * np.dtype(_sum_type(part[0].dtype)).itemsize


class _SumSink(Sink):
    """Adds the values that are read to a sum."""

    def __init__(self, total: Array, dtype: DType, weight: float, is_first: bool) -> None:
        self._total, self._dtype, self._weight, self._is_first = total, dtype, weight, is_first
        self.flat = total.flags.c_contiguous

    def put(self, where: slice | tuple[slice, ...], bits: Array) -> None:
        total = self._total.reshape(-1)[where] if isinstance(where, slice) else view_of(self._total, where)
        is_bfloat16 = self._dtype.code == "BF16"
        values = as_float32(np.atleast_1d(bits), self._dtype) if is_bfloat16 else bits.view(self._dtype.numpy)
        _add(total, values.reshape(bits.shape), self._weight, self._is_first)


def _spans_onto(total: Array, region: Region, tensor: StoredTensor, weight: float, *, is_first: bool) -> Iterator[Span]:
    for chunk in tensor.chunks:
        if part := chunk.region.overlap(region):
            sink = _SumSink(view_of(total, part.within(region).slices), tensor.dtype, weight, is_first)
            yield from chunk_spans(chunk, tensor.dtype, part, sink)


def _whole_mean(terms: Sequence[tuple[AnyTensor, float]], dtype: DType) -> Array:
    total: Array = np.empty(terms[0][0].shape, _sum_type(dtype))
    for index, (tensor, weight) in enumerate(terms):
        _add(total, tensor.read() if isinstance(tensor, StoredTensor) else tensor.compute(), weight, not index)
    return _divided(total, terms, dtype)


def _sum_type(dtype: DType) -> type:
    return np.complex128 if dtype.kind == "complex" else np.float64


def _add(total: Array, values: Array, weight: float, is_first: bool) -> None:
    with np.errstate(all="ignore"):  # The writer reports what is not finite.
        if weight != 1:
            values = values.astype(total.dtype)
            values *= weight
        if is_first:
            total[...] = values
        else:
            np.add(total, values, out=total)


def _divided(total: Array, terms: Sequence[tuple[AnyTensor, float]], dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        total /= sum(weight for _, weight in terms)
        return _rounded_to_odd(total) if dtype.code == "BF16" else total


def _rounded_to_odd(values: Array) -> Array:
    """Narrow to float32 such that rounding on to bfloat16 gives what rounding straight from float64 would.

    A cast to bfloat16 goes through float32, which could move a value onto a tie. An odd last bit is never a tie.
    """
    wide = values.reshape(-1)
    narrow = wide.astype(np.float32)
    is_inexact, bits = narrow != wide, narrow.view(np.uint32)
    bits -= np.abs(narrow) > np.abs(wide)
    bits |= is_inexact
    return narrow.reshape(values.shape)

"""Weighted means of tensors, summed in float64 as their values are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from restpoint._format.computed import AnyTensor, ComputedTensor
from restpoint._format.dtypes import Array, DType, as_float32
from restpoint._format.spans import Span, load_spans
from restpoint._format.tensors import Region, Sink, StoredTensor, chunk_spans, view_of


@dataclass(frozen=True, eq=False)
class MeanTensor(ComputedTensor):
    """The mean of stored tensors. Any region of it can be computed alone, so it need never be in memory whole."""

    terms: Sequence[tuple[StoredTensor, float]]
    buffer: bool = False


def mean_of(terms: Sequence[tuple[AnyTensor, float]], dtype: DType) -> ComputedTensor:
    """Describe the mean of tensors with these weights. Its values are wider than `dtype`, for the writer to round."""
    shape, compute = terms[0][0].shape, partial(_whole_mean, terms, dtype)
    stored = [(tensor, weight) for tensor, weight in terms if isinstance(tensor, StoredTensor)]
    if len(stored) < len(terms):
        return ComputedTensor(dtype, shape, compute)
    return MeanTensor(dtype, shape, compute, stored, any(tensor.buffer for tensor, _ in stored))


def read_means(parts: Sequence[tuple[MeanTensor, Region]]) -> list[Array]:
    """Compute regions of several means at once, so that a checksummed block which holds many of them is read once."""
    sums = [np.empty(region.shape, _sum_type(tensor.dtype)) for tensor, region in parts]
    # One source follows another, so that the order of the additions, and with it the result, is always the same.
    for index in range(max((len(tensor.terms) for tensor, _ in parts), default=0)):
        load_spans(
            span
            for (tensor, region), total in zip(parts, sums, strict=True)
            if index < len(tensor.terms)
            for span in _spans_onto(total, region, *tensor.terms[index], is_first=not index)
        )
    return [_divided(total, tensor.terms, tensor.dtype) for (tensor, _), total in zip(parts, sums, strict=True)]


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
    total = np.empty(terms[0][0].shape, _sum_type(dtype))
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

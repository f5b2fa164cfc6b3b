"""Defines a tensor's fingerprint: a few of its values, and digests of all of them.

A float32 tensor has a digest for each precision that it may later be loaded in, taken after rounding
to that precision. So a copy in bfloat16 is held to every value, with no tolerance for a change to hide in.

A digest is the sum, modulo 2**32, of each value's bits times an odd weight that depends on its position.
That is weaker than a hash, and binds against accidents only. In return the digests of a tensor's parts
add up to that of the whole, so it is the same under any sharding and can be taken on any device.
"""

import base64
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from restpoint._format.dtypes import DTYPES, Array, DType, as_float32
from restpoint._format.tensors import Region, Shape, StoredTensor, tiles

SAMPLES = 24
OPAQUE = "opaque"
"""In place of a dtype, for a tensor whose values cannot be read: quantised by a tensor subclass, say."""

WIDE, HALVES = "F32", ("BF16", "F16")

FingerprintRow = tuple[str, Shape, str, str, int]
"""A fingerprint in JSON: the dtype, the shape, the samples in base64, the digests in hex, and 1 for a buffer."""


@dataclass(frozen=True)
class Fingerprint:
    """What is kept of a frozen tensor in order to recognise it, in any precision."""

    dtype: str
    """A safetensors code, or OPAQUE."""
    shape: Shape
    samples: bytes
    """The values at `sample_positions`, as float32."""
    digests: Mapping[str, int]
    """By precision."""
    buffer: bool = False

    @property
    def values(self) -> Array:
        """Return the samples as an array."""
        return np.frombuffer(self.samples, "<f4")

    def to_row(self) -> FingerprintRow:
        """Encode the fingerprint for JSON."""
        digests = " ".join(f"{self.digests[precision]:x}" for precision in precisions(self.dtype))
        return self.dtype, self.shape, base64.b64encode(self.samples).decode(), digests, int(self.buffer)

    @classmethod
    def from_row(cls, row: FingerprintRow) -> "Fingerprint":
        """Decode a row. Raises ValueError if it is not one that `to_row` gave."""
        dtype, shape, samples, digests, buffer = row
        if dtype != OPAQUE and dtype not in DTYPES:
            raise ValueError(f"unknown dtype {dtype[:40]!r}")
        found = dict(zip(precisions(dtype), (int(text, 16) for text in digests.split()), strict=True))
        data = base64.b64decode(samples)
        if len(data) != (4 * min(SAMPLES, math.prod(shape)) if found else 0):
            raise ValueError("wrong number of samples")
        return cls(dtype, shape, data, found, bool(buffer))


def precisions(code: str) -> tuple[str, ...]:
    """List the precisions in which a tensor of this dtype has digests, its own first. float64 counts as float32."""
    dtype = DTYPES.get(code)
    if dtype is None or dtype.kind in ("complex", "packed"):
        return ()
    if dtype.kind != "float":
        return ("I32",)
    return (WIDE, *HALVES) if dtype.size >= 4 else (code,)


@lru_cache(maxsize=1024)
def sample_positions(count: int) -> Array:
    """Choose the samples' positions in a flattened tensor, one in each of its equal stretches."""
    if count <= SAMPLES:
        return np.arange(count, dtype=np.int64)
    stretch = count // SAMPLES
    order = np.arange(SAMPLES, dtype=np.int64)
    return order * stretch + _mixed(order, 0).astype(np.int64) % stretch


def samples_in(region: Region, shape: Shape) -> tuple[Array, tuple[Array, ...]]:
    """Find which of a tensor's samples lie in a region of it, and their indices from the region's corner."""
    shape = shape or (1,)
    corner, sizes = region.offsets or (0,), region.shape or (1,)
    places = [
        axis - first
        for axis, first in zip(np.unravel_index(sample_positions(math.prod(shape)), shape), corner, strict=True)
    ]
    inside = np.logical_and.reduce([(axis >= 0) & (axis < size) for axis, size in zip(places, sizes, strict=True)])
    return inside, tuple(axis[inside] for axis in places)


def position_weights(region: Region) -> tuple[Array, Array]:
    """Return the int32 weights of a region's rows and columns, seen as a matrix of its first axis by the rest."""
    rows, *others = (
        _mixed(np.arange(first, first + size), axis + 1) | 1
        for axis, (first, size) in enumerate(zip(region.offsets or (0,), region.shape or (1,), strict=True))
    )
    columns = np.ones(1, np.uint32)
    for weights in others:
        columns = np.multiply.outer(columns, weights).reshape(-1)
    return rows.view(np.int32), columns.view(np.int32)


def _mixed(indices: Array, salt: int) -> Array:
    """Scramble 32-bit integers. This is part of the format, so it does not depend on NumPy's generators."""
    state: Array = indices.astype(np.uint32) + np.uint32((0x9E3779B9 * (salt + 1)) & 0xFFFFFFFF)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ (state >> shift)) * np.uint32(factor)
    state ^= state >> 16
    return state


class _LazyDigests(Mapping[str, int]):
    """Digests that are taken on demand: a comparison needs one precision, and rounding is slow in NumPy."""

    def __init__(self, names: tuple[str, ...], take: Callable[[str], int]) -> None:
        self._names = names
        self._take = lru_cache(maxsize=None)(take)

    def __getitem__(self, precision: str) -> int:
        if precision not in self._names:
            raise KeyError(precision)
        return self._take(precision)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def stored_fingerprint(tensor: StoredTensor) -> Fingerprint:
    """Fingerprint a stored tensor in bounded memory. It is read again for each further precision that is used."""
    names = precisions(tensor.dtype.code)
    if not names:
        return Fingerprint(OPAQUE, tensor.shape, b"", {}, tensor.buffer)
    samples = np.zeros(len(sample_positions(tensor.count)), "<f4")

    def take(precision: str) -> int:
        total = 0
        for region in tiles(tensor.shape, tensor.dtype.size, 16 << 20) if tensor.count else ():
            bits = np.atleast_1d(tensor.read_bits(region))
            inside, places = samples_in(region, tensor.shape)
            samples[inside] = as_float32(bits[places], tensor.dtype)
            rows, columns = position_weights(region)
            matrix = _pattern(bits, tensor.dtype, precision).reshape(len(rows), -1)
            total += int((np.einsum("ij,j->i", matrix, columns, dtype=np.int32) * rows).sum(dtype=np.int32))
        return total & 0xFFFFFFFF

    digests = _LazyDigests(names, take)
    digests[names[0]]
    return Fingerprint(tensor.dtype.code, tensor.shape, samples.tobytes(), digests, tensor.buffer)


def rounded(values: Array, precision: str) -> Array:
    """Round float32 values to a 16-bit type and back."""
    return as_float32(_pattern(values.view(np.uint32), DTYPES[WIDE], precision).view(np.uint16), DTYPES[precision])


def _pattern(bits: Array, dtype: DType, precision: str) -> Array:
    """Return the signed integers that a digest adds up."""
    if precision == "I32":
        return bits.view(dtype.numpy).astype(np.int32)
    if precision == dtype.code:
        return bits.view(f"i{dtype.size}")
    values = as_float32(bits, dtype)
    if precision == "BF16":  # To nearest, ties to even.
        wide = values.view(np.uint32)
        return ((wide + (0x7FFF + ((wide >> 16) & 1))) >> 16).astype(np.uint16).view(np.int16)
    with np.errstate(over="ignore"):
        return values.view(np.int32) if precision == WIDE else values.astype(np.float16).view(np.int16)

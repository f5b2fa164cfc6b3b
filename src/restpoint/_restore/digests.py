"""Digests of the values that a restore reads, with which live tensors are checked afterwards without a second read."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from restpoint._format.blobs import checksum
from restpoint._format.dtypes import Array
from restpoint._format.tensors import Region, Sink, StoredChunk, StoredTensor, view_of
from restpoint._torch.memory import bits_in_place, flat_memory
from restpoint._torch.tensors import TORCH_DTYPES, as_bits, flat_parts, from_bits

_Where = slice | tuple[slice, ...]


class Digest(NamedTuple):
    """The checksum of a few megabytes of a region: of `where`, within the part `inner` that one chunk has."""

    inner: tuple[slice, ...]
    where: _Where
    checksum: str

    def matches(self, values: torch.Tensor | Array) -> bool:
        """Tell whether a live tensor from `readable`, which stands for the whole region, has these values."""
        if isinstance(values, np.ndarray):
            bits = view_of(values, self.inner)
            if not isinstance(self.where, slice):
                return _checksum(view_of(bits, self.where)) == self.checksum
            flat = bits.reshape(-1) if bits.flags.c_contiguous else bits.flat
            return _checksum(flat[self.where]) == self.checksum
        part = values[self.inner]
        if isinstance(self.where, slice):
            pieces = list(flat_parts(part, self.where.start, self.where.stop))
            part = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        else:
            part = part[self.where].resolve_conj().resolve_neg()
        return _checksum(as_bits(part.cpu())) == self.checksum


def readable(part: torch.Tensor) -> torch.Tensor | Array:
    """Return a tensor as an array of its bits where that needs no copy, since arrays are far quicker to slice."""
    return bits_in_place(part) if part.is_cpu and not (part.is_conj() or part.is_neg()) else part


class ReadDigests:
    """The digests of each region of a stored tensor that was read, in the dtype that it was read into."""

    def __init__(self) -> None:
        self._by_region: dict[tuple[StoredTensor, Region, torch.dtype], list[Digest]] = defaultdict(list)
        self.small: dict[StoredTensor, str] = {}
        """The checksum of each small tensor that was read in one piece."""

    def of(self, stored: StoredTensor, region: Region, dtype: torch.dtype) -> list[Digest]:
        if stored in self.small and region.shape == stored.shape and dtype is TORCH_DTYPES[stored.dtype]:
            return [Digest((), slice(0, stored.count), self.small[stored])]
        return self._by_region[stored, region, dtype]

    def proves_small(self, stored: StoredTensor, live: Any) -> bool:
        """Tell whether a live value is a plain CPU tensor that has the dtype, shape and bytes of a small stored one."""
        if (wanted := self.small.get(stored)) is None or (memory := flat_memory(live)) is None:
            return False
        return live.dtype is TORCH_DTYPES[stored.dtype] and live.shape == stored.shape and checksum(memory) == wanted

    def recording(
        self, sink: Sink, stored: StoredTensor, region: Region, chunk: StoredChunk, dtype: torch.dtype
    ) -> Sink:
        """Wrap the sink that takes a chunk's share of a region, so that it leaves digests here."""
        return _RecordingSink(sink, self._by_region[stored, region, dtype], stored, region, chunk, dtype)


class _RecordingSink(Sink):
    def __init__(
        self,
        sink: Sink,
        digests: list[Digest],
        stored: StoredTensor,
        region: Region,
        chunk: StoredChunk,
        dtype: torch.dtype,
    ) -> None:
        shared = chunk.region.overlap(region)
        assert shared is not None
        self.flat = sink.flat
        self._sink, self._digests, self._stored, self._chunk, self._dtype = sink, digests, stored, chunk, dtype
        self._inner = shared.within(region).slices
        self._as_in_file = shared == chunk.region and chunk.strides is None

    def put(self, where: _Where, bits: Array) -> None:
        self._sink.put(where, bits)
        self._digests.append(Digest(self._inner, where, self._checksum(where, bits)))

    def _checksum(self, where: _Where, bits: Array) -> str:
        if self._dtype != TORCH_DTYPES[self._stored.dtype]:
            return _checksum(as_bits(from_bits(bits, self._stored.dtype).to(self._dtype)))
        blob = self._chunk.blob
        if self._as_in_file and isinstance(where, slice) and blob.checksums and bits.nbytes == blob.block:
            # Most of a large tensor comes in whole blocks, whose checksums the manifest has.
            block, offset = divmod(self._chunk.start + where.start * bits.itemsize, blob.block)
            if not offset:
                return blob.checksums[int(block)]
        return _checksum(bits)


def _checksum(bits: Array) -> str:
    return checksum(np.ascontiguousarray(bits).reshape(-1).view(np.uint8).data)

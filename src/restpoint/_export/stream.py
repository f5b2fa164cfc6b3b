"""Files as streams of bytes in bounded memory. Reading and casting, hashing and writing all overlap."""

import hashlib
import math
import mmap
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from restpoint._errors import CheckpointError
from restpoint._export.package import Computed, Tensor, Weights
from restpoint._format.blobs import BLOCK, Blob, aligned_buffer
from restpoint._format.dtypes import DTYPES, Array, DType, all_finite
from restpoint._format.manifest import FileRecord
from restpoint._format.spans import Span, load_spans
from restpoint._format.tensorfile import lay_out
from restpoint._format.tensors import Box, StoredTensor, slabs
from restpoint._log import Advance
from restpoint._stores import Store

_BATCH = 32 << 20
_SLAB = 8 << 20
_AHEAD = 2


class Part(NamedTuple):
    """The next `size` bytes of a file, and the function that puts them in a buffer. Parts are filled in order."""

    size: int
    fill: Callable[[memoryview], None]


class _Slab(NamedTuple):
    name: str
    tensor: Tensor
    dtype: DType
    box: Box

    @property
    def size(self) -> int:
        return math.prod(self.box.shape) * self.dtype.size


def text_parts(data: bytes) -> list[Part]:
    def fill(buffer: memoryview) -> None:
        buffer[:] = data

    return [Part(len(data), fill)] if data else []


def copy_parts(blob: Blob) -> list[Part]:
    def fill(first: int, buffer: memoryview) -> None:
        def span(offset: int) -> Span:
            target = buffer[offset : offset + BLOCK]
            return Span(blob, first + offset, first + offset + len(target), partial(target.__setitem__, slice(None)))

        load_spans(map(span, range(0, len(buffer), BLOCK)))

    return [Part(min(_BATCH, blob.size - first), partial(fill, first)) for first in range(0, blob.size, _BATCH)]


def tensor_parts(weights: Weights, names: Iterable[str], not_finite: set[str]) -> list[Part]:
    """A safetensors file of these tensors. As it is written, those that hold NaN or Inf are added to `not_finite`."""
    layout = lay_out({name: (weights.dtype_of(name), weights.tensors[name].shape) for name in names}, weights.metadata)
    # Small tensors go together, so that a checksummed block which holds many of them is read once.
    batches: list[list[_Slab]] = []
    room = 0
    for name in layout.starts:
        tensor, dtype = weights.tensors[name], weights.dtype_of(name)
        if 0 in tensor.shape:
            continue
        width = max(tensor.dtype.size, dtype.size, 4 if isinstance(tensor, Computed) else 1)
        for box in slabs(tensor.shape, width, _SLAB):
            if (cost := math.prod(box.shape) * width) > room:
                batches.append([])
                room = _BATCH
            batches[-1].append(_Slab(name, tensor, dtype, box))
            room -= cost
    computed: dict[Computed, Array] = {}
    parts = (Part(sum(slab.size for slab in batch), partial(_fill, batch, computed, not_finite)) for batch in batches)
    return [*text_parts(layout.header), *parts]


def _fill(batch: list[_Slab], computed: dict[Computed, Array], not_finite: set[str], buffer: memoryview) -> None:
    spans: list[Span] = []
    arrays = []
    offset = 0
    for slab in batch:
        target: Array = np.ndarray(slab.box.shape, slab.dtype.bits, buffer, offset)
        offset += slab.size
        stored = target
        if isinstance(slab.tensor, StoredTensor):
            if slab.tensor.dtype != slab.dtype:
                stored = np.empty(slab.box.shape, slab.tensor.dtype.bits)
            spans += slab.tensor.spans_into(stored, slab.box)
        arrays.append((stored, target))
    load_spans(spans)
    for slab, (stored, target) in zip(batch, arrays, strict=True):
        values = None
        if isinstance(slab.tensor, Computed):
            if slab.tensor not in computed:
                computed[slab.tensor] = slab.tensor.compute()
            values = np.asarray(computed[slab.tensor][slab.box.slices])
            if tuple(part.stop for part in slab.box.slices) == slab.tensor.shape:
                del computed[slab.tensor]
        elif stored is not target:
            values = stored.view(slab.tensor.dtype.numpy)
        if values is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                np.copyto(target.view(slab.dtype.numpy), values, casting="unsafe")
        if not all_finite(target, slab.dtype):
            if values is not None:
                _refuse_overflow(slab, values, target.view(slab.dtype.numpy))
            is_buffer = isinstance(slab.tensor, StoredTensor) and slab.tensor.buffer
            if not (is_buffer and all_finite(target, slab.dtype, allow_infinity=True)):
                not_finite.add(slab.name)


def _refuse_overflow(slab: _Slab, values: Array, cast: Array) -> None:
    with np.errstate(invalid="ignore"):
        lost = values[np.isfinite(values) & ~np.isfinite(cast)]
    if lost.size:
        largest = float(np.abs(lost.astype(np.float64)).max())
        wider = "bfloat16 or --dtype float32" if slab.dtype == DTYPES["F16"] else slab.tensor.dtype.name
        raise CheckpointError(
            f"{slab.name} holds a value of {largest:,.6g}, which overflows {slab.dtype.name}. "
            f"Nothing was exported. Use --dtype {wider}."
        )


class Writer:
    """Writes files from their parts, and gives the records for the manifest."""

    def __init__(self, store: Store, advance: Advance) -> None:
        self._store = store
        self._advance = advance
        self._filler = ThreadPoolExecutor(1, "restpoint-fill")
        self._hasher = ThreadPoolExecutor(1, "restpoint-hash")
        self._spare: list[memoryview] = []

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        self._filler.shutdown(cancel_futures=True)
        self._hasher.shutdown()

    def write(self, key: str, parts: list[Part]) -> FileRecord:
        digest = _Digest()
        size = sum(part.size for part in parts)
        self._store.write(key, size, self._pieces(parts, digest), transient=True)
        return digest.record(key)

    def _pieces(self, parts: list[Part], digest: "_Digest") -> Iterator[memoryview]:
        ahead: deque[tuple[Future[None], memoryview, int, int]] = deque()
        position = 0
        for number in range(len(parts) + _AHEAD):
            if number < len(parts):
                # Memory and file agree in their offset within a page, so that a disk can take the bulk directly.
                size, start = parts[number].size, position % mmap.PAGESIZE
                fits = self._spare and start + size <= len(self._spare[-1])
                memory = self._spare.pop() if fits else aligned_buffer(max(size, _BATCH) + mmap.PAGESIZE)
                ahead.append((self._filler.submit(parts[number].fill, memory[start:][:size]), memory, start, size))
                position += size
            if number >= _AHEAD:
                filled, memory, start, size = ahead.popleft()
                filled.result()
                data, head = memory[start:][:size], -start % mmap.PAGESIZE
                hashed = self._hasher.submit(digest.update, data)
                yield from (piece for piece in (data[:head], data[head:]) if piece)
                hashed.result()
                self._spare.append(memory)
                self._advance(size)


class _Digest:
    def __init__(self) -> None:
        self._sha256 = hashlib.sha256()
        self._blocks: list[xxhash.xxh3_64] = []
        self._size = 0

    def update(self, data: memoryview) -> None:
        self._sha256.update(data)
        while data:
            if self._size % BLOCK == 0:
                self._blocks.append(xxhash.xxh3_64())
            head = data[: BLOCK - self._size % BLOCK]
            self._blocks[-1].update(head)
            self._size += len(head)
            data = data[len(head) :]

    def record(self, key: str) -> FileRecord:
        return FileRecord(key, self._size, [block.hexdigest() for block in self._blocks], self._sha256.hexdigest())

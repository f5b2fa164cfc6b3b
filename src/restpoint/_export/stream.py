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
from restpoint._format.tensors import Region, StoredTensor, tiles
from restpoint._log import ProgressCallback
from restpoint._stores import Store

_BATCH = 32 << 20
_SLAB = 8 << 20
_AHEAD = 2


class FilePart(NamedTuple):
    """The next `size` bytes of a file, and the function that puts them in a buffer. Parts are filled in order."""

    size: int
    fill: Callable[[memoryview], None]


class _Tile(NamedTuple):
    name: str
    tensor: Tensor
    dtype: DType
    region: Region

    @property
    def size(self) -> int:
        return math.prod(self.region.shape) * self.dtype.size


def text_parts(data: bytes) -> list[FilePart]:
    def fill(buffer: memoryview) -> None:
        buffer[:] = data

    return [FilePart(len(data), fill)] if data else []


def copy_parts(blob: Blob) -> list[FilePart]:
    def fill(first: int, buffer: memoryview) -> None:
        def span(offset: int) -> Span:
            target = buffer[offset : offset + BLOCK]
            return Span(blob, first + offset, first + offset + len(target), partial(target.__setitem__, slice(None)))

        load_spans(map(span, range(0, len(buffer), BLOCK)))

    return [FilePart(min(_BATCH, blob.size - first), partial(fill, first)) for first in range(0, blob.size, _BATCH)]


def tensor_parts(weights: Weights, names: Iterable[str], not_finite: set[str]) -> list[FilePart]:
    """A safetensors file of these tensors. As it is written, those that hold NaN or Inf are added to `not_finite`."""
    layout = lay_out({name: (weights.dtype_of(name), weights.tensors[name].shape) for name in names}, weights.metadata)
    # Small tensors go together, so that a checksummed block which holds many of them is read once.
    batches: list[list[_Tile]] = []
    room = 0
    for name in layout.starts:
        tensor, dtype = weights.tensors[name], weights.dtype_of(name)
        if 0 in tensor.shape:
            continue
        width = max(tensor.dtype.size, dtype.size, 4 if isinstance(tensor, Computed) else 1)
        for region in tiles(tensor.shape, width, _SLAB):
            if (cost := math.prod(region.shape) * width) > room:
                batches.append([])
                room = _BATCH
            batches[-1].append(_Tile(name, tensor, dtype, region))
            room -= cost
    computed: dict[Computed, Array] = {}
    parts = (
        FilePart(sum(tile.size for tile in batch), partial(_fill, batch, computed, not_finite)) for batch in batches
    )
    return [*text_parts(layout.header), *parts]


def _fill(batch: list[_Tile], computed: dict[Computed, Array], not_finite: set[str], buffer: memoryview) -> None:
    spans: list[Span] = []
    arrays = []
    offset = 0
    for tile in batch:
        target: Array = np.ndarray(tile.region.shape, tile.dtype.bits, buffer, offset)
        offset += tile.size
        stored = target
        if isinstance(tile.tensor, StoredTensor):
            if tile.tensor.dtype != tile.dtype:
                stored = np.empty(tile.region.shape, tile.tensor.dtype.bits)
            spans += tile.tensor.spans_into(stored, tile.region)
        arrays.append((stored, target))
    load_spans(spans)
    for tile, (stored, target) in zip(batch, arrays, strict=True):
        values = None
        if isinstance(tile.tensor, Computed):
            if tile.tensor not in computed:
                computed[tile.tensor] = tile.tensor.compute()
            values = np.asarray(computed[tile.tensor][tile.region.slices])
            if tuple(part.stop for part in tile.region.slices) == tile.tensor.shape:
                del computed[tile.tensor]
        elif stored is not target:
            values = stored.view(tile.tensor.dtype.numpy)
        if values is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                np.copyto(target.view(tile.dtype.numpy), values, casting="unsafe")
        if not all_finite(target, tile.dtype):
            if values is not None:
                _refuse_overflow(tile, values, target.view(tile.dtype.numpy))
            is_buffer = isinstance(tile.tensor, StoredTensor) and tile.tensor.buffer
            if not (is_buffer and all_finite(target, tile.dtype, allow_infinity=True)):
                not_finite.add(tile.name)


def _refuse_overflow(tile: _Tile, values: Array, cast: Array) -> None:
    with np.errstate(invalid="ignore"):
        lost = values[np.isfinite(values) & ~np.isfinite(cast)]
    if lost.size:
        largest = float(np.abs(lost.astype(np.float64)).max())
        wider = "bfloat16 or --dtype float32" if tile.dtype == DTYPES["F16"] else tile.tensor.dtype.name
        raise CheckpointError(
            f"{tile.name} holds a value of {largest:,.6g}, which overflows {tile.dtype.name}. "
            f"Nothing was exported. Use --dtype {wider}."
        )


class Writer:
    """Writes files from their parts, and gives the records for the manifest."""

    def __init__(self, store: Store, on_progress: ProgressCallback) -> None:
        self._store = store
        self._on_progress = on_progress
        self._filler = ThreadPoolExecutor(1, "restpoint-fill")
        self._hasher = ThreadPoolExecutor(1, "restpoint-hash")
        self._spare: list[memoryview] = []

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        self._filler.shutdown(cancel_futures=True)
        self._hasher.shutdown()

    def write(self, key: str, parts: list[FilePart]) -> FileRecord:
        digest = _Digest()
        size = sum(part.size for part in parts)
        self._store.write(key, size, self._chunks(parts, digest), transient=True)
        return digest.record(key)

    def _chunks(self, parts: list[FilePart], digest: "_Digest") -> Iterator[memoryview]:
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
                yield from (chunk for chunk in (data[:head], data[head:]) if chunk)
                hashed.result()
                self._spare.append(memory)
                self._on_progress(size)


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

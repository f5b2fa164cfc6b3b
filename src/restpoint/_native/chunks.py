"""Finds a tensor's chunks in the manifest. At a thousand ranks, a rank decodes only those that it needs."""

import math
from collections.abc import Sequence
from functools import partial

import msgspec

from restpoint._format.blobs import Blob
from restpoint._format.manifest import ChunkRecord, TensorRecord, read_chunks
from restpoint._format.tensors import LazyChunks, Region, StoredChunk, covers_exactly

_FEW = 512
"""Up to this many bytes of records, decoding all is quicker than a search."""
_BETWEEN = b"]],["
"""What stands between two records, and nowhere else, in compact JSON."""
_DECODER = msgspec.json.Decoder(list[ChunkRecord])


def chunks_of(manifest: Blob, files: Sequence[Blob], record: TensorRecord) -> LazyChunks:
    """Give a tensor's chunks, which are decoded and checked on first use."""
    if len(record.chunks) > _FEW:
        return _ManyChunks(manifest, files, record)
    return LazyChunks(partial(_all_chunks, manifest, files, record))


class _ManyChunks(LazyChunks):
    """Searches the records' text, in which a save has sorted them by their offsets."""

    def __init__(self, manifest: Blob, files: Sequence[Blob], record: TensorRecord) -> None:
        super().__init__(partial(_all_chunks, manifest, files, record))
        self._manifest, self._files, self._record = manifest, files, record

    def __len__(self) -> int:
        return bytes(self._record.chunks).count(_BETWEEN) + 1

    def near(self, region: Region) -> Sequence[StoredChunk]:
        if self._found is not None or region.shape == self._record.shape:
            return self
        try:
            records = _DECODER.decode(_records_of_rows(bytes(self._record.chunks), region))
        except ValueError:
            return self
        found = [chunk for chunk in records if _touches(chunk, region)]
        chunks = _checked(self._manifest, self._files, self._record, found)
        # The order is only a hint. The result counts if it is the whole region.
        shared = [(chunk.region.overlap(region) or region).within(region) for chunk in chunks]
        return chunks if covers_exactly(shared, region.shape) else self


def _records_of_rows(text: bytes, region: Region) -> bytes:
    """Cut out the records of the chunks that reach into a region along the first axis, as a JSON list."""
    first, stop = region.offsets[0], region.offsets[0] + region.shape[0]
    after = _first_from(text, first + 1)
    start = _first_from(text, _row_at(text, _start_of(text, after - 2)))
    return b"[" + text[start : _first_from(text, stop) - 1] + b"]"


def _first_from(text: bytes, row: int) -> int:
    """Find where the first record begins whose first offset is `row` or more. That may be the end of the text."""
    low, high = 1, len(text)
    while low < high:
        middle = _start_of(text, (low + high) // 2)
        if _row_at(text, middle) >= row:
            high = middle
        else:
            between = text.find(_BETWEEN, middle)
            low = len(text) if between < 0 else between + 3
    return low


def _start_of(text: bytes, position: int) -> int:
    """Find where the record begins that holds a position, or ends just before it."""
    between = text.rfind(_BETWEEN, 0, position + 1)
    return 1 if between < 0 else between + 3


def _row_at(text: bytes, start: int) -> int:
    offsets = text.index(b"[", start + 1) + 1
    return int(text[offsets : text.index(b",", offsets)].rstrip(b"]"))


def _touches(chunk: ChunkRecord, region: Region) -> bool:
    return all(a < b + n and b < a + m for a, m, b, n in zip(chunk.offsets, chunk.shape, *region, strict=False))


def _all_chunks(manifest: Blob, files: Sequence[Blob], record: TensorRecord) -> list[StoredChunk]:
    chunks = _checked(manifest, files, record, read_chunks(manifest, record))
    if sum(math.prod(chunk.region.shape) for chunk in chunks) != math.prod(record.shape):
        raise manifest.damaged(f"is not a valid manifest: the chunks of {record.name} do not cover it")
    return chunks


def _checked(
    manifest: Blob, files: Sequence[Blob], record: TensorRecord, records: Sequence[ChunkRecord]
) -> list[StoredChunk]:
    chunks, whole = [], record.shape
    for chunk in records:
        fits = len(chunk.offsets) == len(chunk.shape) == len(whole) and 0 <= chunk.file < len(files)
        for first, size, most in zip(chunk.offsets, chunk.shape, whole, strict=False):
            fits = fits and 0 <= first < first + size <= most
        if not fits or chunk.start < 0:
            raise manifest.damaged(f"is not a valid manifest: a chunk of {record.name} lies out of bounds")
        chunks.append(StoredChunk(Region(chunk.offsets, chunk.shape), files[chunk.file], chunk.start))
    return chunks

"""Writes files as streams of bytes in bounded memory. Filling, hashing and writing all overlap."""

import hashlib
import mmap
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import xxhash
from typing_extensions import Self

from restpoint._format.blobs import BLOCK, Blob, aligned_buffer
from restpoint._format.manifest import FileRecord
from restpoint._progress import ProgressCallback
from restpoint._stores import Store
from restpoint._threads import Background, for_each

PART_SIZE = 32 << 20
"""The size that a part should not exceed."""

_AHEAD = 2


class FilePart(NamedTuple):
    """The next `size` bytes of a file, and the function that puts them in a buffer. Parts are filled in order."""

    size: int
    fill: Callable[[memoryview], None]


def text_parts(data: bytes) -> list[FilePart]:
    """Describe a file that holds these bytes."""

    def fill(buffer: memoryview) -> None:
        buffer[:] = data

    return [FilePart(len(data), fill)] if data else []


def copy_parts(blob: Blob) -> list[FilePart]:
    """Describe a copy of a stored file, whose checksums are tested as it is read."""

    def fill(first: int, buffer: memoryview) -> None:
        def fetch(offset: int) -> None:
            blob.fetch(first + offset, buffer[offset : offset + blob.block])

        for_each(fetch, range(0, len(buffer), blob.block), threads=8 if blob.remote else 4)

    size = PART_SIZE - PART_SIZE % blob.block
    return [FilePart(min(size, blob.size - first), partial(fill, first)) for first in range(0, blob.size, size)]


class StreamWriter:
    """Writes files from their parts, and gives each one's record with the checksums of what was written."""

    def __init__(self, store: Store, on_progress: ProgressCallback, *, sha256: bool = True) -> None:
        self._store = store
        self._on_progress = on_progress
        self._sha256 = sha256
        self._filler = Background()
        self._hasher = Background()
        self._spare: list[memoryview] = []
        self._closing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing = True
        self._filler.close()
        self._hasher.close()

    def write(self, key: str, parts: list[FilePart]) -> FileRecord:
        """Write one file. It is durable after the next `sync` of its folder."""
        digest = _FileDigest(sha256=self._sha256)
        size = sum(part.size for part in parts)
        self._store.write(key, size, self._chunks(parts, digest), transient=True)
        return digest.record(key)

    def _fill(self, part: FilePart, buffer: memoryview) -> None:
        if not self._closing:
            part.fill(buffer)

    def _chunks(self, parts: list[FilePart], digest: "_FileDigest") -> Iterator[memoryview]:
        ahead: deque[tuple[Future[None], memoryview, int, int]] = deque()
        position = 0
        for number in range(len(parts) + _AHEAD):
            if number < len(parts):
                # Memory and file agree in their offset within a page, so that a disk can take the bulk directly.
                size, start = parts[number].size, position % mmap.PAGESIZE
                fits = self._spare and start + size <= len(self._spare[-1])
                memory = self._spare.pop() if fits else aligned_buffer(max(size, PART_SIZE) + mmap.PAGESIZE)
                filled = self._filler.submit(partial(self._fill, parts[number], memory[start:][:size]))
                ahead.append((filled, memory, start, size))
                position += size
            if number >= _AHEAD:
                filled, memory, start, size = ahead.popleft()
                filled.result()
                data, head = memory[start:][:size], -start % mmap.PAGESIZE
                hashed = self._hasher.submit(partial(digest.update, data))
                yield from (chunk for chunk in (data[:head], data[head:]) if chunk)
                hashed.result()
                self._spare.append(memory)
                self._on_progress(size)


class _FileDigest:
    """Hashes a file as it streams by: an XXH3 for each block, and optionally a SHA-256 of the whole."""

    def __init__(self, *, sha256: bool) -> None:
        self._sha256 = hashlib.sha256() if sha256 else None
        self._blocks: list[xxhash.xxh3_64] = []
        self._size = 0

    def update(self, data: memoryview) -> None:
        if self._sha256:
            self._sha256.update(data)
        while data:
            if self._size % BLOCK == 0:
                self._blocks.append(xxhash.xxh3_64())
            head = data[: BLOCK - self._size % BLOCK]
            self._blocks[-1].update(head)
            self._size += len(head)
            data = data[len(head) :]

    def record(self, key: str) -> FileRecord:
        sha256 = self._sha256.hexdigest() if self._sha256 else None
        return FileRecord(key, self._size, [block.hexdigest() for block in self._blocks], sha256)

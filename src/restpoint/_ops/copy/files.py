"""One file's copy: checked as it is read, and read back once it is written."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from restpoint._errors import DamagedError, StorageError
from restpoint._format.blobs import Blob, aligned_buffer, checksum
from restpoint._format.spans import load_spans, whole_file
from restpoint._log import ProgressCallback, no_progress
from restpoint._stores import Store

_BLOCKS_AHEAD = 8


def copy_file(blob: Blob, target: Store, on_progress: ProgressCallback) -> int:
    """How many bytes were written: none, if an earlier try left the file whole."""
    if holds_same(blob, target, on_progress):
        if target.appendable:  # That try may have been killed before its fsync.
            target.append(blob.key, b"", durable=True)
        return 0
    checksums: list[str] = []

    def chunks() -> Iterator[memoryview]:
        for block in _blocks(blob):
            checksums.append(checksum(block))
            yield block
            on_progress(len(block))

    target.write(blob.key, blob.size, chunks())
    if not _matches(Blob(target, blob.key, blob.size, checksums, blob.block), on_progress):
        raise StorageError(
            f"{target.locate(blob.key)} reads back other than it was written, so the copy was not committed. "
            "The source is untouched."
        )
    return blob.size


def holds_same(blob: Blob, target: Store, on_progress: ProgressCallback) -> bool:
    if target.size(blob.key) != blob.size:
        return False
    checksums = blob.checksums or [checksum(block) for block in _blocks(blob)]
    same = _matches(Blob(target, blob.key, blob.size, checksums, blob.block), no_progress)
    on_progress(2 * blob.size if same else 0)
    return same


def _matches(blob: Blob, on_progress: ProgressCallback) -> bool:
    try:
        blob.check_size(blob.source.size(blob.key))
        load_spans(whole_file(blob), on_progress=on_progress)
    except DamagedError:
        return False
    return True


def _blocks(blob: Blob) -> Iterator[memoryview]:
    """In order, each in memory of its own, which is freed when its last user lets go."""

    def fetch(start: int) -> memoryview:
        buffer = aligned_buffer(min(blob.block, blob.size - start))
        blob.fetch(start, buffer)
        return buffer

    ahead: deque[Future[memoryview]] = deque()
    with ThreadPoolExecutor(_BLOCKS_AHEAD) as pool:
        for start in range(0, blob.size, blob.block):
            ahead.append(pool.submit(fetch, start))
            if len(ahead) == _BLOCKS_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

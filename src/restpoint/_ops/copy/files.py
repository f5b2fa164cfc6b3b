"""Copies single files. Each is checked as it is read, and read back once it is written."""

from restpoint._errors import DamagedError, StorageError
from restpoint._format.blobs import Blob, aligned_buffer, checksum
from restpoint._format.spans import load_spans, whole_file
from restpoint._native.stream import StreamWriter, copy_parts
from restpoint._progress import ProgressCallback, no_progress
from restpoint._stores import Store
from restpoint._threads import map_ahead


def copy_file(blob: Blob, target: Store, on_progress: ProgressCallback) -> int:
    """Copy a file, and return how many bytes were written: none, if an earlier try left it whole."""
    if holds_same(blob, target, on_progress):
        if target.appendable:  # That try may have been killed before its fsync.
            target.append(blob.key, b"", durable=True)
        return 0
    with StreamWriter(target, on_progress, sha256=False) as writer:
        record = writer.write(blob.key, copy_parts(blob))
    if not _matches(Blob(target, blob.key, blob.size, record.xxh3), on_progress):
        raise StorageError(
            f"{target.locate(blob.key)} reads back other than it was written, so the copy was not committed. "
            "The source is untouched."
        )
    return blob.size


def holds_same(blob: Blob, target: Store, on_progress: ProgressCallback) -> bool:
    """Tell whether the target already has this file, by reading every byte of it there."""
    if target.size(blob.key) != blob.size:
        return False
    same = _matches(Blob(target, blob.key, blob.size, blob.checksums or _checksums(blob), blob.block), no_progress)
    on_progress(2 * blob.size if same else 0)
    return same


def _matches(blob: Blob, on_progress: ProgressCallback) -> bool:
    try:
        blob.check_size(blob.source.size(blob.key))
        load_spans(whole_file(blob), on_progress=on_progress)
    except DamagedError:
        return False
    return True


def _checksums(blob: Blob) -> list[str]:
    def of_block(start: int) -> str:
        buffer = aligned_buffer(min(blob.block, blob.size - start))
        blob.fetch(start, buffer)
        return checksum(buffer)

    return list(map_ahead(of_block, range(0, blob.size, blob.block), ahead=8))

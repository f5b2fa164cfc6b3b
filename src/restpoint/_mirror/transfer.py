"""Moves one checkpoint between a run's folder and its mirror, in either direction."""

from collections.abc import Iterator

from restpoint._errors import DamagedError, NotFoundError, StorageError
from restpoint._format.blobs import Blob, aligned_buffer
from restpoint._format.integrity import Depth
from restpoint._format.manifest import with_folder
from restpoint._native import folders
from restpoint._native.directory import RunDirectory
from restpoint._native.reader import NativeReader
from restpoint._progress import ProgressCallback
from restpoint._threads import map_ahead

_PIECE = 16 << 20


def transfer(
    source: NativeReader, target: RunDirectory, on_progress: ProgressCallback, *, weights_only: bool = False
) -> NativeReader:
    """Commit a copy of a checkpoint in the other place, and return it. Each byte is checked as it is read.

    It keeps its name unless that is taken, as by a damaged copy. What a failure leaves is marked for the next sweep.
    """
    source.integrity(Depth.FILES)
    left_out = source.state_files if weights_only else ()
    files = {key: blob for key, blob in source.files.items() if key not in left_out}
    manifest, notes = source.manifest_bytes(), source.late_metrics_files()
    if not files.keys() >= set(source.state_files):
        notes[folders.STRIPPED] = folders.STRIPPED_CONTENT
    transaction = target.reserve_for_copy(source.summary, list(files))
    folder = transaction.store
    name = folder.split()[1]

    def write(key: str) -> None:
        folder.write(key, files[key].size, _checked_pieces(files[key], on_progress), transient=True)

    transaction.write_files(files, write)
    for key, data in notes.items():
        folder.publish(key, data, replace=True)
    try:
        transaction.commit(manifest if name == source.name else with_folder(manifest, name), read_back=True)
        return target.add_copy(name)
    except (DamagedError, NotFoundError) as error:  # The caller would take these for faults of the source.
        raise StorageError(f"{folder.location} did not keep what was just written to it: {error}") from error


def _checked_pieces(blob: Blob, on_progress: ProgressCallback) -> Iterator[memoryview]:
    """Read a file ahead of its writer, into a few buffers that are used in turn."""
    size, ahead = _PIECE - _PIECE % blob.block, 8 if blob.remote else 2
    buffers = [aligned_buffer(min(size, blob.size)) for _ in range(ahead)]

    def read(start: int) -> memoryview:
        buffer = buffers[start // size % ahead][: min(size, blob.size - start)]
        blob.fetch(start, buffer)
        return buffer

    for piece in map_ahead(read, range(0, blob.size, size), ahead=ahead):
        yield piece
        on_progress(len(piece))

"""What is asked of the checkpoint itself: that it was finished, and that its bytes are the ones that were saved."""

import bisect
import copy
from collections.abc import Iterable

from restpoint._foreign.base import ForeignReader
from restpoint._foreign.formats.models import ModelReader
from restpoint._foreign.pickle.archive import Crcs
from restpoint._format.blobs import Blob
from restpoint._format.reader import Reader
from restpoint._format.spans import load_spans
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed
from restpoint._stores import Store


def check_finished(reader: Reader) -> None:
    if isinstance(reader, ForeignReader):
        reader.check_finished()


def places_of(reader: Reader) -> list[Store]:
    """Where the checkpoint lies. Bare weights do not make the folder around them theirs."""
    key = reader.location.removeprefix(reader.store.location).lstrip("/")
    if isinstance(reader, ModelReader) and not any(name.endswith("config.json") for name in reader.folder.blobs):
        return [reader.store.child(name) for name in reader.folder.blobs]
    return [reader.store.child(key) if key else reader.store]


def starts_of(tensors: Iterable[StoredTensor]) -> dict[Blob, list[int]]:
    starts: dict[Blob, list[int]] = {}
    for chunk in (chunk for tensor in tensors for chunk in tensor.chunks):
        starts.setdefault(chunk.blob, []).append(chunk.start)
    return {blob: sorted(found) for blob, found in starts.items()}


def check_crcs(reader: Reader, starts: dict[Blob, list[int]]) -> None:
    """Check the zip members that hold the tensors at `starts`, and not the optimizer's beside them.

    Our own checkpoints need none of this: their checksums are checked as they are read.
    """
    sums = []
    for archive in reader.folder.archives if isinstance(reader, ForeignReader) else ():
        if archive.has_crcs and (wanted := starts.get(archive.blob)):
            part = copy.copy(archive)
            part.members = {
                name: info
                for name, info in archive.members.items()
                if bisect.bisect_left(wanted, first := archive.start_of(name))
                < bisect.bisect_left(wanted, first + info.file_size)
            }
            sums.append((archive.blob, Crcs(part)))
    load_spans(span for _, crcs in sums for span in crcs.spans())
    for blob, crcs in sums:
        if failed := list(crcs.failures()):
            raise blob.damaged(f"fails the zip CRC of {listed(failed)}")

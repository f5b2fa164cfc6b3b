"""What is asked of the checkpoint itself: that it was finished, and that its bytes are the ones that were saved."""

from collections.abc import Iterable

from restpoint._format.blobs import Blob
from restpoint._format.reader import Depth, Reader
from restpoint._format.tensors import StoredTensor
from restpoint._stores import Store


def check_finished(reader: Reader) -> None:
    reader.integrity(Depth.FINISHED)


def places_of(reader: Reader) -> list[Store]:
    return reader.places()


def starts_of(tensors: Iterable[StoredTensor]) -> dict[Blob, list[StoredTensor]]:
    by_file: dict[Blob, list[StoredTensor]] = {}
    for tensor in tensors:
        for blob in {chunk.blob for chunk in tensor.chunks}:
            by_file.setdefault(blob, []).append(tensor)
    return by_file


def check_crcs(reader: Reader, by_file: dict[Blob, list[StoredTensor]]) -> None:
    reader.integrity(Depth.CHECKSUMS, tensors={tensor for tensors in by_file.values() for tensor in tensors})

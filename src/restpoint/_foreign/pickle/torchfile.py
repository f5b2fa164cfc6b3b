"""Reads what torch.save writes: a zip with a pickle and a member for each storage, or the legacy stream."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from restpoint._errors import CheckpointError
from restpoint._foreign.pickle.archive import MAGIC, Archive
from restpoint._foreign.pickle.rebuild import Placeholder, Storage
from restpoint._foreign.pickle.unpickle import SIZE_LIMIT, CutOffError, PickleError, unpickle
from restpoint._format.blobs import Blob, sniff_failed_download
from restpoint._format.dtypes import DTYPES, DType
from restpoint._format.tensors import StoredTensor

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGE_TYPES = {
    f"{name}Storage": DTYPES[code]
    for name, code in (
        *(("Double", "F64"), ("Float", "F32"), ("Half", "F16"), ("BFloat16", "BF16"), ("Bool", "BOOL")),
        *(("Long", "I64"), ("Int", "I32"), ("Short", "I16"), ("Char", "I8"), ("Byte", "U8"), ("Untyped", "U8")),
        *(("ComplexFloat", "C64"), ("ComplexDouble", "C128")),
    )
}
_VIEW_LIMIT = 4 << 30
# TorchScript keeps the tensors of a frozen or traced program apart from those that its pickle names.
_STORAGE_MEMBER = re.compile(r".*/(data|constants)/[^/]+")


@dataclass
class TorchFile:
    """A torch.save file whose pickle has been read."""

    blob: Blob
    value: Any
    """What was saved, with a StoredTensor for each tensor and a Placeholder for each other object."""
    archive: Archive | None
    """The zip, or None for the legacy stream."""
    storages: dict[str, Storage]

    def count_unread(self, read: Collection[StoredTensor]) -> int:
        """Count the tensors that are not among `read`. A storage that no plain tensor views counts as one."""
        count = 0
        for storage in self.storages.values():
            views = storage.views.values()
            count += sum(view.count > 0 and view not in read for view in views) if views else storage.size > 0
        for name, member in self.archive.members.items() if self.archive else ():
            count += bool(member.file_size and name not in self.storages and _STORAGE_MEMBER.fullmatch(name))
        return count


def is_torch_file(head: bytes) -> bool:
    """Tell whether a file's first bytes are those of a zip or of the legacy stream."""
    return head.startswith(MAGIC) or (head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32])


def read_torch_file(blob: Blob) -> TorchFile:
    """Read a file's pickle, in either of torch.save's containers."""
    head = blob.read(0, min(blob.size, 256))
    if not is_torch_file(head):
        raise blob.damaged(
            sniff_failed_download(head) or "was not written by torch.save: it is no zip and no legacy stream"
        )
    if head.startswith(MAGIC):
        return read_zip(blob, 0, blob.size)
    try:
        return _bounded(_read_legacy(blob), blob.size)
    except PickleError as error:
        raise blob.damaged(str(error)) from None


def read_zip(blob: Blob, start: int, size: int) -> TorchFile:
    """Read the pickle of the zip that lies in a range of a file."""
    archive = Archive(blob, start, size)
    root = next((name.removesuffix("data.pkl") for name in archive.members if name.endswith("/data.pkl")), None)
    if root is None:
        raise blob.damaged("is a zip without a data.pkl, so torch.save did not write it")
    if f"{root}byteorder" in archive.members and archive.read(f"{root}byteorder") != b"little":
        raise _big_endian(blob)
    storages: dict[str, Storage] = {}

    def storage(identity: Any) -> object:
        dtype, key, size, device = _identify(identity)
        name = f"{root}data/{key}"
        if name not in archive.members:
            raise blob.damaged(f"lacks its member {name}")
        if archive.is_compressed(name):
            raise blob.damaged(f"has compressed its member {name}, which torch.save never does; save it again")
        if dtype is None:
            return Placeholder("torch.Storage", ())
        if archive.members[name].file_size < size:
            raise blob.damaged(f"has {archive.members[name].file_size:,} of the {size:,} bytes of its member {name}")
        return storages.setdefault(name, Storage(blob, dtype, size, partial(archive.start_of, name), device))

    try:
        value, _ = unpickle(archive.read(f"{root}data.pkl"), storage=storage)
    except PickleError as error:
        raise blob.damaged(str(error)) from None
    archive.forget_edges()
    return _bounded(TorchFile(blob, value, archive, storages), size)


def _identify(identity: Any) -> tuple[DType | None, str, int, str]:
    """Give a storage's dtype (None if it is quantised), key, size in bytes and kind of device."""
    _, kind, key, device, count = identity[:5]
    if type(key) is not str or type(device) is not str or type(count) is not int or count < 0:
        raise ValueError("a storage has no valid id")
    name = kind.name.rpartition(".")[2]
    dtype = _STORAGE_TYPES.get(name)
    width = dtype.size if dtype else 4 if name == "QInt32Storage" else 1
    return dtype, key[:100], count * width, device[:20].partition(":")[0]


def _read_legacy(blob: Blob) -> TorchFile:
    """Read the legacy stream: five pickles of unknown length, and then each storage after its count of elements."""
    length = 1 << 20
    while True:
        length = min(length, blob.size, SIZE_LIMIT)
        try:
            return _parse_legacy(blob, blob.read(0, length))
        except CutOffError:
            if length == blob.size:
                raise
            if length == SIZE_LIMIT:
                raise blob.damaged(f"has a pickle past the limit of {SIZE_LIMIT:,} bytes (100 MB)") from None
            length *= 16


def _parse_legacy(blob: Blob, data: bytes) -> TorchFile:
    storages: dict[str, Storage] = {}
    sizes: dict[str, int] = {}
    starts: dict[str, int] = {}

    def storage(identity: Any) -> object:
        if identity[0] == "module":  # A class, with its source code.
            return identity[1]
        dtype, key, size, device = _identify(identity)
        if sizes.setdefault(key, size) != size:
            raise ValueError("a storage has two sizes")
        if dtype is None or identity[5] is not None:  # A view of a storage, from before torch 0.4.
            return Placeholder("torch.Storage", ())
        return storages.setdefault(key, Storage(blob, dtype, size, lambda: starts[key], device))

    _, position = unpickle(data)
    _, position = unpickle(data, position)
    system, position = unpickle(data, position)
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise _big_endian(blob)
    value, position = unpickle(data, position, storage=storage)
    order, position = unpickle(data, position)
    if type(order) is not list or not all(type(key) is str for key in order) or sorted(order) != sorted(sizes):
        raise blob.damaged("lists other storages than its tensors use")
    for key in order:
        starts[key], position = position + 8, position + 8 + sizes[key]
    if position > blob.size:
        raise blob.damaged(f"is cut off: it has {blob.size:,} of {position:,} bytes")
    return TorchFile(blob, value, None, storages)


def _bounded(file: TorchFile, size: int) -> TorchFile:
    """Refuse a file whose strides show a few bytes as tensors that would take years to read."""
    total = sum(tensor.nbytes for storage in file.storages.values() for tensor in storage.views.values())
    if total > 16 * size + _VIEW_LIMIT:
        raise file.blob.damaged(f"shows {size:,} bytes as {total:,}, past the limit of 16 times its size plus 4 GiB")
    return file


def _big_endian(blob: Blob) -> CheckpointError:
    return CheckpointError(f"{blob} is big-endian, which restpoint does not read. Load and save it again with torch.")

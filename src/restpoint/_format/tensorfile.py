"""The safetensors layout: an 8-byte length, a JSON header, then the values with no gaps.

The writer is ours because the library's (0.8.0) does not fsync or checksum, makes mode-0600 files,
needs rename, and orders metadata at random, so that equal content gives unequal bytes.
"""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from restpoint._errors import UsageError
from restpoint._format.blobs import JSON_LIMIT, Blob, sniff_failed_download
from restpoint._format.dtypes import COMPONENT, DTYPES, DType
from restpoint._format.tensors import Region, Shape, StoredChunk, StoredTensor

SHARD_LIMIT = 5_000_000_000
MAX_DIMENSIONS = 64

TensorSpec = tuple[DType, Shape]


class FileLayout(NamedTuple):
    """The header of a safetensors file that is to be written, and where each tensor goes."""

    header: bytes
    starts: dict[str, int]
    """Each tensor's first byte in the file, in file order."""
    size: int


class TensorFile(NamedTuple):
    """What the header of a safetensors file says."""

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


class _Record(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def nbytes(spec: TensorSpec) -> int:
    """Count the bytes of a tensor's values."""
    return spec[0].size * math.prod(spec[1])


def lay_out(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str] | None = None) -> FileLayout:
    """Place tensors in a file: the widest types first, which aligns every one, and otherwise in the given order."""
    if "__metadata__" in specs:
        raise UsageError("safetensors reserves the name '__metadata__'; rename that tensor.")
    records: dict[str, object] = {"__metadata__": dict(sorted({"format": "pt", **(metadata or {})}.items()))}
    offsets, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name][0].size):
        offsets[name], end = end, end + nbytes(specs[name])
        records[name] = _Record(*_on_disk(*specs[name]), (offsets[name], end))
    text = msgspec.json.encode(records)
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > JSON_LIMIT:
        raise UsageError(f"{len(specs):,} tensors need a header past the {JSON_LIMIT:,} bytes that safetensors allows.")
    header = len(text).to_bytes(8, "little") + text
    return FileLayout(header, {name: len(header) + offset for name, offset in offsets.items()}, len(header) + end)


def _on_disk(dtype: DType, shape: Shape) -> tuple[str, Shape]:
    if dtype.code in ("C32", "C128"):  # safetensors has no such types: store pairs of floats.
        return COMPONENT[dtype.code].code, (*shape, 2)
    if dtype.code == "F4":  # The header counts 4-bit values, and torch counts bytes.
        return "F4", (*shape[:-1], 2 * math.prod(shape[-1:]))
    return dtype.code, shape


def shard(key: str, sizes: Mapping[str, int], limit: int) -> dict[str, list[str]]:
    """Split tensors, in order, over files named as Transformers and Diffusers expect. One file keeps `key`."""
    groups: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if groups[-1] and filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    if len(groups) == 1:
        return {key: groups[0]}
    stem = key.removesuffix(".safetensors")
    return {f"{stem}-{n:05d}-of-{len(groups):05d}.safetensors": names for n, names in enumerate(groups, 1)}


def index_file(key: str, shards: Mapping[str, list[str]], total: int) -> tuple[str, bytes]:
    """Make the name and the content of the index over what `shard` gave."""
    homes = {name: file.rpartition("/")[2] for file, names in shards.items() for name in names}
    content = json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2, sort_keys=True)
    return f"{key}.index.json", content.encode() + b"\n"


def read_tensor_file(blob: Blob) -> TensorFile:
    """Read and check the header, and nothing else."""
    head = blob.read(0, min(blob.size, 256))
    if cause := sniff_failed_download(head):
        raise blob.damaged(cause)
    length = int.from_bytes(head[:8], "little")
    if blob.size < 10:
        raise blob.damaged(f"is cut off: it has only {blob.size} bytes")
    if length > JSON_LIMIT:
        raise blob.damaged(f"declares a header of {length:,} bytes, past the limit of {JSON_LIMIT:,} (100 MB)")
    try:
        fields = msgspec.json.decode(blob.read(8, length), type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(fields.pop("__metadata__", b"null"), type=dict[str, str] | None)
        decoder = msgspec.json.Decoder(_Record)
        records = {name: decoder.decode(raw) for name, raw in fields.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise blob.damaged(f"has no valid safetensors header ({error})") from None
    tensors = {name: _tensor(blob, name, record, 8 + length) for name, record in records.items()}
    end, previous = 0, "the header"
    for name, record in sorted(records.items(), key=lambda item: item[1].data_offsets):
        if record.data_offsets[0] != end:
            fault = "overlaps" if record.data_offsets[0] < end else "leaves a gap after"
            raise blob.damaged(f"has wrong offsets: {name} {fault} {previous}")
        end, previous = record.data_offsets[1], name
    if blob.size < 8 + length + end:
        raise blob.damaged(f"is cut off: it has {blob.size:,} of {8 + length + end:,} bytes")
    if blob.size > 8 + length + end:
        raise blob.damaged(f"has {blob.size - 8 - length - end:,} bytes after its last tensor")
    return TensorFile(tensors, metadata or {})


def is_sane_shape(shape: Shape) -> bool:
    """Tell whether NumPy and torch could hold this shape. An empty tensor can name any size for its other axes."""
    return len(shape) <= MAX_DIMENSIONS and min(shape, default=0) >= 0 and math.prod(filter(None, shape)) < 1 << 56


def _tensor(blob: Blob, name: str, record: _Record, data_start: int) -> StoredTensor:
    dtype, shape = DTYPES.get(record.dtype), record.shape
    if dtype is None:
        raise blob.damaged(f"gives {name} the unknown dtype {record.dtype[:40]!r}")
    if dtype.code == "F4" and shape:
        shape = (*shape[:-1], shape[-1] // 2)
    first, last = record.data_offsets
    if not is_sane_shape(shape) or last - first != nbytes((dtype, shape)):
        raise blob.damaged(f"gives {name} {last - first:,} bytes, which do not fit {dtype.name} {list(shape[:8])}")
    return StoredTensor(dtype, shape, [StoredChunk(Region.whole(shape), blob, data_start + first)])


def is_safetensors(head: bytes) -> bool:
    """Tell whether a file's first bytes are those of safetensors."""
    return head[8:9] == b"{" and head[5:8] == b"\0\0\0"

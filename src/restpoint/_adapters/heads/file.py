"""Encodes and reads head files: one safetensors file under the full model's own names, ours or another tool's.

`save_head` adds metadata of its own:

    restpoint.head      the version of these keys
    restpoint.base      the record of the base, as JSON
    restpoint.buffers   which tensors are not parameters, as JSON
    restpoint.xxh3      a checksum for each block of the data, which starts after the header
    restpoint.seal      a checksum of all other metadata, and of each tensor's name, type, shape and place
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from restpoint._adapters.details import AdapterDetails
from restpoint._errors import CheckpointError
from restpoint._format.blobs import BLOCK, Blob, ByteSource, blob_at, checksum, checksums_of
from restpoint._format.dtypes import Array, DType
from restpoint._format.integrity import Check, ChecksumPass
from restpoint._format.layouts import Layout
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.spans import whole_file
from restpoint._format.tensorfile import lay_out, read_tensor_file
from restpoint._format.tensors import Shape, StoredTensor
from restpoint._stores import Store

OURS = "restpoint."
VERSION = "1"
HEAD, BASE, BUFFERS, CHECKSUMS, SEAL = (OURS + key for key in ("head", "base", "buffers", "xxh3", "seal"))


def is_head(metadata: Mapping[str, str]) -> bool:
    """Tell from a safetensors file's metadata whether it is a head, ours or another tool's."""
    ours = any(key in metadata for key in (HEAD, SEAL, CHECKSUMS))
    return ours or "backbone" in metadata or "head/" in metadata.get("format", "")


def encode_head(
    tensors: Mapping[str, tuple[DType, Array]],
    buffers: Iterable[str],
    base: Mapping[str, Any],
    metadata: Mapping[str, str],
) -> bytes:
    """Encode a whole head file. The bytes depend only on the content: not on the time, nor on any order."""
    specs = {name: (tensors[name][0], tensors[name][1].shape) for name in sorted(tensors)}
    if odd := [name for name, (dtype, _) in specs.items() if dtype.code in ("C32", "C128")]:
        raise TypeError(f"A head file cannot hold {odd[0]}: safetensors has no {specs[odd[0]][0].name}.")
    bare = lay_out(specs)
    data = b"".join(tensors[name][1].tobytes() for name in bare.starts)
    texts = {
        "format": "pt",
        **metadata,
        HEAD: VERSION,
        BASE: msgspec.json.encode(base).decode(),
        BUFFERS: msgspec.json.encode(sorted(set(buffers) & specs.keys())).decode(),
        CHECKSUMS: " ".join(checksums_of(data)),
    }
    places = {name: (dtype.code, shape, bare.starts[name] - len(bare.header)) for name, (dtype, shape) in specs.items()}
    return lay_out(specs, {**texts, SEAL: _seal(texts, places)}).header + data


def _seal(metadata: Mapping[str, str], places: Mapping[str, tuple[str, Shape, int]]) -> str:
    """Checksum the header. `places` has each tensor's type, shape and first byte in the data."""
    sealed = {key: value for key, value in metadata.items() if key != SEAL}
    return checksum(msgspec.json.encode([sealed, places], order="sorted"))


def _places(tensors: Mapping[str, StoredTensor], data_start: int) -> dict[str, tuple[str, Shape, int]]:
    return {name: (t.dtype.code, t.shape, t.chunks[0].start - data_start) for name, t in tensors.items()}


class _DataSection:
    """A view of a file from the end of its header. The header holds the checksums, so they cannot cover it."""

    def __init__(self, source: ByteSource, start: int) -> None:
        self._source = source
        self._start = start
        self.remote = getattr(source, "remote", False)

    def locate(self, key: str) -> str:
        return self._source.locate(key)

    def size(self, key: str) -> int | None:
        size = self._source.size(key)
        return None if size is None else max(0, size - self._start)

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        return self._source.read(key, self._start + start, length)

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        return self._source.read_into(key, self._start + start, buffer)


class HeadReader(Reader):
    """Reads a head file. One that `save_head` wrote is read through its checksums."""

    kind = "head"
    whole_folder = False

    def __init__(self, store: Store, key: str) -> None:
        self.store = store
        self.location = store.locate(key)
        self._blob = blob_at(store, key)
        tensors, self.metadata = read_tensor_file(self._blob)
        self._data: Blob | None = None
        details = AdapterDetails()
        if any(name in self.metadata for name in (HEAD, SEAL, CHECKSUMS)):
            tensors = self._checked(tensors)
            details.base = self._json(BASE, dict[str, Any])
        elif "backbone" in self.metadata:
            details.base = {"name": self.metadata["backbone"]}
        self._entry = StoredEntry("model", "weights", tensors, layout=Layout.HEAD, details=details.to_json())

    @property
    def entries(self) -> Mapping[str, StoredEntry]:
        return {"model": self._entry}

    @property
    def files(self) -> Mapping[str, Blob]:
        return {self._blob.key: self._blob}

    @property
    def details(self) -> Mapping[str, Any]:
        return {"metadata": {key: value for key, value in self.metadata.items() if not key.startswith(OURS)}}

    def _checksums(self, tensors: Iterable[StoredTensor] | None) -> ChecksumPass:
        if self._data is None:
            unchecked = Check("checksums", "not checked", "another tool wrote this head, without checksums")
            return ChecksumPass((), lambda: [unchecked])
        passed = Check("checksums", "passed", f"the header and {self._data.size:,} bytes of tensors")
        return ChecksumPass(whole_file(self._data), lambda: [passed])

    def _checked(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Check the header, and return the same tensors so that they are read through their checksums."""
        start = self._blob.size - sum(tensor.nbytes for tensor in tensors.values())
        if _seal(self.metadata, _places(tensors, start)) != self.metadata.get(SEAL):
            raise self._blob.damaged("has a header that fails its checksum")
        if self.metadata.get(HEAD) != VERSION:
            raise CheckpointError(f"{self.location} is a head of a newer format. Upgrade restpoint to open it.")
        size, checksums = self._blob.size - start, self.metadata.get(CHECKSUMS, "").split()
        if len(checksums) != -(-size // BLOCK):
            raise self._blob.damaged("has checksums that do not cover it")
        data = self._data = Blob(_DataSection(self.store, start), self._blob.key, size, checksums)
        buffers = self._json(BUFFERS, set[str])
        return {
            name: dataclasses.replace(
                tensor,
                chunks=[chunk._replace(blob=data, start=chunk.start - start) for chunk in tensor.chunks],
                buffer=name in buffers,
            )
            for name, tensor in tensors.items()
        }

    def _json(self, key: str, kind: Any) -> Any:
        try:
            return msgspec.json.decode(self.metadata.get(key, ""), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self._blob.damaged(f"has no valid {key} in its metadata ({error})") from None

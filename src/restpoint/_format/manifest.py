"""restpoint.json: a checkpoint exists exactly when this does. docs/format.md describes every field.

The summary comes first and has a checksum of its own, so that a listing reads only the head of a
large manifest. Both checksums are over compact JSON with sorted keys, which is how we write it.
"""

import json
from datetime import datetime, timezone
from typing import Any, Literal, TypeVar

import msgspec

from restpoint._errors import CheckpointError, DamagedError
from restpoint._format.blobs import BLOCK, Blob, checksum, is_safe_key, sniff_failed_download
from restpoint._format.dtypes import DTYPES
from restpoint._format.reader import Role
from restpoint._format.tensorfile import is_sane_shape

MANIFEST = "restpoint.json"
VERSION = 2
"""The newest version of the format. A manifest has the lowest one that its entries allow."""
SIZE_LIMIT = 500_000_000
DATA_PARALLEL = "data_parallel"
"""A detail of a rank-local record: DDP wrapped the module, so each rank's copy is a whole model."""
OWN_DETAILS = "own"
"""A detail of a rank-local record: the entry's details on that rank, where they are not rank 0's."""
_HEAD = 256 << 10
_MAX_BLOCK = 16 << 20
_T = TypeVar("_T")


def now() -> str:
    """Give the current time as a manifest records it."""
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


CheckpointId = tuple[int, int, str]
"""Tells one of a run's checkpoints from all others, whatever folder it lies in. The newer sorts later."""


class Code(msgspec.Struct):
    """The training code's git commit."""

    commit: str
    dirty: bool


class Summary(msgspec.Struct, kw_only=True):
    """What a listing needs to know of a checkpoint."""

    kind: Literal["checkpoint", "export"]
    run: str | None = None
    folder: str = ""
    step: int | None = None
    generation: int = 0
    sequence: int = 0
    finished: bool = False
    """Whether training had reached its last step."""
    finite: bool = True
    """Whether the weights are free of NaN and Inf."""
    finite_optimizer: bool = True
    """Whether the optimizers' state is too. Release 0.1.0 did not look."""
    ranks: int = 1
    time: str = msgspec.field(default_factory=now)
    tensors: int = 0
    bytes: int = 0
    metrics: dict[str, str] = {}
    """The metrics as text, since JSON has no NaN."""
    seconds: dict[str, str] = {}
    """How long the save took: "stall", and "write" up to this manifest."""
    skipped: list[str] = []
    """The `skip` patterns that the run has already acted on."""
    versions: dict[str, str] = {}
    code: Code | None = None
    continues: tuple[str, CheckpointId] | None = None
    """The run and `identity` of the checkpoint that was last copied into the run's folder and resumed from there."""

    @property
    def diverged(self) -> bool:
        """Whether training cannot usefully go on from it. A weight with an infinite moment never moves again."""
        return not (self.finite and self.finite_optimizer)

    @property
    def identity(self) -> CheckpointId:
        return self.generation, self.sequence, self.time


class FileRecord(msgspec.Struct, omit_defaults=True):
    """One file of the checkpoint, with a checksum for each block."""

    name: str
    size: int
    xxh3: list[str]
    sha256: str | None = None
    state: bool = False
    """Whether it holds training state, which stripping deletes."""


class ChunkRecord(msgspec.Struct, array_like=True, gc=False):
    """One region of a tensor, and where its bytes start."""

    file: int
    """The index of its file in `Contents.files`."""
    start: int
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


class TensorRecord(msgspec.Struct, omit_defaults=True):
    """One tensor, or with `same_as`, a further name for a tied one."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    chunks: msgspec.Raw = msgspec.Raw(b"[]")
    """A list of ChunkRecord, decoded when the tensor is read: at a thousand ranks, most of the manifest."""
    same_as: str | None = None
    buffer: bool = False
    device: str = "cpu"


class PartRecord(msgspec.Struct):
    """The share of a split entry that some ranks held, such as a pipeline stage."""

    ranks: list[int]
    members: list[str]
    """The names of its tensors and extra state, or of the parameters whose optimizer state it is."""


class EntryRecord(msgspec.Struct, omit_defaults=True):
    """One entry of the saved state."""

    name: str
    role: Role
    tensors: list[TensorRecord] = []
    values: str | None = None
    """The JSON file that holds this entry's tree, under its name."""
    layout: str = ""
    folder: str = ""
    details: dict[str, Any] = {}
    rank: int | None = None
    """If set, this record holds what that rank has in place of the common record's tree and tensors."""
    ranks: list[int] | None = None
    """If set, the record has only sharded tensors, which these ranks held together. `rank` is the first of them."""
    parts: list[PartRecord] = []
    """If the ranks held different members, what each held. Rank 0's part comes first."""


class Contents(msgspec.Struct, kw_only=True):
    """The files and entries of a checkpoint."""

    block: int = BLOCK
    files: list[FileRecord]
    entries: list[EntryRecord]
    provenance: dict[str, Any] = {}
    """For an export, what it was made from."""
    config: dict[str, Any] | None = None
    """For a run's checkpoint, the settings that its script gave as `config`."""


class Manifest(msgspec.Struct):
    """All that restpoint.json says."""

    summary: Summary
    contents: Contents


class _Envelope(msgspec.Struct):
    """The outer object of a manifest. Its fields, and how they are checksummed, are the same in every version."""

    format: str
    version: int
    summary_xxh3: str
    summary: msgspec.Raw
    contents_xxh3: str = ""
    contents: msgspec.Raw = msgspec.Raw(b"null")


class _FileSize(msgspec.Struct):
    name: str
    size: int


class _FileSizes(msgspec.Struct):
    files: list[_FileSize]


class _Outline(msgspec.Struct):
    contents: _FileSizes


class ForeignManifestError(CheckpointError):
    """A file has our manifest's name, but another program wrote it."""


def encode_manifest(manifest: Manifest) -> bytes:
    """Give the bytes of restpoint.json, with its two checksums."""
    summary, contents = _canonical(manifest.summary), _canonical(manifest.contents)
    version = _version_for(manifest.contents.entries)
    return msgspec.json.encode(
        _Envelope(
            "restpoint",
            version,
            _seal(version, summary),
            msgspec.Raw(summary),
            _seal(version, contents),
            msgspec.Raw(contents),
        )
    )


def _version_for(entries: list[EntryRecord]) -> int:
    """Give the lowest version whose readers understand these entries. Version 1 takes rank 0's part for the whole."""
    split = {entry.name for entry in entries if entry.parts}
    is_new = any(entry.ranks is not None or (entry.rank is not None and entry.name in split) for entry in entries)
    return max([2 if is_new else 1, *(entry.details.get("format", 1) for entry in entries)])


def with_folder(data: bytes, folder: str) -> bytes:
    """Give a checked manifest another folder's name, and keep every other field, known or not."""
    envelope = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=_Envelope)
    summary = _canonical(msgspec.json.decode(envelope.summary) | {"folder": folder})
    envelope.summary, envelope.summary_xxh3 = msgspec.Raw(summary), _seal(envelope.version, summary)
    return msgspec.json.encode(envelope)


def read_summary(blob: Blob) -> Summary:
    """Read and check the summary. Of a large manifest, only the head is read."""
    if blob.size > _HEAD:
        head, found, _ = blob.read(0, _HEAD).rpartition(b',"contents_xxh3":')
        if found and head.startswith(b'{"format":"restpoint",'):
            return _summary(blob, _envelope(blob, head + b"}"))
    envelope = _envelope(blob, _whole(blob))
    summary = _summary(blob, envelope)
    _unseal(blob, envelope.version, envelope.contents, envelope.contents_xxh3)
    return summary


def read_manifest(blob: Blob) -> Manifest:
    """Read and check the whole manifest."""
    envelope = _envelope(blob, _whole(blob))
    summary = _summary(blob, envelope)
    contents = _decode(blob, _unseal(blob, envelope.version, envelope.contents, envelope.contents_xxh3), Contents)
    _validate(blob, contents)
    return Manifest(summary, contents)


def recorded_sizes(data: bytes) -> dict[str, int]:
    """Give the size of each file, from the bytes of a manifest that is known to be valid. Tensors are not decoded."""
    outline = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=_Outline)
    return {file.name: file.size for file in outline.contents.files}


def read_chunks(blob: Blob, record: TensorRecord) -> list[ChunkRecord]:
    """Decode the chunks of one tensor."""
    return _decode(blob, record.chunks, list[ChunkRecord])


def _whole(blob: Blob) -> bytes:
    if blob.size > SIZE_LIMIT:
        raise blob.damaged(f"has {blob.size:,} bytes, past the limit of {SIZE_LIMIT:,} for a manifest")
    return blob.read()


def _envelope(blob: Blob, data: bytes) -> _Envelope:
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
    except msgspec.ValidationError as error:
        if b'_xxh3"' in data:
            raise blob.damaged(f"is not a valid manifest ({error})") from None
        raise ForeignManifestError(f"{blob} is not a restpoint manifest ({error}).") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise blob.damaged(sniff_failed_download(data) or f"is not valid JSON ({error})") from None
    if envelope.format != "restpoint":
        raise blob.damaged(f"is not a valid manifest: it calls its format {envelope.format[:40]!r}")
    return envelope


def _summary(blob: Blob, envelope: _Envelope) -> Summary:
    data = _unseal(blob, envelope.version, envelope.summary, envelope.summary_xxh3)
    if envelope.version > VERSION:
        raise CheckpointError(
            f"{blob} has format {envelope.version}, which is newer than the format {VERSION} that this restpoint "
            "reads. Nothing was changed. Upgrade restpoint to open it."
        )
    summary = _decode(blob, data, Summary)
    try:
        for number in (*summary.metrics.values(), *summary.seconds.values()):
            float(number)
    except ValueError as error:
        raise blob.damaged(f"is not a valid manifest ({error})") from None
    return summary


def _canonical(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def _seal(version: int, data: bytes | msgspec.Raw) -> str:
    return checksum(b"%d:%b" % (version, data))


def _unseal(blob: Blob, version: int, data: msgspec.Raw, expected: str) -> bytes | msgspec.Raw:
    if _seal(version, data) == expected:
        return data
    try:
        rewritten = _canonical(json.loads(bytes(data)))  # An editor may have indented it, or moved keys.
    except (ValueError, RecursionError) as error:
        raise blob.damaged(f"is not valid JSON ({error})") from None
    if _seal(version, rewritten) == expected:
        return rewritten
    newer = f", and names format {version}, newer than the format {VERSION} that this restpoint reads"
    raise blob.damaged("fails its own checksum" + (newer if version > VERSION else ""))


def _decode(blob: Blob, data: bytes | msgspec.Raw, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise blob.damaged(f"is not a valid manifest ({error})") from None


def _validate(blob: Blob, contents: Contents) -> None:
    def invalid(cause: str) -> DamagedError:
        return blob.damaged(f"is not a valid manifest: {cause}")

    if not 0 < contents.block <= _MAX_BLOCK:
        raise invalid(f"its block size is {contents.block}")
    files = {file.name for file in contents.files}
    for name in (*files, *(entry.folder for entry in contents.entries if entry.folder)):
        if not is_safe_key(name):
            raise invalid(f"the name {name!r} leads out of the folder")
    for file in contents.files:
        if file.size < 0 or len(file.xxh3) != -(-file.size // contents.block):
            raise invalid(f"the checksums of {file.name} do not cover it")
    for entry in contents.entries:
        if entry.values is not None and entry.values not in files:
            raise invalid(f"{entry.name} needs the unlisted file {entry.values!r}")
        if not all(part.ranks for part in entry.parts):
            raise invalid(f"a part of {entry.name} has no ranks")
        stored = {tensor.name for tensor in entry.tensors if tensor.same_as is None}
        for tensor in entry.tensors:
            if tensor.dtype not in DTYPES or not is_sane_shape(tensor.shape):
                raise invalid(f"{tensor.name} has no usable dtype and shape")
            if tensor.same_as is not None and tensor.same_as not in stored:
                raise invalid(f"{tensor.name} is tied to the missing {tensor.same_as}")

"""Describes what one checkpoint holds, from its headers and without running any code from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from restpoint._foreign.locate import Step, moving_on, open_reader
from restpoint._format.integrity import Depth
from restpoint._format.layouts import traits_of
from restpoint._format.reader import Reader, Role, StoredEntry
from restpoint._format.tensors import Shape, StoredTensor
from restpoint._stores import Location

_PREVIEW_LIMIT = 1 << 20
"""A value with this many bytes of tensors is not read for a preview."""


class TensorTotals(NamedTuple):
    """Sums over some tensors, in which tied names count once."""

    tensors: int
    values: int
    bytes: int


@dataclass(frozen=True)
class TensorDescription:
    """One tensor's name, type and size."""

    name: str
    dtype: str
    shape: Shape
    bytes: int


@dataclass(frozen=True)
class EntryDescription:
    """What one entry of a checkpoint holds."""

    name: str
    role: Role
    layout: str | None
    totals: TensorTotals
    dtypes: list[str]
    base: str | None
    """The model that an adapter or a head was trained on."""
    class_name: str | None
    preview: str | None
    """The repr of a plain value that holds no large tensor."""
    contents: list[TensorDescription] | None
    """Every tensor, if that was asked for."""


@dataclass(frozen=True)
class CheckpointDescription:
    """What a checkpoint holds, and what it says of itself."""

    location: str
    kind: str
    step: int | None
    totals: TensorTotals
    files: int
    file_bytes: int
    metrics: Mapping[str, float]
    details: Mapping[str, Any]
    config: Mapping[str, Any] | None
    entries: list[EntryDescription]


def show(location: Location, *, step: Step = None, tensors: bool = False) -> CheckpointDescription:
    """Describe a checkpoint, with every tensor if `tensors`. Raises DamagedError if a file is missing or cut short."""
    return moving_on(lambda: _describe(open_reader(location, step=step), tensors=tensors), location, step=step)


def _describe(reader: Reader, *, tensors: bool) -> CheckpointDescription:
    reader.integrity(Depth.FILES)
    entries = reader.entries.values()
    return CheckpointDescription(
        location=reader.location,
        kind=reader.kind,
        step=reader.step,
        totals=_totals(tensor for entry in entries for tensor in entry.tensors.values()),
        files=len(reader.files),
        file_bytes=sum(blob.size for blob in reader.files.values()),
        metrics=reader.metrics,
        details=reader.details,
        config=reader.config,
        entries=[_describe_entry(reader, entry, tensors=tensors) for entry in entries],
    )


def _totals(tensors: Iterable[StoredTensor]) -> TensorTotals:
    stored = set(tensors)
    return TensorTotals(len(stored), sum(tensor.count for tensor in stored), sum(tensor.nbytes for tensor in stored))


def _describe_entry(reader: Reader, entry: StoredEntry, *, tensors: bool) -> EntryDescription:
    totals = _totals(entry.tensors.values())
    class_name = entry.details.get("class")
    has_preview = reader.traits.declares_entries and entry.role == "value" and totals.bytes < _PREVIEW_LIMIT
    contents = (TensorDescription(name, t.dtype.name, t.shape, t.nbytes) for name, t in entry.tensors.items())
    return EntryDescription(
        name=entry.name,
        role=entry.role,
        layout=entry.layout or None,
        totals=totals,
        dtypes=sorted({tensor.dtype.name for tensor in entry.tensors.values()}),
        base=_base_of(entry),
        class_name=class_name if isinstance(class_name, str) else None,
        preview=repr(entry.value()) if has_preview else None,
        contents=list(contents) if tensors else None,
    )


def _base_of(entry: StoredEntry) -> str | None:
    if entry.role != "weights" or traits_of(entry.layout).whole_model:
        return None
    # Imported late, so that showing a whole model does not pay for the adapters' code.
    from restpoint._adapters.fingerprints.base import recorded_base

    return str(base) if (base := recorded_base(entry)) else None

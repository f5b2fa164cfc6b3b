"""Joins the ranks' reports of what they wrote into the contents of one manifest."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from restpoint._format.manifest import ChunkRecord, Contents, EntryRecord, FileRecord
from restpoint._format.tensors import Shape

ChunkPlacement = tuple[str, str, int | None, int, int, Shape, Shape]
"""Where a chunk lies: entry, tensor, the `rank` of its record, index of its file, first byte, offsets and shape."""


class RankPart(NamedTuple):
    """What one rank has written."""

    files: list[FileRecord]
    entries: list[EntryRecord]
    """The records, without their chunks. The first rank of each part gives its share of a common record."""
    placements: list[ChunkPlacement]
    not_finite: list[str]
    """The weights that hold NaN or Inf."""
    not_finite_in_optimizer: Sequence[str] = ()


def assemble(parts: Sequence[RankPart]) -> Contents:
    """Make the manifest's contents from every rank's part, in the order of the ranks."""
    files: list[FileRecord] = []
    chunks: dict[tuple[str, str, int | None], dict[Shape, ChunkRecord]] = defaultdict(dict)
    for part in parts:
        first = len(files)
        files += part.files
        for entry, name, copy, file, start, offsets, shape in part.placements:
            if 0 not in shape:
                chunks[entry, name, copy][offsets] = ChunkRecord(first + file, start, offsets, shape)
    entries = []
    for record in _with_shares_joined(record for part in parts for record in part.entries):
        tensors = []
        for tensor in record.tensors:
            by_offsets = chunks[record.name, tensor.name, record.rank]
            found = [by_offsets[offsets] for offsets in sorted(by_offsets)]  # A reader searches them.
            tensors.append(msgspec.structs.replace(tensor, chunks=msgspec.Raw(msgspec.json.encode(found))))
        entries.append(msgspec.structs.replace(record, tensors=tensors))
    return Contents(files=files, entries=entries)


def _with_shares_joined(records: Iterable[EntryRecord]) -> list[EntryRecord]:
    shares: dict[str, list[EntryRecord]] = defaultdict(list)
    local: list[EntryRecord] = []
    for record in records:
        (shares[record.name] if record.rank is None else local).append(record)
    joined = []
    for first, *others in shares.values():
        tensors = {tensor.name: tensor for tensor in first.tensors}
        for tensor in (tensor for share in others for tensor in share.tensors):
            tensors.setdefault(tensor.name, tensor)
        parts = [part for share in (first, *others) for part in share.parts]
        joined.append(msgspec.structs.replace(first, tensors=list(tensors.values()), parts=parts))
    return joined + local

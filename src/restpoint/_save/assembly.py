"""Joins the ranks' reports of what they wrote into the contents of one manifest."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from restpoint._format.manifest import ChunkRecord, Contents, EntryRecord, FileRecord
from restpoint._format.tensors import Shape

ChunkPlacement = tuple[str, str, bool, int, int, Shape, Shape]
"""Where a chunk lies: entry, tensor, whether it is rank-local, index of its file, first byte, offsets and shape."""


class RankPart(NamedTuple):
    """What one rank has written."""

    files: list[FileRecord]
    entries: list[EntryRecord]
    """The records, without their chunks. Rank 0 gives the common ones, and the others only rank-local ones."""
    placements: list[ChunkPlacement]
    not_finite: list[str]
    """The weights that hold NaN or Inf."""
    not_finite_in_optimizer: Sequence[str] = ()


def assemble(parts: Sequence[RankPart]) -> Contents:
    """Make the manifest's contents from every rank's part, in the order of the ranks."""
    files: list[FileRecord] = []
    chunks: dict[tuple[str, str, int | None], dict[Shape, ChunkRecord]] = defaultdict(dict)
    for rank, part in enumerate(parts):
        first = len(files)
        files += part.files
        for entry, name, rank_local, file, start, offsets, shape in part.placements:
            if 0 not in shape:
                chunks[entry, name, rank if rank_local else None][offsets] = ChunkRecord(
                    first + file, start, offsets, shape
                )
    entries = []
    for record in (record for part in parts for record in part.entries):
        tensors = []
        for tensor in record.tensors:
            found = list(chunks[record.name, tensor.name, record.rank].values())
            tensors.append(msgspec.structs.replace(tensor, chunks=msgspec.Raw(msgspec.json.encode(found))))
        entries.append(msgspec.structs.replace(record, tensors=tensors))
    return Contents(files=files, entries=entries)

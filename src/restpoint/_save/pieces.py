"""Joins the blocks of a save plan into pieces, so that a large tensor is copied with few calls."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from restpoint._format.blobs import BLOCK
from restpoint._save.plan import SavePlan, Segment
from restpoint._save.staging import EXTENT_BLOCKS


class Piece(NamedTuple):
    """Blocks of one file that lie side by side in one extent of the staging buffer."""

    blocks: range
    slots: range
    segments: list[Segment]
    """One for each tensor, with its offset from the start of the piece."""


class PieceLayout:
    """The pieces of a plan in a staging buffer with so many slots. Like the plan, it serves many saves."""

    def __init__(self, plan: SavePlan, slots: int, most: int) -> None:
        """`most` is the number of blocks in a full piece."""
        self.key = plan, slots, most
        self.pieces: list[Piece] = []
        self._segments_of: dict[int, list[tuple[int, Segment]]] = defaultdict(list)
        for file in plan.files:
            first = file.blocks.start
            while first < file.blocks.stop:
                slot = first % slots
                count = min(most, file.blocks.stop - first, slots - slot, EXTENT_BLOCKS - slot % EXTENT_BLOCKS)
                blocks = range(first, first + count)
                segments = _joined(plan, blocks)
                for segment in segments:
                    self._segments_of[segment.item].append((len(self.pieces), segment))
                self.pieces.append(Piece(blocks, range(slot, slot + count), segments))
                first += count

    def of(self, items: Iterable[int], *, every_piece: bool) -> list[Piece]:
        """Return the pieces with only these items' segments. Empty ones are left out, unless `every_piece`."""
        chosen: dict[int, list[Segment]] = defaultdict(list)
        for item in items:
            for number, segment in self._segments_of.get(item, ()):
                chosen[number].append(segment)
        numbers = range(len(self.pieces)) if every_piece else sorted(chosen)
        return [Piece(*self.pieces[number][:2], chosen[number]) for number in numbers]


def _joined(plan: SavePlan, blocks: range) -> list[Segment]:
    segments: list[Segment] = []
    for number in blocks:
        for item, offset, start, size in plan.blocks[number].segments:
            if segments and (last := segments[-1]).item == item:
                segments[-1] = last._replace(size=last.size + size)
            else:
                segments.append(Segment(item, (number - blocks.start) * BLOCK + offset, start, size))
    return segments

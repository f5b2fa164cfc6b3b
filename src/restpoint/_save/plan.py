"""Which tensor goes where, for one rank: in which file, and at which byte of which block.

Working this out takes longer than a stall should, so it is done once and reused while the state keeps its shape.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from restpoint._format.blobs import BLOCK
from restpoint._format.dtypes import DType
from restpoint._format.manifest import TensorRecord
from restpoint._format.tensorfile import SHARD_LIMIT, FileLayout, index_file, lay_out, nbytes, shard
from restpoint._format.tensors import Region, Shape
from restpoint._save.assembly import ChunkPlacement
from restpoint._save.names import check_names, state_key
from restpoint._save.write_items import WriteItem
from restpoint._state.entry import EntryState
from restpoint._torch.tensors import FORMAT_DTYPES, is_sharded, local_region

_LEAST_SHARD = 64 << 20


class PlannedTensor(NamedTuple):
    """This rank's part of one tensor."""

    entry: str
    name: str
    dtype: DType
    shape: Shape
    region: Region
    own: bool
    """It differs from rank 0's, so this rank stores its own."""
    weights: bool
    buffer: bool

    @property
    def label(self) -> str:
        return f"{self.entry}.{self.name}"

    @property
    def size(self) -> int:
        return nbytes((self.dtype, self.region.shape))


class Segment(NamedTuple):
    item: int
    offset: int
    """In the block."""
    start: int
    """In the item."""
    size: int


@dataclass
class Block:
    size: int
    header: bytes
    """The part of the file's header that falls in this block."""
    segments: list[Segment] = field(default_factory=list)
    floats: list[tuple[int, int, DType, bool]] = field(default_factory=list)
    """Runs of weights to check: start, stop, type, and whether they are buffers."""


class TensorFilePlan(NamedTuple):
    key: str
    state: bool
    size: int
    blocks: range
    placed: list[tuple[PlannedTensor, int]]
    """Each item, and its first byte."""


class _Loose(NamedTuple):
    """A tensor that goes in a file of whichever rank writes it."""

    stem: str
    state: bool
    name: str
    item: PlannedTensor


@dataclass
class _FileDraft:
    key: str
    state: bool
    items: dict[str, PlannedTensor] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)


class SavePlan:
    def __init__(
        self,
        captures: Sequence[EntryState],
        own: Mapping[str, set[str]],
        rank: int,
        ranks: int,
        choose: Callable[[list[WriteItem]], Iterable[WriteItem]],
    ) -> None:
        """`own` names each entry's tensors that differ from rank 0's. `choose` says which offers this rank writes."""
        self.files: list[TensorFilePlan] = []
        self.items: list[PlannedTensor] = []
        self.blocks: list[Block] = []
        self.indexes: dict[str, bytes] = {}
        self.records = {capture.name: _records(capture) for capture in captures}
        self._blocks_of: list[range] = []
        self._tag = f"rank-{rank:05d}" if ranks > 1 else "tensors"
        items = {capture.name: _items(capture, own.get(capture.name, set())) for capture in captures}
        share = sum(nbytes((item.dtype, item.shape)) for held in items.values() for item in held.values()) // ranks
        whole: list[_FileDraft] = []
        loose: list[_Loose] = []
        for capture in captures:
            self._sort_out(capture, items[capture.name], share, whole, loose)
        check_names(captures, [*(draft.key for draft in whole), *self.indexes])

        # A rank offers only what it holds as rank 0 does.
        offers: dict[WriteItem, _FileDraft | _Loose] = {}
        for draft in whole:
            if not any(item.own for item in draft.items.values()):
                size = (max(1, sum(item.size for item in draft.items.values())),)
                offers[WriteItem(draft.key, size, (0,), size, 1)] = draft
        for place in loose:
            item = place.item
            if not item.own and item.size:
                offers[WriteItem(f"{item.entry}\0{item.name}", item.shape, *item.region, item.dtype.size)] = place
        chosen = [offers[offer] for offer in choose(list(offers))]
        mine = [place for place in chosen if not isinstance(place, _FileDraft)]
        for entry, held in items.items():
            stem = state_key(self._tag)
            mine += [
                _Loose(stem, True, f"{entry}/{name}", item) for name, item in held.items() if item.own and item.size
            ]
        for draft in (*(draft for draft in chosen if isinstance(draft, _FileDraft)), *_gather(mine)):
            self._add(draft)

    def placements(self) -> list[ChunkPlacement]:
        """List where each chunk of this rank lies, for the manifest."""
        return [
            (item.entry, item.name, item.own, number, start, item.region.offsets, item.region.shape)
            for number, file in enumerate(self.files)
            for item, start in file.placed
        ]

    def blocks_of(self, items: Iterable[int]) -> list[int]:
        return sorted({number for index in items for number in self._blocks_of[index]})

    def _sort_out(
        self,
        capture: EntryState,
        items: Mapping[str, PlannedTensor],
        share: int,
        whole: list[_FileDraft],
        loose: list[_Loose],
    ) -> None:
        """Into files that a library loads, which one rank writes whole, and tensors that may go in any rank's file."""
        left = dict(items)
        for file in capture.weight_files:
            held = {name: items[source] for name, source in file.tensors.items()}
            for source in file.tensors.values():
                left.pop(source, None)
            if any(is_sharded(capture.tensors[source]) for source in file.tensors.values()):
                stem = f"{file.key.removesuffix('.safetensors')}.{self._tag}"
                loose += [_Loose(stem, False, name, item) for name, item in held.items()]
                continue
            sizes = {name: item.size for name, item in held.items()}
            total = sum(sizes.values())
            # Weights past one rank's share are cut finer, so that the ranks can split them evenly.
            limit = min(SHARD_LIMIT, total if total <= share else max(_LEAST_SHARD, share // 4))
            shards = shard(file.key, sizes, total if file.whole else limit)
            whole += [
                _FileDraft(key, False, {n: held[n] for n in names}, file.metadata) for key, names in shards.items()
            ]
            if len(shards) > 1:
                self.indexes.update([index_file(file.key, shards, total)])
        if capture.role == "weights":
            stem = f"{capture.folder}/extra_state.{self._tag}".lstrip("/")
            loose += [_Loose(stem, False, name, item) for name, item in left.items()]
        else:
            loose += [_Loose(state_key(self._tag), True, f"{capture.name}/{name}", item) for name, item in left.items()]

    def _add(self, draft: _FileDraft) -> None:
        layout = lay_out({name: (item.dtype, item.region.shape) for name, item in draft.items.items()}, draft.metadata)
        first = len(self.blocks)
        for start in range(0, layout.size, BLOCK):
            self.blocks.append(Block(min(BLOCK, layout.size - start), layout.header[start : start + BLOCK]))
        self._place(draft, layout, first)
        placed = [(draft.items[name], start) for name, start in layout.starts.items()]
        self.files.append(TensorFilePlan(draft.key, draft.state, layout.size, range(first, len(self.blocks)), placed))

    def _place(self, draft: _FileDraft, layout: FileLayout, first: int) -> None:
        for name, start in layout.starts.items():
            item = draft.items[name]
            stop = start + item.size
            numbers = range(start // BLOCK, -(-stop // BLOCK)) if item.size else range(0)
            for number in numbers:
                block, base = self.blocks[first + number], number * BLOCK
                a, b = max(start, base) - base, min(stop, base + BLOCK) - base
                block.segments.append(Segment(len(self.items), a, base + a - start, b - a))
                if item.weights and item.dtype.kind in ("float", "complex"):
                    if block.floats and block.floats[-1][1:] == (a, item.dtype, item.buffer):
                        a = block.floats.pop()[0]
                    block.floats.append((a, b, item.dtype, item.buffer))
            self.items.append(item)
            self._blocks_of.append(range(first + numbers.start, first + numbers.stop))


def _items(capture: EntryState, own: set[str]) -> dict[str, PlannedTensor]:
    weights = capture.role == "weights"
    return {
        name: PlannedTensor(
            capture.name,
            name,
            FORMAT_DTYPES[tensor.dtype],
            tuple(tensor.shape),
            local_region(tensor),
            name in own,
            not name.startswith("/") if weights else tensor.requires_grad,
            name in capture.buffers,
        )
        for name, tensor in capture.tensors.items()
        if name not in capture.ties
    }


def _records(capture: EntryState) -> list[TensorRecord]:
    return [
        TensorRecord(
            name,
            FORMAT_DTYPES[tensor.dtype].code,
            tuple(tensor.shape),
            same_as=capture.ties.get(name),
            buffer=name in capture.buffers,
            device="cpu" if tensor.is_cpu else tensor.device.type,
        )
        for name, tensor in capture.tensors.items()
    ]


def _gather(places: Iterable[_Loose]) -> list[_FileDraft]:
    by_file: dict[tuple[str, bool], dict[str, PlannedTensor]] = defaultdict(dict)
    for stem, state, name, item in places:
        while name in by_file[stem, state]:  # The manifest says which is which.
            name += "'"
        by_file[stem, state][name] = item
    return [
        _FileDraft(key, state, {name: items[name] for name in names})
        for (stem, state), items in by_file.items()
        for key, names in shard(f"{stem}.safetensors", {n: i.size for n, i in items.items()}, SHARD_LIMIT).items()
    ]

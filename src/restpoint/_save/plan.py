"""The plan of one rank's save: which file each tensor goes to, and at which byte of which block.

Working this out takes longer than a stall should, so it is done once and reused while the state keeps its shape.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from restpoint._dist.group import Channel, ProcessGroup
from restpoint._format.blobs import BLOCK
from restpoint._format.dtypes import DTYPES, DType
from restpoint._format.manifest import TensorRecord
from restpoint._format.tensorfile import SHARD_LIMIT, FileLayout, index_file, lay_out, nbytes, shard
from restpoint._format.tensors import Region, Shape
from restpoint._save.assembly import ChunkPlacement
from restpoint._save.balance import ReplicaGroup, Replication, WriteItem, assign
from restpoint._save.names import check_names, rank_local_key, rank_tag, state_key, weights_key
from restpoint._state.entry import EntryState
from restpoint._torch.shards import GlobalTensor, LiveTensor
from restpoint._torch.tensors import FORMAT_DTYPES

_LEAST_SHARD = 64 << 20


class Watched(Enum):
    """The kinds of tensor in which NaN or Inf means that training has diverged."""

    PARAMETER = auto()
    BUFFER = auto()
    """It may be infinite, as a mask is."""
    OPTIMIZER_STATE = auto()


class PlannedTensor(NamedTuple):
    """One part of a tensor that this rank holds."""

    entry: str
    name: str
    dtype: DType
    shape: Shape
    region: Region
    part: int | None
    """Its index among the parts of a `GlobalTensor`. It is None for a plain tensor."""
    copy: int | None
    """If it differs from the common one, the first of the ranks that hold this rank-local copy."""
    watched: Watched | None

    @property
    def label(self) -> str:
        return f"{self.entry}.{self.name}"

    @property
    def size(self) -> int:
        return nbytes((self.dtype, self.region.shape))


class Segment(NamedTuple):
    """The bytes of one planned tensor that fall in one block."""

    item: int
    offset: int
    """Where they begin in the block."""
    start: int
    """Where they begin in the tensor."""
    size: int


@dataclass
class Block:
    """One block of a file: the unit that is copied, checksummed and written."""

    size: int
    header: bytes
    """The part of the file's header that falls in this block."""
    segments: list[Segment] = field(default_factory=list)
    floats: list[tuple[int, int, DType, bool]] = field(default_factory=list)
    """The runs of watched values to check for NaN: start, stop, type, and whether they are buffers."""


class TensorFilePlan(NamedTuple):
    """One safetensors file that this rank writes."""

    key: str
    state: bool
    size: int
    blocks: range
    placed: list[tuple[PlannedTensor, int]]
    """Each item, and its first byte."""


class _Loose(NamedTuple):
    """A part of a tensor that goes in a file of whichever rank writes it."""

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


_Parts = dict[str, list[PlannedTensor]]
"""This rank's parts of each tensor of one entry."""


class SavePlan:
    """The tensor files that this rank writes, laid out in blocks."""

    def __init__(
        self,
        states: Sequence[EntryState],
        rank_local: Mapping[str, Mapping[str, Sequence[int]]],
        split: Collection[str],
        group: ProcessGroup,
        channel: Channel,
    ) -> None:
        """Plan together with the other ranks.

        `rank_local` has each entry's tensors that differ from the common ones, with the ranks that hold this copy.
        `split` names the entries whose parts are joined, so that no rank has a whole file of them.
        """
        self.files: list[TensorFilePlan] = []
        self.items: list[PlannedTensor] = []
        self.blocks: list[Block] = []
        self.indexes: dict[str, bytes] = {}
        self.records = {state.name: _records(state) for state in states}
        self.compared: dict[ReplicaGroup, list[PlannedTensor]] | None = None
        """The shards whose bytes each save must compare with other ranks'. It is None if no rank has any."""
        self._tag = rank_tag(group.rank) if group.size > 1 else "tensors"
        parts = {state.name: _parts(state, rank_local.get(state.name, {})) for state in states}
        stored = (record for records in self.records.values() for record in records if record.same_as is None)
        total = sum(nbytes((DTYPES[record.dtype], record.shape)) for record in stored)
        # Rank 0's figure, so that all ranks cut the weights into the same files.
        share = channel.gather_broadcast(total, lambda totals: totals[0]) // group.size
        whole: list[_FileDraft] = []
        loose: list[_Loose] = []
        for state in states:
            self._sort_out(state, parts[state.name], None if state.name in split else share, whole, loose)
        own = [place for state in states for place in self._rank_local(state, parts[state.name])]
        loose = [place for place in loose if place.item.copy is None]
        loose += [place for place in own if place.item.part is not None]  # The ranks of a mesh share the work.
        check_names(states, [*(draft.key for draft in whole), *self.indexes])

        places = _write_items(states, whole, loose)
        assignment = channel.scatter([*places, *_absent(states, rank_local)], assign)
        if assignment.compares is not None:
            shards = {item: place.item for item, place in places.items() if isinstance(place, _Loose)}
            self.compared = {key: [shards[item] for item in items] for key, items in assignment.compares.items()}
        writes = set(assignment.writes)
        chosen = [place for item, place in places.items() if item in writes]
        mine = [place for place in chosen if isinstance(place, _Loose)]
        mine += [place for place in own if place.item.part is None]
        for draft in (*(draft for draft in chosen if isinstance(draft, _FileDraft)), *_into_files(mine)):
            self._add(draft)

    def placements(self) -> list[ChunkPlacement]:
        """List where each chunk of this rank lies, for the manifest."""
        return [
            (item.entry, item.name, item.copy, number, start, item.region.offsets, item.region.shape)
            for number, file in enumerate(self.files)
            for item, start in file.placed
        ]

    def _sort_out(
        self, state: EntryState, parts: _Parts, share: int | None, whole: list[_FileDraft], loose: list[_Loose]
    ) -> None:
        """Sort an entry's tensors into files that a library loads, which one rank writes whole, and loose parts.

        `share` is how many bytes a rank should write. Without it, all parts are loose.
        """
        left = dict(parts)
        for file in state.weight_files:
            for source in file.tensors.values():
                left.pop(source, None)
            if share is None or any(
                isinstance(state.tensors[source], GlobalTensor) for source in file.tensors.values()
            ):
                stem = f"{file.key.removesuffix('.safetensors')}.{self._tag}"
                loose += [
                    _Loose(stem, False, name, item) for name, source in file.tensors.items() for item in parts[source]
                ]
                continue
            held = {name: parts[source][0] for name, source in file.tensors.items()}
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
        rest = [item for items in left.values() for item in items]
        if state.role == "weights":
            loose += [_Loose(weights_key(state, f"extra_state.{self._tag}"), False, item.name, item) for item in rest]
        else:
            loose += [_Loose(state_key(self._tag), True, f"{state.name}/{item.name}", item) for item in rest]

    def _rank_local(self, state: EntryState, parts: _Parts) -> list[_Loose]:
        """Place the tensors that this rank stores for itself.

        A module's are weights, and this is their only copy, so stripping must leave them. That goes for buffers too:
        they may be BatchNorm's statistics, but also the packed weights of a quantised expert.
        """
        are_weights = state.role == "weights"
        stem = rank_local_key(state, self._tag) if are_weights else state_key(self._tag)
        items = (item for items in parts.values() for item in items if item.copy is not None and item.size)
        return [_Loose(stem, not are_weights, f"{state.name}/{item.name}", item) for item in items]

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
                if item.watched and item.dtype.kind in ("float", "complex"):
                    is_buffer = item.watched == Watched.BUFFER
                    if block.floats and block.floats[-1][1:] == (a, item.dtype, is_buffer):
                        a = block.floats.pop()[0]
                    block.floats.append((a, b, item.dtype, is_buffer))
            self.items.append(item)


def _parts(state: EntryState, rank_local: Mapping[str, Sequence[int]]) -> _Parts:
    parts: _Parts = {}
    for name, tensor in state.tensors.items():
        if name in state.aliases:
            continue
        dtype, shape = FORMAT_DTYPES[tensor.dtype], tuple(tensor.shape)
        traits = rank_local[name][0] if name in rank_local else None, _watched(state, name)
        regions: Iterable[tuple[int | None, Region]] = (
            enumerate(tensor.regions) if isinstance(tensor, GlobalTensor) else [(None, Region.whole(shape))]
        )
        parts[name] = [PlannedTensor(state.name, name, dtype, shape, region, part, *traits) for part, region in regions]
    return parts


def _watched(state: EntryState, name: str) -> Watched | None:
    if state.role == "weights":
        return None if name.startswith("/") else Watched.BUFFER if name in state.buffers else Watched.PARAMETER
    if state.tensors[name].requires_grad:
        return Watched.PARAMETER
    return Watched.OPTIMIZER_STATE if state.role == "optimizer" or name in state.optimizer_state else None


def _write_items(
    states: Sequence[EntryState], whole: Iterable[_FileDraft], loose: Iterable[_Loose]
) -> dict[WriteItem, _FileDraft | _Loose]:
    """List what this rank could write for others too, which leaves out files with a rank-local tensor."""
    tensors = {state.name: state.tensors for state in states}
    places: dict[WriteItem, _FileDraft | _Loose] = {}
    for draft in whole:
        if all(item.copy is None for item in draft.items.values()):
            size = (max(1, sum(item.size for item in draft.items.values())),)
            places[WriteItem(("", draft.key), size, (0,), size, 1)] = draft
    for place in loose:
        if (item := place.item).size:
            known = _replication(tensors[item.entry][item.name])
            places[WriteItem((item.entry, item.name), item.shape, *item.region, item.dtype.size, known, item.copy)] = (
                place
            )
    return places


def _replication(tensor: LiveTensor) -> Replication:
    """Say what is known of other ranks' same parts. Whole copies have been compared, but not the parts within one."""
    if not isinstance(tensor, GlobalTensor):
        return Replication.CHECKED
    if tensor.replicas_in_sync:
        return Replication.DECLARED
    return Replication.UNKNOWN if tensor.ranks is None else Replication.CHECKED


def _absent(states: Sequence[EntryState], rank_local: Mapping[str, Mapping[str, Sequence[int]]]) -> Iterator[WriteItem]:
    """Yield an empty item for each sharded tensor of which this rank holds nothing, so that its cover is checked."""
    for state in states:
        for name, tensor in state.tensors.items():
            if isinstance(tensor, GlobalTensor) and not tensor.values and name not in state.aliases:
                copy = rank_local.get(state.name, {}).get(name, [None])[0]
                yield WriteItem((state.name, name), tuple(tensor.shape), (0,), (0,), tensor.dtype.itemsize, copy=copy)


def _records(state: EntryState) -> list[TensorRecord]:
    return [
        TensorRecord(
            name,
            FORMAT_DTYPES[tensor.dtype].code,
            tuple(tensor.shape),
            same_as=state.aliases.get(name),
            buffer=name in state.buffers,
            device="cpu" if tensor.is_cpu else tensor.device.type,
        )
        for name, tensor in state.tensors.items()
    ]


def _into_files(places: Iterable[_Loose]) -> list[_FileDraft]:
    by_file: dict[tuple[str, bool], dict[str, PlannedTensor]] = defaultdict(dict)
    for stem, state, name, item in places:
        # These names only have to be unique, since the manifest says where each chunk lies.
        name += f"[{item.part}]" if item.part else ""
        while name in by_file[stem, state]:
            name += "'"
        by_file[stem, state][name] = item
    return [
        _FileDraft(key, state, {name: items[name] for name in names})
        for (stem, state), items in by_file.items()
        for key, names in shard(f"{stem}.safetensors", {n: i.size for n, i in items.items()}, SHARD_LIMIT).items()
    ]

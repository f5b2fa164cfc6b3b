"""Decides which rank writes what: every part of every tensor once, with the bytes spread evenly over the ranks."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from restpoint._collector import collector_paused
from restpoint._errors import CheckpointError
from restpoint._format.tensors import Region, Shape, covers_exactly


class Replication(Enum):
    """What is known of the copies of an item that several ranks offer. Each save compares all but the checked ones."""

    CHECKED = auto()
    DECLARED = auto()
    """An engine says that they are replicas, as a DTensor does within its mesh."""
    UNKNOWN = auto()


class WriteItem(NamedTuple):
    """Something that a rank holds and could write: a region of a tensor, or a whole file as a row of bytes."""

    name: tuple[str, str]
    """The entry, and the tensor's name in it. For a file, the entry is empty and the name is the file's key."""
    whole: Shape
    offsets: Shape
    shape: Shape
    itemsize: int
    replication: Replication = Replication.CHECKED
    copy: int | None = None
    """For a rank-local copy of the tensor, the first of the ranks that hold it."""


class ReplicaGroup(NamedTuple):
    """The items of one entry that the same ranks offer."""

    entry: str
    number: int
    declared: bool


class Assignment(NamedTuple):
    """One rank's share of the work."""

    writes: list[WriteItem]
    compares: dict[ReplicaGroup, list[WriteItem]] | None
    """The items whose bytes it must compare with other ranks' at each save. It is None if no rank has any."""


@collector_paused()
def assign(items_by_rank: Sequence[Sequence[WriteItem]]) -> list[Assignment]:
    """Give each item to one of the ranks that offer it. Raises CheckpointError unless the items cover every tensor."""
    holders: dict[WriteItem, list[int]] = defaultdict(list)
    for rank, items in enumerate(items_by_rank):
        for item in items:
            holders[item].append(rank)
    _check_cover(holders)
    writes: list[list[WriteItem]] = [[] for _ in items_by_rank]
    load = [0] * len(items_by_rank)
    replicated = []
    for item, ranks in holders.items():
        size = math.prod(item.shape) * item.itemsize
        if size and len(ranks) == 1:
            writes[ranks[0]].append(item)
            load[ranks[0]] += size
        elif size:
            replicated.append((size, item, ranks))
    # Each goes to the holder that has least so far, which comes out most even with the largest first.
    for size, item, ranks in sorted(replicated, key=lambda row: -row[0]):
        rank = min(ranks, key=load.__getitem__)
        writes[rank].append(item)
        load[rank] += size
    unproven = {item: ranks for _, item, ranks in replicated if item.replication != Replication.CHECKED}
    compares = _replica_groups(unproven, len(writes))
    return [Assignment(mine, compares[rank] if unproven else None) for rank, mine in enumerate(writes)]


def _replica_groups(holders: Mapping[WriteItem, list[int]], ranks: int) -> list[dict[ReplicaGroup, list[WriteItem]]]:
    """Group the items that the same ranks hold, so that a rank sends one digest for each group, not for each item."""
    groups: dict[tuple[str, tuple[int, ...], bool], list[WriteItem]] = defaultdict(list)
    for item, members in holders.items():
        groups[item.name[0], tuple(members), item.replication == Replication.DECLARED].append(item)
    by_rank: list[dict[ReplicaGroup, list[WriteItem]]] = [{} for _ in range(ranks)]
    for number, ((entry, group, declared), items) in enumerate(groups.items()):
        for rank in group:
            by_rank[rank][ReplicaGroup(entry, number, declared)] = items
    return by_rank


def _check_cover(items: Collection[WriteItem]) -> None:
    tensors: dict[tuple[tuple[str, str], int | None], list[WriteItem]] = defaultdict(list)
    for item in items:
        tensors[item.name, item.copy].append(item)
    covering = set()  # Most tensors are sharded like many others, and one check serves them all.
    for (name, _), parts in tensors.items():
        _, wholes, offsets, shapes, itemsizes, *_ = zip(*parts, strict=True)
        sharding = wholes[0], offsets, shapes
        agree = wholes.count(wholes[0]) == itemsizes.count(itemsizes[0]) == len(parts)
        if not (agree and (sharding in covering or covers_exactly(map(Region, offsets, shapes), wholes[0]))):
            raise CheckpointError(
                f"The ranks' shards do not add up to whole tensors: those of {_label(name)} leave a gap, overlap, or "
                f"disagree about its type or its shape, {list(wholes[0])}. Nothing was saved."
            )
        covering.add(sharding)


def _label(name: tuple[str, str]) -> str:
    return ".".join(filter(None, name))

"""Which rank writes what. torch.distributed.checkpoint's planner deduplicates, balances and checks the cover."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan as DcpPlan
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner import WriteItem as DcpItem

from restpoint._collector import collector_paused
from restpoint._errors import CheckpointError
from restpoint._save.write_items import WriteItem

_BYTES = TensorProperties(dtype=torch.uint8)
_GAPS = "The ranks' shards do not add up to whole tensors"
_Holders = dict[WriteItem, list[int]]
"""Each box of one tensor, and the ranks that hold it."""


@collector_paused()
def assign(offers: Sequence[Sequence[WriteItem]]) -> list[list[WriteItem]]:
    """For each rank, those of its offers that it writes. Every box is written once."""
    tensors: dict[str, _Holders] = defaultdict(lambda: defaultdict(list))
    for rank, own in enumerate(offers):
        for offer in own:
            tensors[offer.name][offer].append(rank)
    replicated = {name for name, holders in tensors.items() if any(len(ranks) > 1 for ranks in holders.values())}
    # Without replicas there is nothing to choose, so one tensor stands for all that are sharded as it is.
    alike: dict[Hashable, list[_Holders]] = defaultdict(list)
    for name, holders in tensors.items():
        layout = name if name in replicated else tuple((offer[1:], *ranks) for offer, ranks in holders.items())
        alike[layout].append(holders)
    items = [(item, offer, group[0][offer]) for group in alike.values() for offer, item in _items(group[0], len(group))]
    offer_of: dict[MetadataIndex, WriteItem] = {}
    for item, offer, _ in items:
        if offer_of.setdefault(item.index, offer) != offer:  # The planner would take them for replicas.
            raise CheckpointError(f"{_GAPS}: {offer.name!r} has unequal ones at {list(offer.offsets)}.")
    plans = [DcpPlan([]) for _ in offers]
    # The planner deals in order to the rank that has least so far, which is most even with the largest first.
    for item, _, ranks in sorted(items, key=lambda row: -(row[0].tensor_storage_size() or 0)):
        for rank in ranks:
            plans[rank].items.append(item)
    try:
        planned, _ = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
    except ValueError as error:
        raise CheckpointError(f"{_GAPS}: {error}") from error
    chosen = [{offer_of[item.index] for item in plan.items} for plan in planned]
    return [
        [offer for offer in own if offer.name not in replicated or offer in kept]
        for own, kept in zip(offers, chosen, strict=True)
    ]


def _items(holders: _Holders, copies: int) -> Iterator[tuple[WriteItem, DcpItem]]:
    """The planner sees only the axes that are split, with all the bytes folded into the first of them.

    It looks for overlaps along the longest axis, which takes quadratic time if that one is not split.
    """
    name, whole, _, _, itemsize = next(iter(holders))
    split = [axis for axis, size in enumerate(whole) if any(offer.shape[axis] != size for offer in holders)]
    scale = max(1, copies * itemsize * math.prod(size for axis, size in enumerate(whole) if axis not in split))

    def folded(values: Sequence[int], unsplit: int) -> torch.Size:
        first, *rest = [values[axis] for axis in split] or [unsplit]
        return torch.Size((first * scale, *rest))

    size = folded(whole, 1)
    for offer in holders:
        chunk = ChunkStorageMetadata(folded(offer.offsets, 0), folded(offer.shape, 1))
        data = TensorWriteData(chunk, _BYTES, size)
        yield offer, DcpItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)

"""Which rank writes what. torch.distributed.checkpoint's planner deduplicates, balances and checks the cover."""

import gc
from collections.abc import Sequence

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from restpoint._errors import CheckpointError
from restpoint._ranks.offers import Offer

_BYTES = TensorProperties(dtype=torch.uint8)


def assign(offers: Sequence[Sequence[Offer]]) -> list[list[Offer]]:
    """For each rank, those of its offers that it writes. Every box is written once."""
    collecting = gc.isenabled()
    gc.disable()  # A million new objects, none of them garbage: collecting would triple the time.
    try:
        return _assign(offers)
    finally:
        if collecting:
            gc.enable()


def _assign(offers: Sequence[Sequence[Offer]]) -> list[list[Offer]]:
    items = {offer: _item(offer) for offer in {offer for own in offers for offer in own}}
    # The planner deals in order to the rank that has least so far, which is most even with the largest first.
    plans = [
        SavePlan([items[offer] for offer in sorted(own, key=lambda offer: -items[offer].tensor_storage_size())])  # type: ignore[operator]
        for own in offers
    ]
    try:
        planned, _ = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
    except ValueError as error:
        raise CheckpointError(f"The ranks' shards do not add up to whole tensors: {error}") from error
    chosen = [{(item.index.fqn, tuple(item.index.offset or ())[:-1]) for item in plan.items} for plan in planned]
    return [
        [offer for offer in own if (offer.name, offer.offsets) in kept]
        for own, kept in zip(offers, chosen, strict=True)
    ]


def _item(offer: Offer) -> WriteItem:
    """The planner sees bytes, on an added last axis, so that one dtype serves for all."""
    corner = torch.Size((*offer.offsets, 0))
    chunk = ChunkStorageMetadata(corner, torch.Size((*offer.shape, offer.itemsize)))
    data = TensorWriteData(chunk, _BYTES, torch.Size((*offer.whole, offer.itemsize)))
    return WriteItem(MetadataIndex(offer.name, corner), WriteItemType.SHARD, tensor_data=data)

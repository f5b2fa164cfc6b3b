"""A script for four ranks whose shards are each several regions, as packed tensor-parallel weights are."""

from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import restpoint
from restpoint._torch import shards

WHOLE = {
    "nested": torch.arange(39.0).reshape(13, 3),
    "packed": torch.arange(24.0).reshape(8, 3),
    "uneven": torch.arange(70.0).reshape(5, 14),
}
PLACEMENTS = {
    "nested": [_StridedShard(0, split_factor=2), Shard(0)],  # FSDP2 over tensor parallelism.
    "packed": [Replicate(), _StridedShard(0, split_factor=2)],
    "uneven": [Shard(0), _StridedShard(1, split_factor=3)],
}


def holder(tensors):
    return {"model": nn.ParameterDict(tensors)}


def round_trip(folder):
    """Return the values that a restore gives, and the error of one that takes each shard for a single region."""
    mesh = init_device_mesh("cpu", (2, 2))

    def empty():
        zeros = {name: torch.zeros_like(tensor) for name, tensor in WHOLE.items()}
        return holder(
            {name: distribute_tensor(zeros[name], mesh, PLACEMENTS[name], src_data_rank=None) for name in WHOLE}
        )

    restpoint.open(folder / "plain").restore(state := empty())
    restpoint.save(folder / "strided", state)
    values = {name: tensor.full_tensor().tolist() for name, tensor in state["model"].items()}
    with mock.patch.object(shards, "_is_strided", lambda tensor: False):
        try:
            restpoint.open(folder / "plain").restore(empty())
        except restpoint.MismatchError as error:
            return values, str(error)
    return values, ""

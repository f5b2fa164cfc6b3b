"""A script for two ranks that counts which of a restore's reads bypass the page cache."""

import fcntl
import os
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import restpoint
from support.versions import NO_SCATTER

PREADV = os.preadv


def holder(values):
    return {"model": nn.ParameterList([values])}


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def direct_reads(location, size):
    """For a plain, a replicated and a sharded tensor, count the reads that no other rank could share."""
    mesh, counts = init_device_mesh("cpu", (2,)), []

    def preadv(descriptor, *rest):
        reads.append(is_direct(descriptor))
        return PREADV(descriptor, *rest)

    for placement in (None, Replicate(), Shard(0)):
        values, reads = torch.zeros(size), []
        values = distribute_tensor(values, mesh, [placement], **NO_SCATTER) if placement else values
        with mock.patch.object(os, "preadv", preadv):
            restpoint.open(location).restore(holder(values))
        counts.append(sum(reads))
    return counts

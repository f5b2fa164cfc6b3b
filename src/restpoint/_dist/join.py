"""Finds the process group that this process belongs to."""

import os

import torch.distributed as dist

from restpoint._dist.group import TIMEOUT, ProcessGroup


def join_group(timeout: float = TIMEOUT) -> ProcessGroup:
    """Connect to the other ranks of torch.distributed's default group, if there is one. Every rank must call this."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        from restpoint._dist.distributed import DistributedGroup

        return DistributedGroup(timeout)
    return ProcessGroup()


def local_group() -> ProcessGroup:
    """Return a group that knows this process's rank and the world size, and never contacts the other ranks."""
    group = ProcessGroup()
    if dist.is_available() and dist.is_initialized():
        group.rank, group.size = dist.get_rank(), dist.get_world_size()
        group.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or group.size
    return group

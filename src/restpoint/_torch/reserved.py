"""Tells whether a tensor shares memory with any of a set of others."""

from bisect import bisect_left, insort
from collections import defaultdict

import torch

from restpoint._torch.shards import LiveTensor, local_values
from restpoint._torch.tensors import local, unsavable


class ReservedMemory:
    """The ranges of addresses that some tensors span, on each device."""

    def __init__(self) -> None:
        self._ranges: dict[torch.device, list[tuple[int, int]]] = defaultdict(list)

    def add(self, tensor: LiveTensor) -> None:
        for part in () if unsavable(tensor) else local_values(tensor):
            if not self.overlaps(part):
                insort(self._ranges[part.device], _extent(part))

    def overlaps(self, tensor: torch.Tensor) -> bool:
        part = local(tensor)
        (start, stop), ranges = _extent(part), self._ranges[part.device]
        before = bisect_left(ranges, (stop, 0))
        return start < stop and before > 0 and ranges[before - 1][1] > start


def _extent(part: torch.Tensor) -> tuple[int, int]:
    reach = 1 + sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
    return (part.data_ptr(), part.data_ptr() + reach * part.element_size()) if part.numel() else (0, 0)

"""Tells whether a tensor shares memory with any of a set of others."""

from bisect import bisect_left, insort
from collections import defaultdict

import torch

from restpoint._torch.memory import extent
from restpoint._torch.shards import LiveTensor, local_values
from restpoint._torch.tensors import local, unsavable


class ReservedMemory:
    """The ranges of addresses that some tensors span, on each device."""

    def __init__(self) -> None:
        self._ranges: dict[torch.device, list[tuple[int, int]]] = defaultdict(list)
        self._waiting: list[LiveTensor] = []

    def add(self, tensor: LiveTensor) -> None:
        self._waiting.append(tensor)  # Most restores never ask.

    def overlaps(self, tensor: torch.Tensor) -> bool:
        for added in self._waiting:
            for part in () if unsavable(added) else local_values(added):
                if not self._overlaps(part):
                    insort(self._ranges[part.device], extent(part))
        self._waiting.clear()
        return self._overlaps(local(tensor))

    def clear(self) -> None:
        self._waiting.clear()
        self._ranges.clear()

    def _overlaps(self, part: torch.Tensor) -> bool:
        (start, stop), ranges = extent(part), self._ranges[part.device]
        before = bisect_left(ranges, (stop, 0))
        return start < stop and before > 0 and ranges[before - 1][1] > start

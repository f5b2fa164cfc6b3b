"""Describes a range of a flattened parameter, as ZeRO and FSDP1 hold one, as parts of the whole tensor."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from restpoint._format.ranges import regions_of_range
from restpoint._format.tensors import Region, Shape
from restpoint._torch.shards import GlobalTensor
from restpoint._torch.stand_ins import Spread


class Fragment(NamedTuple):
    """The elements of one parameter that lie in this rank's buffer. There may be none."""

    parameter: torch.Tensor
    shape: Shape
    start: int
    """Where they begin in the flattened parameter."""
    offset: int
    """Where they begin in the buffer."""
    length: int

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        """Return the elements in a flat buffer."""
        return buffer.detach()[self.offset : self.offset + self.length]


class FlatRange(GlobalTensor):
    """A tensor of which this rank holds one range of the elements, in row-major order."""

    def __init__(self, fragment: Fragment, buffer: torch.Tensor, spread: Spread | None, requires_grad: bool) -> None:
        # This is made for each tensor in every stall, and its parts fit by construction, so nothing is checked.
        self._regions, sizes = _boxes(fragment.shape, fragment.start, fragment.start + fragment.length)
        self._range, self._start, self._spread = fragment.within(buffer), fragment.start, spread
        pieces = self._range.split(sizes) if len(sizes) > 1 else [self._range] * len(sizes)
        self.values = [piece.view(region.shape) for piece, region in zip(pieces, self._regions, strict=True)]
        self.shape, self.dtype, self.device = torch.Size(fragment.shape), buffer.dtype, buffer.device
        self.requires_grad, self.owner = requires_grad, buffer
        self._replicas_in_sync = True  # Ranks outside the group can only be data-parallel copies.

    def gather(self) -> torch.Tensor:
        if self._spread is None:
            return self._range.view(self.shape)
        whole = torch.zeros(self.shape.numel(), dtype=self.dtype, device=self._spread.device)
        whole[self._start : self._start + len(self._range)] = self._range
        # Each byte is zero on all ranks but one, so the sum keeps every bit.
        return self._spread.add_up(whole.view(torch.uint8)).view(self.dtype).view(self.shape)


@lru_cache(maxsize=4096)
def _boxes(shape: Shape, start: int, stop: int) -> tuple[list[Region], list[int]]:
    regions = list(regions_of_range(shape, start, stop))
    return regions, [math.prod(region.shape) for region in regions]

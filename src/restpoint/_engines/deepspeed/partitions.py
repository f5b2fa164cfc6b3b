"""Flat buffers that hold ranges of flattened parameters, and those ranges as parts of whole tensors."""

from dataclasses import dataclass

import torch

from restpoint._engines.flat_ranges import FlatRange, Fragment
from restpoint._torch.shards import LiveTensor
from restpoint._torch.stand_ins import Spread


@dataclass(frozen=True, eq=False)
class Partition:
    """A tensor that DeepSpeed's optimizer steps: this rank's share of the master weights of some parameters."""

    masters: torch.Tensor
    fragments: list[Fragment]
    group: int
    """The number of its parameter group."""
    optimizer: torch.optim.Optimizer
    spread: Spread | None
    is_flat: bool = True
    """If not, it is the master copy of one parameter, in that parameter's shape."""

    def view(self, fragment: Fragment, buffer: torch.Tensor, *, requires_grad: bool = False) -> LiveTensor:
        """Describe a parameter's values in `masters`, or in a buffer of optimizer state that is laid out alike."""
        return view_of_range(fragment, buffer, self.spread, requires_grad) if self.is_flat else buffer.detach()


def view_of_range(fragment: Fragment, buffer: torch.Tensor, spread: Spread | None, requires_grad: bool) -> LiveTensor:
    """Describe the tensor of which a flat buffer holds a fragment. Without a spread, the fragment is all of it."""
    if spread is None:
        return fragment.within(buffer).view(fragment.shape)
    return FlatRange(fragment, buffer, spread, requires_grad)

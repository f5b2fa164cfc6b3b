"""Defines `StandIn`, which takes the place of a parameter whose values a training engine keeps elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Spread(NamedTuple):
    """The ranks that each hold a part of a tensor, and the device on which they can exchange values."""

    group: Any
    device: torch.device

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum of each rank's tensor. This is a collective, and may overwrite its argument."""
        total = tensor.to(self.device)
        torch.distributed.all_reduce(total, group=self.group)
        return total


class StandIn(torch.nn.Parameter):
    """A parameter with the true shape and dtype, and without values.

    An entry names, ties and sorts it like any other parameter. `shards.describe` gives its values. It lies on the meta
    device, so code that reads it in another way fails, rather than taking a placeholder for the weights.
    """

    parameter: torch.Tensor
    """What the module holds in its place."""
    live: Callable[[], Any]
    """Gives the values as they lie now, as a plain tensor or a `GlobalTensor`."""
    changes: Callable[[], int]
    """Gives a count that goes up, on all ranks alike, whenever the values may have changed."""
    spread: Spread | None
    """It is None if every rank holds the whole tensor."""

    @classmethod
    def of(
        cls,
        parameter: torch.Tensor,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        live: Callable[[], Any],
        changes: Callable[[], int],
        spread: Spread | None,
    ) -> "StandIn":
        made = cls(torch.empty(tuple(shape), dtype=dtype, device="meta"), parameter.requires_grad)
        made.parameter, made.live, made.changes, made.spread = parameter, live, changes, spread
        return made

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
        group: Any = self.group or torch.distributed.group.WORLD
        if has_backend(group, self.device):
            total = tensor.to(self.device)
            torch.distributed.all_reduce(total, group=group)
            return total
        # A mesh of CPUs in a job that has only an accelerator's backend. Of those, gloo takes host memory as it is.
        backend = group._get_backend(device := group._device_types[0])
        total = tensor if backend.name() == "gloo" else tensor.to(device)
        backend.allreduce([total]).wait()
        return total


def has_backend(group: Any, device: torch.device) -> bool:
    """Tell whether a process group has collectives for tensors on a device. NCCL alone has none for the CPU."""
    return any(kind.type == device.type for kind in group._device_types)


def spreads_of(mesh: Any, placements: Sequence[Any]) -> list[Spread]:
    """Give the groups of a DTensor's mesh along which its ranks hold different parts."""
    axes = (axis for axis, placement in enumerate(placements) if not placement.is_replicate())
    return [Spread(mesh.get_group(axis), torch.device(mesh.device_type)) for axis in axes]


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

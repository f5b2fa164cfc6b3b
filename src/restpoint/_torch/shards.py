"""Describes a tensor that is spread over ranks: its global shape and type, and the parts that this rank holds.

A save and a restore know only this description and the plain tensor, which is its own single part. DTensor is one
provider of the description, and an engine's entry can make its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import torch

from restpoint._format.tensors import Region
from restpoint._torch.stand_ins import StandIn, has_backend, spreads_of
from restpoint._torch.tensors import FORMAT_DTYPES, PLAIN_TYPES, is_sharded, local, local_region, unsavable


class GlobalTensor:
    """A tensor of which this rank holds any number of rectangular parts, or none.

    Each rank describes it under the same name, and together their parts cover it. The parts are views of the live
    memory: a save reads them and a restore fills them. Several ranks may hold the same part. A save then compares
    their bytes. A difference is an error, or a warning if `replicas_in_sync` says that they are meant to be equal.

    If only some `ranks` hold it together, they hold no part twice unless `replicas_in_sync`. Other ranks may then have
    a replica under the same name, or another pipeline stage's or expert's tensor. A save finds out which.
    """

    owner: torch.Tensor | None = None
    """The tensor that an optimizer holds in its place, if any. Only then may a save put off copying the parts."""
    _ranks: tuple[int, ...] | None = None

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        parts: Iterable[tuple[Region, torch.Tensor]],
        *,
        requires_grad: bool = False,
        replicas_in_sync: bool = False,
        ranks: tuple[int, ...] | None = None,
    ) -> None:
        held = [(region, values) for region, values in parts if values.numel()]
        self.shape, self.dtype, self.requires_grad = torch.Size(shape), dtype, requires_grad
        self.values = [values for _, values in held]
        """The local tensor of each part."""
        self._regions = [region for region, _ in held]
        self._replicas_in_sync, self._ranks = replicas_in_sync, ranks
        self.device = self.values[0].device if held else torch.device("cpu")
        if dtype not in FORMAT_DTYPES:
            raise TypeError(f"A sharded tensor cannot be saved: safetensors cannot hold {dtype}.")
        whole = Region.whole(shape)
        for region, values in held:
            if cause := unsavable(values):
                raise TypeError(f"A part of a sharded tensor cannot be saved: {cause}.")
            inside = len(region.offsets) == len(region.shape) == len(shape) and region.overlap(whole) == region
            if not inside or (values.shape, values.dtype) != (region.shape, dtype):
                raise ValueError(
                    f"A {values.dtype} tensor of shape {list(values.shape)} cannot be the part {list(region.shape)} "
                    f"at {list(region.offsets)} of a {dtype} tensor of shape {list(shape)}."
                )

    @property
    def regions(self) -> Sequence[Region]:
        """Where each of `values` lies in the whole."""
        return self._regions

    @property
    def replicas_in_sync(self) -> bool:
        return self._replicas_in_sync

    @property
    def ranks(self) -> tuple[int, ...] | None:
        """The ranks whose parts make the whole, in order. It is None if those are all ranks."""
        return self._ranks

    @property
    def sharding(self) -> object:
        """A value that stays equal for as long as the three properties above do, and is quick to get."""
        return self._regions, self._replicas_in_sync, self._ranks

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def _version(self) -> int:
        """A count that goes up with every change in place, as a tensor's does."""
        return sum(tensor._version for tensor in (*self.values, self.owner) if tensor is not None)

    def gather(self) -> torch.Tensor:
        """Return the whole tensor. This is a collective, which only an engine can provide."""
        raise TypeError(f"A {type(self).__name__} cannot be gathered, so it cannot go into a file that has no shards.")


class _DTensorParts(GlobalTensor):
    """The description of a DTensor. It is made in every stall, so what takes long is worked out only on demand."""

    def __init__(self, tensor: Any) -> None:
        part = local(tensor)
        self.owner = self._dtensor = tensor
        self.shape, self.dtype, self.requires_grad = tensor.shape, tensor.dtype, tensor.requires_grad
        self.values = [part] if part.numel() else []
        self.device = part.device
        if self.values and _is_strided(tensor):
            if (parts := parts_by_index(tensor)) is None:
                raise TypeError(
                    f"A DTensor of shape {list(tensor.shape)} with the placements {tensor.placements} holds "
                    f"{list(part.shape)} on this rank, which is not what torch's own split gives."
                )
            self.regions, self.values = [region for region, _ in parts], [values for _, values in parts]

    @cached_property
    def regions(self) -> Sequence[Region]:
        return [local_region(self._dtensor)] if self.values else []

    @property
    def replicas_in_sync(self) -> bool:
        return any(placement.is_replicate() for placement in self._dtensor.placements)

    @property
    def ranks(self) -> tuple[int, ...] | None:
        mesh = self._dtensor.device_mesh
        return None if mesh.size() == torch.distributed.get_world_size() else _ranks_of(mesh)

    @property
    def sharding(self) -> object:
        return self._dtensor._spec

    def gather(self) -> torch.Tensor:
        spreads = spreads_of(self._dtensor.device_mesh, self._dtensor.placements)
        if all(has_backend(spread.group, self.device) for spread in spreads):
            gathered: torch.Tensor = self._dtensor.detach().full_tensor()
            return gathered
        # Under CPU offload the shard lies on the host. Each byte is zero on all ranks but one, so sums keep every bit.
        whole = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        for region, values in zip(self.regions, self.values, strict=True):
            whole[region.slices] = values.detach()
        data = whole.view(-1).view(torch.uint8)
        for spread in spreads:
            data = spread.add_up(data)
        return data.to(self.device).view(self.dtype).view(self.shape)


@lru_cache(maxsize=64)
def _ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def _is_strided(tensor: Any) -> bool:
    """Tell whether a DTensor's shard may be several regions, for which the offsets that it reports are wrong."""
    return any(hasattr(placement, "split_factor") for placement in tensor.placements)


def parts_by_index(tensor: Any) -> list[tuple[Region, torch.Tensor]] | None:
    """Find the parts of a DTensor that this rank holds, by letting its placements split each axis's indices.

    Returns None if the local tensor does not have the shape that this gives.
    """
    part, mesh = local(tensor).detach(), tensor.device_mesh
    if not part.numel():
        return []
    cuts = list(zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True))
    axes = [
        _runs(size, axis, tuple(cut for cut in cuts if getattr(cut[0], "dim", None) == axis))
        for axis, size in enumerate(tensor.shape)
    ]
    if tuple(sum(length for _, _, length in runs) for runs in axes) != part.shape:
        return None
    parts = []
    for runs in product(*axes):
        there, here, shape = (tuple(run[field] for run in runs) for field in range(3))
        parts.append((Region(there, shape), part[Region(here, shape).slices]))
    return parts


@lru_cache(maxsize=1024)
def _runs(size: int, axis: int, cuts: tuple[tuple[Any, int, int], ...]) -> list[tuple[int, int, int]]:
    """Return the runs of consecutive indices that a rank holds: each one's global start, local start and length."""
    indices = torch.arange(size, device="cpu").view(*(1,) * axis, size)
    for placement, ranks, rank in cuts:
        indices = placement._split_tensor(indices, ranks, with_padding=False)[0][rank]
    indices = indices.reshape(-1)
    if not len(indices):
        return []
    starts = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist()]
    stops = [*starts[1:], len(indices)]
    return [(int(indices[start]), start, stop - start) for start, stop in zip(starts, stops, strict=True)]


LiveTensor = torch.Tensor | GlobalTensor
"""A tensor to save or to fill."""


def describe(tensor: LiveTensor) -> LiveTensor:
    """Return the description of a DTensor, the values of a stand-in, and any other tensor as it is."""
    if isinstance(tensor, StandIn):
        live: LiveTensor = tensor.live()
        return live
    return _DTensorParts(tensor) if is_sharded(tensor) else tensor


def describe_all(tensors: Mapping[str, LiveTensor]) -> Mapping[str, LiveTensor]:
    """Apply `describe` to each tensor. This is in every stall, so plain tensors cost only a look at their types."""
    if set(map(type, tensors.values())).issubset(PLAIN_TYPES):
        return tensors
    return {name: describe(tensor) for name, tensor in tensors.items()}


def local_values(tensor: LiveTensor) -> Sequence[torch.Tensor]:
    """Return the local tensor of each part that this rank holds."""
    tensor = describe(tensor) if isinstance(tensor, StandIn) else tensor
    return tensor.values if isinstance(tensor, GlobalTensor) else [local(tensor)]


def local_parts(tensor: LiveTensor) -> Iterable[tuple[Region, torch.Tensor]]:
    """Return each part that this rank holds: where it lies in the whole, and its local tensor."""
    tensor = describe(tensor)
    if isinstance(tensor, GlobalTensor):
        return zip(tensor.regions, tensor.values, strict=True)
    return [(Region.whole(tensor.shape), tensor)]


def gathered(tensor: LiveTensor) -> torch.Tensor:
    """Return the whole tensor. For a sharded one, this is a collective."""
    tensor = describe(tensor)
    return tensor.gather() if isinstance(tensor, GlobalTensor) else tensor

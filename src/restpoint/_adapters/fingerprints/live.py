"""Takes the fingerprints of live tensors, where they lie: on any device, and under any sharding."""

import math
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch

from restpoint._adapters.fingerprints.record import (
    OPAQUE,
    Fingerprint,
    position_weights,
    precisions,
    sample_positions,
    samples_in,
)
from restpoint._format.dtypes import DTYPES
from restpoint._format.tensors import Region, Shape, tiles
from restpoint._torch.shards import local_parts
from restpoint._torch.stand_ins import Spread, StandIn, spreads_of
from restpoint._torch.tensors import FORMAT_DTYPES, is_sharded, local, local_region
from restpoint._torch.versions import picked

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CPU_TILE = (1 << 15) - 1
"""Values at a time. Up to here torch uses one thread; on a busy machine, waking more made this 60 times slower."""
_DEVICE_TILE = 1 << 24


def readable_code(tensor: torch.Tensor) -> str:
    """Return the tensor's dtype code, or OPAQUE if its elements are not simply its values."""
    part = tensor.parameter if isinstance(tensor, StandIn) else local(tensor)
    dtype = FORMAT_DTYPES.get(tensor.dtype)
    if dtype is None or not precisions(dtype.code) or part.is_meta or part.layout != torch.strided:
        return OPAQUE
    return OPAQUE if is_packed(part) else dtype.code


def is_packed(tensor: torch.Tensor) -> bool:
    """Tell whether torch, a subclass with its own dispatch (torchao), bitsandbytes or GGUF has quantised it."""
    tensor = tensor.parameter if isinstance(tensor, StandIn) else tensor
    if type(tensor) is torch.nn.Parameter and not tensor.is_quantized:
        return False
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.is_quantized or dispatches or (tensor.is_floating_point() and hasattr(tensor, "quant_state"))


@torch.no_grad()
def take_samples(tensors: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    """Read the samples of whole, readable tensors, with one wait for each device."""
    by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        device = tensor.device
        flat = tensor.reshape(-1) if tensor.is_contiguous() else tensor
        places = _sample_indices(tuple(flat.shape), device)
        by_device.setdefault(device, {})[name] = picked(flat, places).float()
    samples = {}
    for taken in by_device.values():
        data, start = torch.cat(list(taken.values())).cpu().numpy().tobytes(), 0
        for name, values in taken.items():
            samples[name] = data[start : (start := start + 4 * values.numel())]
    return samples


@torch.no_grad()
def take_fingerprints(tensors: Mapping[str, torch.Tensor]) -> dict[str, Fingerprint]:
    """Fingerprint tensors from all their values. With DTensors all ranks must call it alike; they exchange sums."""
    codes = {name: readable_code(tensor) for name, tensor in tensors.items()}
    sums = {name: _sums(tensors[name], code) for name, code in codes.items() if code != OPAQUE}
    _add_over_ranks(sums, tensors)
    fingerprints = {}
    for name, code in codes.items():
        names = precisions(code)
        numbers = sums[name].cpu().numpy() if names else np.empty(0, np.int32)
        digests = dict(zip(names, numbers[: len(names)].view(np.uint32).tolist(), strict=True))
        fingerprints[name] = Fingerprint(
            code,
            tuple(tensors[name].shape),
            numbers[len(names) :].tobytes(),
            digests,
            not isinstance(tensors[name], torch.nn.Parameter),
        )
    return fingerprints


@lru_cache(maxsize=1024)
def _sample_indices(shape: Shape, device: torch.device) -> tuple[torch.Tensor, ...]:
    with torch.inference_mode(False):
        return tuple(torch.from_numpy(axis).to(device) for axis in samples_in(Region.whole(shape), shape)[1])


def _sums(tensor: Any, code: str) -> torch.Tensor:
    """Return this rank's share of the digests, then of the samples' bits, as int32s that add up over the ranks."""
    parts = list(local_parts(tensor)) if isinstance(tensor, StandIn) else [(local_region(tensor), local(tensor))]
    parts = parts or [(Region((), ()), torch.empty(0))]
    return reduce(torch.add, (_sums_of_part(part, region.offsets, tuple(tensor.shape), code) for region, part in parts))


def _sums_of_part(part: torch.Tensor, offsets: Shape, shape: Shape, code: str) -> torch.Tensor:
    part = torch.atleast_1d(part.detach().as_subclass(torch.Tensor))
    names, corner, device = precisions(code), offsets or (0,), part.device
    sums = torch.zeros(len(names) + len(sample_positions(math.prod(shape))), dtype=torch.int32, device=device)
    if not part.numel():
        return sums
    inside, places = samples_in(Region(corner, tuple(part.shape)), shape)
    samples = picked(part, tuple(torch.from_numpy(axis).to(device) for axis in places)).float()
    sums[torch.from_numpy(len(names) + np.flatnonzero(inside)).to(device)] = samples.view(torch.int32)
    rows = torch.from_numpy(position_weights(Region(corner[:1], part.shape[:1]))[0]).to(device)
    by_row = torch.zeros((len(names), len(rows)), dtype=torch.int32, device=device)

    @lru_cache(maxsize=1)
    def columns_of(offsets: Shape, sizes: Shape) -> torch.Tensor:
        region = Region((0, *map(sum, zip(corner[1:], offsets, strict=True))), (1, *sizes))
        return torch.from_numpy(position_weights(region)[1]).to(device)

    for region in tiles(part.shape, 1, _CPU_TILE if device.type == "cpu" else _DEVICE_TILE):
        values = part[region.slices].reshape(region.shape[0], -1)
        columns = columns_of(region.offsets[1:], region.shape[1:])
        totals = [(_pattern(values, precision) * columns).sum(1, dtype=torch.int32) for precision in names]
        by_row[:, region.slices[0]].add_(torch.stack(totals))
    sums[: len(names)] = (by_row * rows).sum(1, dtype=torch.int32)
    return sums


def _pattern(values: torch.Tensor, precision: str) -> torch.Tensor:
    if precision == "I32":
        return values.to(torch.int32)
    dtype = DTYPES[precision]
    narrowed = values.float() if values.dtype == torch.float64 else values
    return narrowed.to(getattr(torch, dtype.name)).view(_INTEGERS[dtype.size]).to(torch.int32)


def _add_over_ranks(sums: dict[str, torch.Tensor], tensors: Mapping[str, Any]) -> None:
    groups: dict[tuple[Spread, ...], list[str]] = {}
    for name in sums:
        tensor = tensors[name]
        if isinstance(tensor, StandIn) and tensor.spread:
            groups.setdefault((tensor.spread,), []).append(name)
        elif is_sharded(tensor):
            groups.setdefault(tuple(spreads_of(tensor.device_mesh, tensor.placements)), []).append(name)
    for spreads, names in groups.items():
        # A rank that holds nothing of a tensor has its sums on the host.
        on_one = len({sums[name].device for name in names}) == 1
        joined = torch.cat([sums[name] if on_one else sums[name].cpu() for name in names])
        for spread in spreads:
            joined = spread.add_up(joined)
        sums.update(zip(names, joined.cpu().split([len(sums[name]) for name in names]), strict=True))

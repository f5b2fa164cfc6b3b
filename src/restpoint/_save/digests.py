"""Hashes every byte of live tensors, so that ranks can compare them without sending them."""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import torch
import xxhash

from restpoint._torch.tensors import flat_bytes

_BATCH = 16 << 20
_ROW = 64 << 10


def digest_of(tensors: Iterable[torch.Tensor], *, seed: int = 0) -> int:
    """Hash the tensors' bytes. Those on an accelerator are condensed there, to 8 bytes for each 64 KiB."""
    digest = xxhash.xxh3_64(seed=seed)
    on_devices: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if not tensor.is_cpu:
            on_devices.setdefault(tensor.device, []).append(tensor)
            continue
        for part in _parts(tensor):
            digest.update(part.numpy().data)
    for held in on_devices.values():
        if sums := [_row_sums(batch) for batch in _batches(held)]:
            digest.update(torch.cat(sums).cpu().numpy().data)
    return digest.intdigest()


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    for start in range(0, tensor.nbytes, _BATCH):
        yield from flat_bytes(tensor, start, min(tensor.nbytes, start + _BATCH))


def _batches(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Group the tensors' bytes, so that small tensors share their kernels and large ones need little memory."""
    batch: list[torch.Tensor] = []
    size = 0
    for part in (part for tensor in tensors for part in _parts(tensor)):
        batch.append(part)
        if (size := size + part.numel()) >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _row_sums(parts: list[torch.Tensor]) -> torch.Tensor:
    """Multiply each 32-bit word by the 64-bit key of its column, and add up each row, modulo 2**64.

    Integer sums do not depend on their order, and two different rows agree with a chance of at most 2**-32. Without
    the keys, values that had changed places would agree.
    """
    padding = parts[0].new_zeros(-sum(part.numel() for part in parts) % _ROW)
    rows = torch.cat([*parts, padding]).view(torch.int32).view(-1, _ROW // 4)
    return (rows * _keys(rows.device)).sum(dim=1)


@cache
def _keys(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(_ROW // 4).view(np.int64)).to(device)

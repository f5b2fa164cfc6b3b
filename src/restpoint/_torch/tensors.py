"""Live tensors as the format sees them: their types, their identity and their bytes."""

import ctypes
import mmap
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from restpoint._format.blobs import BLOCK, checksum
from restpoint._format.dtypes import DTYPES, Array, DType
from restpoint._format.tensors import Region, StoredTensor, tiles
from restpoint._torch.stand_ins import StandIn

TORCH_DTYPES: dict[DType, torch.dtype] = {d: getattr(torch, d.name) for d in DTYPES.values() if hasattr(torch, d.name)}
FORMAT_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64, 16: torch.complex128}
_HUGE_PAGE = 2 << 20
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_sharded(tensor: object) -> bool:
    """Tell whether a tensor is a DTensor. One that every rank holds whole counts too."""
    if type(tensor) in PLAIN_TYPES:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """Return the local tensor of a DTensor, and any other tensor as it is."""
    part: torch.Tensor = tensor if type(tensor) in PLAIN_TYPES or not is_sharded(tensor) else tensor._local_tensor
    return part


def local_region(tensor: Any) -> Region:
    """Return the region of the whole tensor that `local(tensor)` holds."""
    if not is_sharded(tensor):
        return Region.whole(tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return Region(tuple(chunk.offsets), tuple(chunk.sizes))


def identity(tensor: Any) -> Hashable:
    """Return a key that is equal for tied tensors. A sharded tensor is tied only to itself, on every rank alike."""
    if is_sharded(tensor) or not isinstance(tensor, torch.Tensor) or not (address := tensor.data_ptr()):
        return id(tensor)
    return address, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


def is_alias(value: object, tensor: object) -> bool:
    """Tell whether a value is this tensor, or another one that views the same memory in the same way."""
    if not (isinstance(value, torch.Tensor) and isinstance(tensor, torch.Tensor)) or unsavable(value):
        return False
    return identity(local(value)) == identity(local(tensor))


class TiedTensorIndex:
    """Finds tied tensors. It is in every stall, so it takes the whole `identity` only where addresses are equal."""

    def __init__(self) -> None:
        self._at: dict[int, tuple[object, str]] = {}
        self._sharing: dict[Hashable, str] = {}

    def first_name(self, tensor: Any, name: str) -> str:
        """Return the name under which this tensor was first seen."""
        first, first_name = self._at.setdefault(tensor.data_ptr() if type(tensor) in PLAIN_TYPES else 0, (tensor, name))
        if first is tensor:
            return first_name
        self._sharing.setdefault(identity(first), first_name)
        return self._sharing.setdefault(identity(tensor), name)


def unsavable(tensor: Any) -> str | None:
    """Return the reason why a tensor's values cannot be saved, or None if they can."""
    if type(tensor) not in PLAIN_TYPES:
        if is_sharded(tensor):
            if any(placement.is_partial() for placement in tensor.placements):
                return "it is a DTensor that awaits a reduction (Partial); redistribute it first"
            return unsavable(local(tensor))
        # A GlobalTensor checks its parts when it is made.
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, StandIn):
            return None
        if torch.nn.parameter.is_lazy(tensor):
            return "it belongs to a lazy module that has no shape yet; run one forward pass first"
        own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if own_dispatch or type(tensor).__name__ == "ShardedTensor":
            return f"restpoint does not support the tensor subclass {type(tensor).__name__}"
    if tensor.dtype not in FORMAT_DTYPES:
        return f"safetensors cannot hold {tensor.dtype}"
    if tensor.is_meta:
        return "it is on the meta device, and has no values"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "it is a sparse or nested tensor; store a dense one"
    return None


def flattened(tensor: Any) -> tuple[dict[str, torch.Tensor], Any] | None:
    """Split a tensor subclass into its inner tensors and the rest, if it supports that as torch.compile asks."""
    if not hasattr(tensor, "__tensor_flatten__") or is_sharded(tensor):
        return None
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def is_expanded(tensor: torch.Tensor) -> bool:
    """Tell whether several elements of a tensor are one place in memory."""
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def as_bits(tensor: torch.Tensor) -> Array:
    """View a CPU tensor's memory as an array of unsigned integers of the same width."""
    return tensor.detach().view(_BITS[tensor.element_size()]).numpy()


def from_bits(bits: Array, dtype: DType) -> torch.Tensor:
    """View such an array as a tensor of `dtype`. It is copied only if torch cannot use its memory."""
    usable = bits.flags.aligned and bits.flags.writeable
    return torch.from_numpy(bits if usable else np.array(bits)).view(TORCH_DTYPES[dtype])


def read_tensor(stored: StoredTensor) -> torch.Tensor:
    """Read a whole stored tensor into a new tensor on the CPU."""
    return from_bits(stored.read_bits(), stored.dtype)


def holds(tensor: torch.Tensor, stored: StoredTensor, region: Region | None = None) -> bool:
    """Tell whether a plain tensor has, bit for bit, the values of a stored one or of its region, cast to its dtype."""
    corner = (region or Region.whole(stored.shape)).offsets
    for tile in tiles(tensor.shape, stored.dtype.size):
        bits = stored.read_bits(Region(tuple(a + b for a, b in zip(corner, tile.offsets, strict=True)), tile.shape))
        live = tensor.detach()[tile.slices].resolve_conj().resolve_neg().cpu()
        if as_bits(live).tobytes() != as_bits(from_bits(bits, stored.dtype).to(tensor.dtype)).tobytes():
            return False
    return True


def holds_if_expanded(tensor: torch.Tensor, stored: StoredTensor) -> bool:
    """Tell whether a stored tensor repeats itself along each axis on which this one is expanded, so that it fits."""
    shape = tuple(size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return holds(from_bits(stored.read_bits(Region.whole(shape)), stored.dtype).expand(stored.shape), stored)


def checksum_of(tensor: torch.Tensor) -> list[str]:
    """Hash this rank's part of a tensor, a block at a time."""
    part = local(tensor)
    ranges = ((start, min(part.nbytes, start + BLOCK)) for start in range(0, part.nbytes, BLOCK))
    return [checksum(torch.cat(list(flat_bytes(part, *span))).cpu().numpy().data) for span in ranges]


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """Ask the kernel for huge pages, since filling new memory is mostly page faults. The kernel may decline."""
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        first = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)


def flat_parts(tensor: torch.Tensor, first: int, last: int) -> Iterator[torch.Tensor]:
    """Yield the elements from `first` to `last` in row-major order, as flat tensors. No more than those is copied."""
    if tensor.is_contiguous():
        yield tensor.view(-1)[first:last].resolve_conj().resolve_neg()
        return
    row = tensor.numel() // tensor.shape[0]
    while first < last:
        index, inside = divmod(first, row)
        if rows := 0 if inside else (last - first) // row:
            yield tensor[index : index + rows].resolve_conj().resolve_neg().contiguous().view(-1)
            first += rows * row
        else:
            count = min(row - inside, last - first)
            yield from flat_parts(tensor[index], inside, inside + count)
            first += count


def flat_bytes(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Yield a range of a tensor's bytes in row-major order, as flat uint8 tensors."""
    size = tensor.element_size()
    for part in flat_parts(tensor.detach(), start // size, stop // size):
        yield part.as_strided((part.numel(),), (1,)).view(torch.uint8)

"""Live tensors as the format sees them: their types, their identity, and the part that this rank holds."""

import ctypes
import mmap
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from restpoint._format.dtypes import DTYPES, Array, DType
from restpoint._format.tensors import Region, StoredChunk, StoredTensor

TORCH_DTYPES: dict[DType, torch.dtype] = {d: getattr(torch, d.name) for d in DTYPES.values() if hasattr(torch, d.name)}
FORMAT_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64, 16: torch.complex128}
_HUGE_PAGE = 2 << 20
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor. One that every rank holds whole counts too."""
    if type(tensor) in _PLAIN:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """The values that this rank holds."""
    part: torch.Tensor = tensor if type(tensor) in _PLAIN or not is_sharded(tensor) else tensor._local_tensor
    return part


def local_region(tensor: Any) -> Region:
    """Where `local(tensor)` lies in the whole."""
    if not is_sharded(tensor):
        return Region.whole(tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return Region(tuple(chunk.offsets), tuple(chunk.sizes))


def overlaps(stored: StoredTensor, target: torch.Tensor) -> Iterator[tuple[StoredChunk, Region, Region]]:
    """Each stored piece that this rank needs: the part of it, as a box of the whole and of `local(target)`."""
    if not is_sharded(target):
        yield from ((chunk, chunk.region, chunk.region) for chunk in stored.chunks if 0 not in chunk.region.shape)
        return
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    region = local_region(target)
    if 0 in region.shape:
        return
    *chunks, wanted = (
        metadata.ChunkStorageMetadata(torch.Size(offsets), torch.Size(shape))
        for offsets, shape in (*(chunk.region for chunk in stored.chunks), region)
    )
    saved = metadata.TensorStorageMetadata(metadata.TensorProperties(), torch.Size(stored.shape), chunks)
    for item in create_read_items_for_chunk_list("", saved, [wanted]):
        assert item.storage_index.index is not None
        inside = Region(tuple(item.dest_offsets), tuple(item.lengths))
        corner = tuple(a + b for a, b in zip(region.offsets, inside.offsets, strict=True))
        if 0 not in inside.shape:
            yield stored.chunks[item.storage_index.index], Region(corner, inside.shape), inside


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, on every rank alike."""
    if is_sharded(tensor) or not (address := tensor.data_ptr()):
        return id(tensor)
    return address, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


class TiedTensorIndex:
    """Finds tied tensors. It is in every stall, so it takes the whole `identity` only where addresses are equal."""

    def __init__(self) -> None:
        self._at: dict[int, tuple[torch.Tensor, str]] = {}
        self._sharing: dict[Hashable, str] = {}

    def first_name(self, tensor: torch.Tensor, name: str) -> str:
        """The name under which this tensor was first seen."""
        first, first_name = self._at.setdefault(tensor.data_ptr() if type(tensor) in _PLAIN else 0, (tensor, name))
        if first is tensor:
            return first_name
        self._sharing.setdefault(identity(first), first_name)
        return self._sharing.setdefault(identity(tensor), name)


def unsavable(tensor: Any) -> str | None:
    """Why the values of this tensor cannot be saved, if they cannot."""
    if type(tensor) not in _PLAIN:
        if is_sharded(tensor):
            if any(placement.is_partial() for placement in tensor.placements):
                return "it is a DTensor that awaits a reduction (Partial); redistribute it first"
            return unsavable(local(tensor))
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


def as_bits(tensor: torch.Tensor) -> Array:
    """A CPU tensor's memory, as its type's `bits`."""
    return tensor.detach().view(_BITS[tensor.element_size()]).numpy()


def from_bits(bits: Array, dtype: DType) -> torch.Tensor:
    usable = bits.flags.aligned and bits.flags.writeable
    return torch.from_numpy(bits if usable else np.array(bits)).view(TORCH_DTYPES[dtype])


def read_tensor(stored: StoredTensor) -> torch.Tensor:
    return from_bits(stored.read_bits(), stored.dtype)


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """Ask the kernel for huge pages, since filling new memory is mostly page faults. The kernel may decline."""
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        first = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)


def flat_parts(tensor: torch.Tensor, first: int, last: int) -> Iterator[torch.Tensor]:
    """Elements `first` to `last` in row-major order, as plain flat tensors. Copies no more than that."""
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
    """The same for a range of bytes, as uint8."""
    size = tensor.element_size()
    for part in flat_parts(tensor.detach(), start // size, stop // size):
        yield part.as_strided((part.numel(),), (1,)).view(torch.uint8)

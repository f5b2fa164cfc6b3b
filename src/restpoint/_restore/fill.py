"""Brings stored values into live tensors, a checked block at a time, with no second copy of them."""

import ctypes
import mmap
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch

from restpoint._format.dtypes import Array, DType
from restpoint._format.spans import Span, load_spans
from restpoint._format.tensors import ArraySink, Sink, StoredTensor, chunk_spans, view_of
from restpoint._log import ProgressCallback
from restpoint._torch.tensors import TORCH_DTYPES, as_bits, from_bits, local, overlaps

Fill = tuple[StoredTensor, torch.Tensor]
_HUGE_PAGE = 2 << 20


class _TorchSink(Sink):
    """For a tensor on a device, or of another dtype."""

    def __init__(self, target: torch.Tensor, dtype: DType) -> None:
        self._target = target
        self._dtype = dtype
        self.flat = target.is_contiguous()

    def put(self, where: slice | tuple[slice, ...], bits: Array) -> None:
        target = self._target.view(-1) if isinstance(where, slice) else self._target
        target[where].copy_(from_bits(bits, self._dtype))


def spans_for(fills: Iterable[Fill]) -> Iterator[Span]:
    for stored, target in fills:
        part = local(target).detach()
        plain = part.is_cpu and part.dtype == TORCH_DTYPES[stored.dtype] and not (part.is_conj() or part.is_neg())
        bits = as_bits(part) if plain else None
        for chunk, region, inside in overlaps(stored, target):
            sink = (
                _TorchSink(part[inside.slices], stored.dtype)
                if bits is None
                else ArraySink(view_of(bits, inside.slices))
            )
            yield from chunk_spans(chunk, stored.dtype, region, sink)


def fill(fills: Sequence[Fill], spans: Sequence[Span], on_progress: ProgressCallback) -> None:
    devices = {local(target).device for _, target in fills if not local(target).is_cpu}
    # The reading threads copy on each device's default stream, which need not be the caller's.
    _synchronize(devices)
    gpu = next((device for device in devices if device.type == "cuda"), None)
    load_spans(spans, on_progress=on_progress, allocate=None if gpu is None else partial(_pinned_buffer, gpu))
    _synchronize(devices)


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """Filling new memory is mostly page faults; huge pages make 512 times fewer. Only advice, so it may fail."""
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        first = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)


def _pinned_buffer(gpu: torch.device, size: int) -> memoryview:
    with torch.cuda.device(gpu):  # A new thread starts on device 0, and would open a context there.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.accelerator.synchronize(device)

"""Brings stored values into live tensors, a checked block at a time, with no second copy of them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch

from restpoint._format.dtypes import Array, DType
from restpoint._format.spans import Span, load_spans
from restpoint._format.tensors import ArraySink, Sink, chunk_spans, view_of
from restpoint._log import ProgressCallback, no_progress
from restpoint._state.plan import Fill
from restpoint._torch.tensors import TORCH_DTYPES, as_bits, from_bits, local, overlaps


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


def fill_from_copies(fills: Sequence[Fill]) -> None:
    """Read and check every value into a copy first, and only then overwrite the live tensors."""
    copies = [(stored, torch.empty_like(target)) for stored, target in fills]
    fill(copies, list(spans_for(copies)), no_progress)
    with torch.no_grad():
        for (_, target), (_, copy) in zip(fills, copies, strict=True):
            target.copy_(copy)


def _pinned_buffer(gpu: torch.device, size: int) -> memoryview:
    with torch.cuda.device(gpu):  # A new thread starts on device 0, and would open a context there.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.accelerator.synchronize(device)

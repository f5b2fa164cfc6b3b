"""Brings stored values into live tensors, a checked block at a time, with no second copy of them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch

from restpoint._format.dtypes import Array, DType
from restpoint._format.spans import Span, load_spans
from restpoint._format.tensors import ArraySink, Region, Sink, StoredTensor, chunk_spans, view_of
from restpoint._progress import ProgressCallback
from restpoint._restore.digests import ReadDigests
from restpoint._state.plan import Fill
from restpoint._torch.shards import local_parts, local_values
from restpoint._torch.tensors import TORCH_DTYPES, as_bits, from_bits


class _TorchSink(Sink):
    """Takes stored values into a tensor that is on a device or has another dtype."""

    def __init__(self, target: torch.Tensor, dtype: DType) -> None:
        self._target = target
        self._dtype = dtype
        self.flat = target.is_contiguous()

    def put(self, where: slice | tuple[slice, ...], bits: Array) -> None:
        target = self._target.view(-1) if isinstance(where, slice) else self._target
        target[where].copy_(from_bits(bits, self._dtype))


def spans_for(fills: Iterable[Fill], digests: ReadDigests) -> Iterator[Span]:
    """Plan the reads that fill this rank's parts of the live tensors, however the stored ones were sharded."""
    for stored, target in fills:
        for region, part in local_parts(target):
            yield from _spans_into(part.detach(), region, stored, digests)


def _spans_into(part: torch.Tensor, region: Region, stored: StoredTensor, digests: ReadDigests) -> Iterator[Span]:
    plain = part.is_cpu and part.dtype == TORCH_DTYPES[stored.dtype] and not (part.is_conj() or part.is_neg())
    for chunk in stored.chunks:
        if shared := chunk.region.overlap(region):
            inner = shared.within(region).slices
            sink = ArraySink(view_of(as_bits(part), inner)) if plain else _TorchSink(part[inner], stored.dtype)
            yield from chunk_spans(
                chunk, stored.dtype, shared, digests.recording(sink, stored, region, chunk, part.dtype)
            )


def fill(fills: Sequence[Fill], spans: Sequence[Span], on_progress: ProgressCallback) -> None:
    """Do the reads from `spans_for`, and wait until the values have reached their devices."""
    devices = {part.device for _, target in fills for part in local_values(target) if not part.is_cpu}
    # The reading threads copy on each device's default stream, which need not be the caller's.
    _synchronize(devices)
    gpu = next((device for device in devices if device.type == "cuda"), None)
    load_spans(spans, on_progress=on_progress, allocate=None if gpu is None else partial(_pinned_buffer, gpu))
    _synchronize(devices)


def fill_from_copies(fills: Sequence[Fill], digests: ReadDigests) -> None:
    """Read and check every value into a copy first, and only then overwrite the live tensors."""
    parts = [(stored, region, part.detach()) for stored, target in fills for region, part in local_parts(target)]
    copies = [(stored, region, torch.empty_like(part, device="cpu")) for stored, region, part in parts]
    load_spans(span for stored, region, copy in copies for span in _spans_into(copy, region, stored, digests))
    for (_, _, part), (_, _, copy) in zip(parts, copies, strict=True):
        part.copy_(copy)


def _pinned_buffer(gpu: torch.device, size: int) -> memoryview:
    with torch.cuda.device(gpu):  # A new thread starts on device 0, and would open a context there.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.accelerator.synchronize(device)

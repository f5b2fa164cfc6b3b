"""Brings stored values into live tensors, a checked block at a time, with no second copy of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from restpoint._device import Device, devices_of
from restpoint._format.blobs import checksum
from restpoint._format.dtypes import Array, DType
from restpoint._format.spans import Span, load_spans
from restpoint._format.tensors import ArraySink, Region, Sink, StoredTensor, chunk_spans, view_of
from restpoint._progress import ProgressCallback
from restpoint._restore.digests import ReadDigests
from restpoint._state.plan import Fill
from restpoint._torch.memory import bits_in_place, flat_memory
from restpoint._torch.shards import GlobalTensor, LiveTensor, local_parts, local_values
from restpoint._torch.tensors import TORCH_DTYPES, from_bits, is_sharded

_SMALL = 256 << 10
"""Up to this many bytes, working out a tensor's regions takes longer than copying it."""


class _TorchSink(Sink):
    """Takes stored values into a tensor that is on a device or has another dtype."""

    def __init__(self, target: torch.Tensor, dtype: DType) -> None:
        self._target = target
        self._dtype = dtype
        self.flat = target.is_contiguous()

    def put(self, where: slice | tuple[slice, ...], bits: Array) -> None:
        target = self._target.view(-1) if isinstance(where, slice) else self._target
        target[where].copy_(from_bits(bits, self._dtype))


def spans_for(fills: Iterable[Fill], digests: ReadDigests, *, beside_others: bool = False) -> Iterator[Span]:
    """Plan the reads that fill this rank's parts of the live tensors, however the stored ones were sharded.

    `beside_others` says that other ranks on this host are restoring too.
    """
    for stored, target in fills:
        shared = beside_others and _has_replicas(target)
        if small := _small_span(stored, target, digests, shared):
            yield small
            continue
        for region, part in local_parts(target):
            spans = _spans_into(part.detach(), region, stored, digests)
            yield from (span._replace(shared=True) for span in spans) if shared else spans


def _has_replicas(target: Any) -> bool:
    if is_sharded(target):
        return any(p.is_replicate() and n > 1 for p, n in zip(target.placements, target.device_mesh.shape, strict=True))
    return not isinstance(target, GlobalTensor) or any(region.shape == target.shape for region in target.regions)


def _small_span(stored: StoredTensor, target: LiveTensor, digests: ReadDigests, shared: bool) -> Span | None:
    """Plan the one read of a small tensor that lies in its file as it does in memory. Return None for any other."""
    if isinstance(target, GlobalTensor) or (memory := flat_memory(target)) is None:
        return None
    if len(memory) > _SMALL or target.dtype is not TORCH_DTYPES[stored.dtype]:
        return None
    if len(chunks := stored.chunks) != 1 or target.shape != stored.shape:
        return None
    region, blob, start, strides = chunks[0]
    if region.shape != stored.shape or start % blob.block + len(memory) > blob.block:
        return None
    if strides is not None and strides != target.stride():
        return None

    def deliver(data: memoryview) -> None:
        memory[:] = data
        digests.small[stored] = checksum(data)

    return Span(blob, start, start + len(memory), deliver, shared)


def _spans_into(part: torch.Tensor, region: Region, stored: StoredTensor, digests: ReadDigests) -> Iterator[Span]:
    plain = part.is_cpu and part.dtype == TORCH_DTYPES[stored.dtype] and not (part.is_conj() or part.is_neg())
    for chunk in stored.chunks_near(region):
        if shared := chunk.region.overlap(region):
            inner = shared.within(region).slices
            sink = ArraySink(view_of(bits_in_place(part), inner)) if plain else _TorchSink(part[inner], stored.dtype)
            yield from chunk_spans(
                chunk, stored.dtype, shared, digests.recording(sink, stored, region, chunk, part.dtype)
            )


def fill(fills: Sequence[Fill], spans: Sequence[Span], on_progress: ProgressCallback) -> None:
    """Do the reads from `spans_for`, and wait until the values have reached their devices."""
    devices = [*filter(None, set(devices_of(part for _, target in fills for part in local_values(target))))]
    # The reading threads copy on each device's default stream, which need not be the caller's.
    _synchronize(devices)
    load_spans(spans, on_progress=on_progress, allocate=devices[0].host_buffer if devices else None)
    _synchronize(devices)


def fill_from_copies(fills: Sequence[Fill], digests: ReadDigests) -> None:
    """Read and check every value into a copy first, and only then overwrite the live tensors."""
    parts = [(stored, region, part.detach()) for stored, target in fills for region, part in local_parts(target)]
    copies = [(stored, region, torch.empty_like(part, device="cpu")) for stored, region, part in parts]
    load_spans(span for stored, region, copy in copies for span in _spans_into(copy, region, stored, digests))
    for (_, _, part), (_, _, copy) in zip(parts, copies, strict=True):
        part.copy_(copy)


def _synchronize(devices: Iterable[Device]) -> None:
    for device in devices:
        device.synchronize()

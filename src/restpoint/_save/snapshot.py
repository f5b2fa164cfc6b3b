"""Moves one save's tensors through the staging buffer: they are copied in, then written and hashed side by side.

The files lie end to end, each from the start of a block, and block k goes to slot k modulo the number of
slots. So a state that fits is copied without waiting, and a larger one streams through the same code.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from restpoint._format.blobs import BLOCK, checksum
from restpoint._format.dtypes import all_finite
from restpoint._save.plan import Block, SavePlan, TensorFilePlan, Watched
from restpoint._save.staging import EXTENT_BLOCKS, StagingBuffer
from restpoint._threads import for_each
from restpoint._torch.tensors import flat_bytes

_MOST_COPY_THREADS = 8


class BlockFindings(NamedTuple):
    """The result of inspecting every block of a snapshot."""

    checksums: list[str]
    """The checksum of each block."""
    not_finite: dict[str, Watched]
    """The label and kind of each tensor that holds NaN or Inf."""


class Snapshot:
    """The copy of one save's tensors, which the training thread fills and the background threads read."""

    def __init__(self, staging: StagingBuffer, plan: SavePlan, sources: list[torch.Tensor]) -> None:
        self._staging = staging
        self._plan = plan
        self._blocks = plan.blocks
        self._sources = sources
        self._slots = staging.grant(len(self._blocks))
        self.streams = self._slots < len(self._blocks)
        self._changed = threading.Condition()
        self._landed = [False] * len(self._blocks)
        self._events: dict[int, list[Any]] = {}
        self._written = self._hashed = 0
        self._copied = threading.Event()
        self._error: BaseException | None = None
        devices = {source.device for source in sources if source.is_cuda}
        self._side_streams = {device: _side_stream(device) for device in devices}
        for device, stream in self._side_streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))

    def copy(self, which: Sequence[int], *, last: bool) -> None:
        """Copy these sources, by index. With `last`, they complete the blocks, which are then passed on."""
        addresses = {index: _address(self._sources[index]) for index in which}
        numbers = range(len(self._blocks)) if last else self._plan.blocks_of(which)
        on_cpu = all(self._sources[index].is_cpu for index in which)
        threads = min(torch.get_num_threads(), _MOST_COPY_THREADS) if on_cpu else 1
        try:
            for_each(lambda number: self._copy_block(number, addresses, last), numbers, threads=threads)
            for stream in self._side_streams.values():
                stream.synchronize()
        except BaseException as error:
            self.abandon(error)
            raise
        if last:
            self._sources = []
            self._copied.set()

    def abandon(self, error: BaseException) -> None:
        """Wake every thread that works on this snapshot, with this error."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()
        self._copied.set()

    def raise_if_abandoned(self) -> None:
        if self._error is not None:
            raise self._error

    def chunks(self, file: TensorFilePlan, heartbeat: Callable[[], None]) -> Iterator[memoryview]:
        """Yield a file's bytes as they are copied in. When streaming, ask for files in order and keep no chunk."""
        number = file.blocks.start
        most = max(1, self._slots // 4) if self.streams else EXTENT_BLOCKS
        while number < file.blocks.stop:
            self._await_block(number)
            slot, stop = number % self._slots, number + 1
            end = min(file.blocks.stop, number + min(most, self._slots - slot, EXTENT_BLOCKS - slot % EXTENT_BLOCKS))
            while stop < end and self._landed[stop]:
                self._await_block(stop)
                stop += 1
            yield self._staging.view(slot, (stop - number - 1) * BLOCK + self._blocks[stop - 1].size)
            heartbeat()
            number = stop
            with self._changed:
                self._written = number
                self._changed.notify_all()

    def await_copy(self) -> None:
        """Wait for the copy that training is waiting for. Call this before any work that would take a core from it."""
        if not self.streams and not self._side_streams:
            self._copied.wait()

    def inspect(self) -> BlockFindings:
        """Hash every block, and look for NaN and Inf in it while the block is in the cache."""
        self.await_copy()
        findings = BlockFindings([], {})
        for number, block in enumerate(self._blocks):
            self._await_block(number)
            data = self._staging.view(number % self._slots, block.size)
            findings.checksums.append(checksum(data))
            if block.floats:
                findings.not_finite.update(self._not_finite(block, np.frombuffer(data, np.uint8)))
            if self.streams:
                with self._changed:
                    self._hashed = number + 1
                    self._changed.notify_all()
        return findings

    def _not_finite(self, block: Block, data: Any) -> dict[str, Watched]:
        if all(all_finite(data[a:b], dtype, allow_infinity=buffer) for a, b, dtype, buffer in block.floats):
            return {}
        return {
            item.label: item.watched
            for index, offset, _, size in block.segments
            if (item := self._plan.items[index]).watched
            and not all_finite(data[offset : offset + size], item.dtype, allow_infinity=item.watched == Watched.BUFFER)
        }

    def _copy_block(self, number: int, addresses: dict[int, int], last: bool) -> None:
        if number >= self._slots:
            self._await(lambda: min(self._written, self._hashed) > number - self._slots)
        self.raise_if_abandoned()
        block, slot = self._blocks[number], number % self._slots
        base = self._staging.address(slot)
        streams = set()
        for index, offset, start, size in block.segments:
            if address := addresses.get(index):
                ctypes.memmove(base + offset, address + start, size)
            elif address is not None:
                streams.add(
                    self._copy_with_torch(self._sources[index], start, self._staging.tensor(slot)[offset:][:size])
                )
        if last:
            ctypes.memmove(base, block.header, len(block.header))
            events = [stream.record_event() for stream in streams if stream is not None]
            with self._changed:
                self._events[number] = events
                self._landed[number] = True
                self._changed.notify_all()

    def _copy_with_torch(self, source: torch.Tensor, start: int, target: torch.Tensor) -> Any:
        """Copy from a tensor that is on a device or has gaps. No more than one block is packed on the way."""
        stream = self._side_streams.get(source.device)
        with ExitStack() as scope:
            if stream is not None:
                scope.enter_context(torch.cuda.device(source.device))
                scope.enter_context(torch.cuda.stream(stream))
            for part in flat_bytes(source, start, start + len(target)):
                target[: len(part)].copy_(part, non_blocking=stream is not None)
                target = target[len(part) :]
        return stream

    def _await_block(self, number: int) -> None:
        self._await(lambda: self._landed[number])
        for event in self._events[number]:
            event.synchronize()

    def _await(self, condition: Callable[[], bool]) -> None:
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._error is not None or condition())
        except BaseException as error:  # An interrupt must not leave the other threads waiting.
            self.abandon(error)
        self.raise_if_abandoned()


_SIDE_STREAMS: dict[torch.device, Any] = {}


def _side_stream(device: torch.device) -> Any:
    """Return a device's stream for copies. It is made once, since torch keeps a pool of memory for each stream."""
    if device not in _SIDE_STREAMS:
        _SIDE_STREAMS[device] = torch.cuda.Stream(device)
    return _SIDE_STREAMS[device]


def _address(tensor: torch.Tensor) -> int:
    """Return the address of a tensor that memmove can copy, or 0. memmove frees the GIL, and has no set-up cost."""
    plain = tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return tensor.data_ptr() if plain else 0

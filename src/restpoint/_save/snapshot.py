"""One save's blocks on their way through the staging buffer: copied in, and then written and hashed side by side.

The files lie end to end, each from the start of a block, and block k goes to slot k modulo the number of
slots. So a state that fits is copied without waiting, and a larger one streams through the same code.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from restpoint._format.blobs import BLOCK, checksum
from restpoint._format.dtypes import all_finite
from restpoint._save.plan import Block, SavePlan, TensorFilePlan, Watched
from restpoint._save.staging import EXTENT_BLOCKS, StagingBuffer
from restpoint._threads import for_each

_MOST_HASH_THREADS = 8


class BlockFindings(NamedTuple):
    """The result of inspecting every block of a snapshot."""

    checksums: list[str]
    """The checksum of each block."""
    not_finite: dict[str, Watched]
    """The label and kind of each tensor that holds NaN or Inf."""


class Snapshot:
    """The copy of one save's tensors, which a `Copier` fills and the background threads read. It calls no device."""

    def __init__(self, staging: StagingBuffer, plan: SavePlan, cores: int) -> None:
        self.staging = staging
        self.plan = plan
        self.cores = cores
        self._blocks = plan.blocks
        self.slots = staging.grant(len(self._blocks))
        self.streams = self.slots < len(self._blocks)
        self.copy_needs_the_cores = False
        """Whether hashing and writing would slow the copy down, and so should wait for it."""
        self._changed = threading.Condition()
        self._landed = [False] * len(self._blocks)
        self._hashed_ahead: set[int] = set()
        self._written = self._hashed = 0
        self._copied = threading.Event()
        self._error: BaseException | None = None

    def has_room(self, blocks: range) -> bool:
        """Tell whether the slots of these blocks are free, because the blocks before them are written and hashed."""
        return min(self._written, self._hashed) >= blocks.stop - self.slots

    def await_room(self, blocks: range) -> None:
        if not self.has_room(blocks):
            self._await(lambda: self.has_room(blocks))
        self.raise_if_abandoned()

    def land(self, blocks: range) -> None:
        """Add the headers to blocks whose tensors have arrived, and pass them on."""
        for number in blocks:
            if header := self._blocks[number].header:
                self.staging.view(number % self.slots, len(header))[:] = header
        with self._changed:
            self._landed[blocks.start : blocks.stop] = [True] * len(blocks)
            self._changed.notify_all()

    def end_copy(self) -> None:
        self._copied.set()

    def abandon(self, error: BaseException) -> None:
        """Wake every thread that works on this snapshot, with this error."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()
        self._copied.set()

    @contextmanager
    def abandoned_on_error(self) -> Iterator[None]:
        """Abandon the snapshot if this block fails or is interrupted, so that no other thread goes on waiting."""
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            raise

    def raise_if_abandoned(self) -> None:
        if self._error is not None:
            raise self._error

    def chunks(self, file: TensorFilePlan, heartbeat: Callable[[], None]) -> Iterator[memoryview]:
        """Yield a file's bytes as they are copied in. When streaming, ask for files in order and keep no chunk."""
        number = file.blocks.start
        most = max(1, self.slots // 4) if self.streams else EXTENT_BLOCKS
        while number < file.blocks.stop:
            self._await_block(number)
            slot, stop = number % self.slots, number + 1
            end = min(file.blocks.stop, number + min(most, self.slots - slot, EXTENT_BLOCKS - slot % EXTENT_BLOCKS))
            while stop < end and self._landed[stop]:
                stop += 1
            yield self.staging.view(slot, (stop - number - 1) * BLOCK + self._blocks[stop - 1].size)
            heartbeat()
            number = stop
            if self.streams:
                with self._changed:
                    self._written = number
                    self._changed.notify_all()

    def yield_to_copy(self) -> None:
        """Wait for the copy, if it needs the cores. Call this before any work that would take one from it."""
        if self.copy_needs_the_cores and not self.streams:
            self._copied.wait()

    def inspect(self) -> BlockFindings:
        """Hash every block, and look for NaN and Inf in it while the block is in the cache."""
        checksums = [""] * len(self._blocks)
        found: dict[int, dict[str, Watched]] = {}

        def inspect_block(number: int) -> None:
            with self.abandoned_on_error():
                self._await_block(number)
                block = self._blocks[number]
                data = self.staging.view(number % self.slots, block.size)
                checksums[number] = checksum(data)
                if block.floats and (labels := self._not_finite(block, np.frombuffer(data, np.uint8))):
                    found[number] = labels
                if self.streams:
                    self._note_hashed(number)

        self.yield_to_copy()
        for_each(inspect_block, range(len(self._blocks)), threads=min(self.cores, _MOST_HASH_THREADS))
        return BlockFindings(checksums, {label: kind for at in sorted(found) for label, kind in found[at].items()})

    def _note_hashed(self, number: int) -> None:
        with self._changed:
            self._hashed_ahead.add(number)
            while self._hashed in self._hashed_ahead:
                self._hashed_ahead.remove(self._hashed)
                self._hashed += 1
            self._changed.notify_all()

    def _not_finite(self, block: Block, data: Any) -> dict[str, Watched]:
        if all(all_finite(data[a:b], dtype, allow_infinity=buffer) for a, b, dtype, buffer in block.floats):
            return {}
        return {
            item.label: item.watched
            for index, offset, _, size in block.segments
            if (item := self.plan.items[index]).watched
            and not all_finite(data[offset : offset + size], item.dtype, allow_infinity=item.watched == Watched.BUFFER)
        }

    def _await_block(self, number: int) -> None:
        self._await(lambda: self._landed[number])

    def _await(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error is not None or condition())
        self.raise_if_abandoned()

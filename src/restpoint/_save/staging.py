"""The staging buffer that a snapshot is copied into. It is page-aligned, reused by every save, and has a budget."""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from restpoint._device import Device, PinError
from restpoint._format.blobs import BLOCK, aligned_buffer
from restpoint._log import log

EXTENT_BLOCKS = 16
_LEAST_BLOCKS = 2
_POPULATE_WRITE = 23  # madvise, since Linux 5.14: fault pages in without changing them.


class _Extent:
    """One allocation, of `EXTENT_BLOCKS` slots. It is pinned as one range, since no copy may span two."""

    def __init__(self) -> None:
        self.view = aligned_buffer(EXTENT_BLOCKS * BLOCK)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))
        self.pinned_slots = 0

    def pin(self, device: Device, slots: int) -> None:
        self.unpin()
        _PINNED[self] = device  # First, in case an interrupt comes just as the driver has done it.
        try:
            device.pin(self.address, slots * BLOCK)
        except PinError:
            del _PINNED[self]
            raise
        self.pinned_slots = slots

    def unpin(self) -> None:
        if self in _PINNED:
            self.pinned_slots = 0
            _PINNED[self].unpin(self.address)
            del _PINNED[self]


_PINNED: dict[_Extent, Device] = {}
"""Keeps pinned memory mapped. Else its address could be used again, while the driver still copied to the old pages."""


class StagingBuffer:
    """Host memory in slots of one block each. It grows an extent at a time, and a slot is free until it is touched.

    Pinning is left to the training thread. Beside training, it would break a graph capture and hold up kernels.
    """

    def __init__(self, budget: int | None, local_ranks: int) -> None:
        self._budget = budget
        self._local_ranks = local_ranks
        self._extents: list[_Extent] = []
        self._slots = self._warm_slots = self._pinned_slots = 0
        self._warming: threading.Thread | None = None
        self._closed = False
        self._can_pin = True

    def grant(self, blocks: int) -> int:
        """Grow as the budget allows, and return the slots for a snapshot. With fewer than its blocks, it streams."""
        if blocks > self._slots:
            budget = self._budget
            if budget is None:
                # Half of what is free, shared out: the loader's workers and the page cache need room too.
                budget = (available_memory() // self._local_ranks + self._slots * BLOCK) // 2
            self._slots = max(self._slots, min(blocks, max(_LEAST_BLOCKS, budget // BLOCK)))
            while len(self._extents) * EXTENT_BLOCKS < self._slots:
                self._extents.append(_Extent())
        return min(blocks, self._slots)

    def warm(self, size: int) -> None:
        """Fault in room for a snapshot while training runs, so that the first save stalls like any other."""
        slots = self.grant(-(-size // BLOCK))
        earlier = self._warming

        def work() -> None:
            if earlier is not None:
                earlier.join()
            for slot in range(self._warm_slots, slots):
                if self._closed:
                    return
                if sys.platform == "linux":  # An older kernel refuses, and the first save then takes the faults.
                    ctypes.CDLL(None).madvise(
                        ctypes.c_void_p(self.address(slot)), ctypes.c_size_t(BLOCK), _POPULATE_WRITE
                    )
                self._warm_slots = slot + 1

        self._warming = threading.Thread(target=work, name="restpoint-warm", daemon=True)
        self._warming.start()

    def wait_until_warm(self) -> None:
        if self._warming is not None:
            self._warming.join()

    def pin_what_is_warm(self, device: Device) -> None:
        """Pin the slots that have been faulted in, which is much quicker than pinning untouched ones."""
        if self._can_pin and self._warm_slots > self._pinned_slots and not device.is_capturing():
            self.pin(device, self._warm_slots)

    def pin(self, device: Device, slots: int) -> None:
        """Pin the first slots, as far as the driver allows. No copy may be under way."""
        while self._can_pin and self._pinned_slots < slots:
            number = self._pinned_slots // EXTENT_BLOCKS
            stop = min(slots, (number + 1) * EXTENT_BLOCKS)
            try:
                self._extents[number].pin(device, stop - number * EXTENT_BLOCKS)
                self._pinned_slots = stop
            except PinError as error:
                self._can_pin = False
                log.warning("Could not pin the staging buffer for %s (%s). Saves will stall for longer.", device, error)

    def is_pinned(self, slots: range) -> bool:
        """Tell whether these slots, which lie in one extent, are all pinned."""
        return (slots.stop - 1) % EXTENT_BLOCKS < self._extents[slots.start // EXTENT_BLOCKS].pinned_slots

    def unpin(self) -> None:
        """Unpin everything, for good. No copy may be under way."""
        self._can_pin = False
        for extent in self._extents:
            try:
                extent.unpin()
            except PinError as error:
                log.warning("Could not unpin the staging buffer (%s). It is freed when this process ends.", error)
                return

    def address(self, slot: int) -> int:
        return self._extents[slot // EXTENT_BLOCKS].address + slot % EXTENT_BLOCKS * BLOCK

    def view(self, slot: int, size: int) -> memoryview:
        """Return `size` bytes from the start of a slot. They may run on into later slots of the same extent."""
        start = slot % EXTENT_BLOCKS * BLOCK
        return self._extents[slot // EXTENT_BLOCKS].view[start : start + size]

    def close(self) -> None:
        self._closed = True
        self.wait_until_warm()
        self.unpin()
        self._extents, self._slots = [], 0


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process can still take, on its host and within its container's or job's limits."""
    try:
        free = _fields(root / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                top = root / "sys/fs/cgroup" / controllers
                for folder in (Path(path), *Path(path).parents):
                    free = min(free, _headroom(top / folder.relative_to("/"), free, unified=not controllers))
    return max(free, 0)


def _headroom(group: Path, unlimited: int, *, unified: bool) -> int:
    limit, usage = ("memory.max", "memory.current") if unified else ("memory.limit_in_bytes", "memory.usage_in_bytes")
    try:
        cache = _fields(group / "memory.stat").get("inactive_file" if unified else "total_inactive_file", 0)
        return int((group / limit).read_text()) - int((group / usage).read_text()) + cache
    except (OSError, ValueError):  # No such group, or its limit is "max".
        return unlimited


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}

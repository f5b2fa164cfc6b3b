"""The staging buffer that a snapshot is copied into. It is page-aligned, reused by every save, and has a budget."""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import torch

from restpoint._format.blobs import BLOCK, aligned_buffer
from restpoint._log import log

EXTENT_BLOCKS = 16
_LEAST_BLOCKS = 2
_POPULATE_WRITE = 23  # madvise, since Linux 5.14: fault pages in without changing them.


class _Extent:
    """One allocation, of `EXTENT_BLOCKS` slots."""

    def __init__(self) -> None:
        self.view = aligned_buffer(EXTENT_BLOCKS * BLOCK)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))
        self.tensor = torch.frombuffer(self.view, dtype=torch.uint8)
        self.pinned: dict[int, torch.device] = {}


class StagingBuffer:
    """Host memory in slots of one block each. It grows an extent at a time, and a slot is free until it is touched."""

    def __init__(self, budget: int | None, local_ranks: int) -> None:
        self._budget = budget
        self._local_ranks = local_ranks
        self._extents: list[_Extent] = []
        self._slots = 0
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

    def warm(self, size: int, *, pin: torch.device | None) -> None:
        """Fault in, and pin, room for a snapshot while training runs, so that the first save stalls like any other."""
        slots = self.grant(-(-size // BLOCK))
        earlier = self._warming

        def work() -> None:
            if earlier is not None:
                earlier.join()
            for slot in range(slots):
                if self._closed:
                    return
                if sys.platform == "linux":  # An older kernel refuses, and the first save then takes the faults.
                    ctypes.CDLL(None).madvise(
                        ctypes.c_void_p(self.address(slot)), ctypes.c_size_t(BLOCK), _POPULATE_WRITE
                    )
                if pin is not None:
                    self._pin(slot, pin)

        self._warming = threading.Thread(target=work, name="restpoint-warm", daemon=True)
        self._warming.start()

    def wait_until_warm(self) -> None:
        if self._warming is not None:
            self._warming.join()

    def address(self, slot: int) -> int:
        return self._extents[slot // EXTENT_BLOCKS].address + slot % EXTENT_BLOCKS * BLOCK

    def view(self, slot: int, size: int) -> memoryview:
        """Return `size` bytes from the start of a slot. They may run on into later slots of the same extent."""
        start = slot % EXTENT_BLOCKS * BLOCK
        return self._extents[slot // EXTENT_BLOCKS].view[start : start + size]

    def tensor(self, slot: int) -> torch.Tensor:
        start = slot % EXTENT_BLOCKS * BLOCK
        return self._extents[slot // EXTENT_BLOCKS].tensor[start : start + BLOCK]

    def close(self) -> None:
        self._closed = True
        self.wait_until_warm()
        for extent in self._extents:
            for address, device in extent.pinned.items():
                with torch.cuda.device(device):  # A new thread starts on device 0, and would open a context there.
                    torch.cuda.cudart().cudaHostUnregister(address)
        self._extents, self._slots = [], 0

    def _pin(self, slot: int, device: torch.device) -> None:
        """Pin one slot for CUDA. torch's pinned allocator is not used, since it rounds sizes up to a power of two."""
        pinned, address = self._extents[slot // EXTENT_BLOCKS].pinned, self.address(slot)
        if self._can_pin and address not in pinned:
            with torch.cuda.device(device):
                status = int(torch.cuda.cudart().cudaHostRegister(address, BLOCK, 1))  # 1: for every device
            if status == 0:
                pinned[address] = device
            else:
                self._can_pin = False
                log.warning("Could not pin the staging buffer (CUDA error %d). Saves will stall for longer.", status)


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

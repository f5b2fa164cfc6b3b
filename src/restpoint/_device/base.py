"""The interface to one accelerator, with the plain calls that work on any kind."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch

from restpoint._format.blobs import aligned_buffer


class PinError(Exception):
    """The driver would not pin host memory. Blocking copies work without."""


class CopyStream(Protocol):
    """A queue of copies from one device to pinned memory, which run beside that device's other work."""

    @property
    def works_in_background(self) -> bool:
        """Whether a thread may use it while the training thread runs, and perhaps captures a graph."""

    def follow_training(self) -> None:
        """Put later copies behind all the work that this thread has given the device so far."""

    def active(self) -> AbstractContextManager[None]:
        """Select the device and this stream on this thread. Leaving waits for every copy, even after an error."""

    def enqueue(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Start a copy, while `active`. The target must lie within one pinned range."""

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the copies that were enqueued so far. Call both while `active`."""


class Device:
    """One accelerator. Call it on the training thread, or while that thread waits, unless a method says otherwise."""

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def __str__(self) -> str:
        return str(self.place)

    def selected(self) -> AbstractContextManager[object]:
        """Make this the current device. A new thread starts on device 0, and would open a context there."""
        return nullcontext()

    def synchronize(self) -> None:
        """Wait for all the work of all its streams."""
        torch.accelerator.synchronize(self.place)

    def is_capturing(self) -> bool:
        """Tell whether this thread is recording a graph, during which it may not pin or wait."""
        return False

    def copy_to_host(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy as `torch.save` does: behind this thread's earlier work, and complete on return."""
        target.copy_(source)

    @property
    def has_fast_path(self) -> bool:
        """Whether `pin`, `unpin` and `copy_stream` may be used."""
        return False

    def give_up_fast_path(self) -> None:
        """Use only blocking copies for the rest of this process."""

    def copy_stream(self) -> CopyStream:
        """Return the device's stream for copies."""
        raise NotImplementedError(f"{self} has no stream for copies")

    def pin(self, address: int, size: int) -> None:
        """Page-lock a range of host memory for every device of this kind, or raise PinError."""
        raise PinError(f"{self} cannot pin memory")

    def unpin(self, address: int) -> None:
        """Undo `pin`, or raise PinError. No copy may be on its way to that range."""
        raise PinError(f"{self} cannot pin memory")

    def host_buffer(self, size: int) -> memoryview:
        """Allocate a small buffer for copies to the device: pinned if possible, and else page-aligned."""
        return aligned_buffer(size)

    @property
    def has_rng(self) -> bool:
        return hasattr(torch.get_device_module(self.place), "get_rng_state")

    def get_rng_state(self) -> torch.Tensor:
        state: torch.Tensor = torch.get_device_module(self.place).get_rng_state(self.place.index)
        return state

    def set_rng_state(self, state: torch.Tensor) -> None:
        module = torch.get_device_module(self.place)
        if hasattr(module, "init"):  # Else the script's seed, still queued, would be set after this.
            module.init()
        module.set_rng_state(state, self.place.index)

    def seed_rng(self, seed: int) -> None:
        with self.selected():
            torch.get_device_module(self.place).manual_seed(seed)

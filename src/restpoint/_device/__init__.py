"""Everything that touches an accelerator: pinned memory, streams, events, copies and RNGs.

Host memory has no `Device`. CUDA has a fast path, and every other kind gets torch's plain, blocking calls.
"""

from collections.abc import Iterable
from functools import cache

import torch

from restpoint._device.base import CopyStream, Device, PinError
from restpoint._device.cuda import CudaDevice

__all__ = [
    "CopyStream",
    "Device",
    "PinError",
    "accelerator_kind",
    "accelerators",
    "current_accelerator",
    "device_at",
    "devices_of",
]


@cache
def device_at(place: torch.device) -> Device:
    """Return the one `Device` of an accelerator, which `place` must name with its index. This starts nothing."""
    return CudaDevice(place) if place.type == "cuda" else Device(place)


def devices_of(tensors: Iterable[torch.Tensor]) -> list[Device | None]:
    """Return the device of each tensor, or None for one in host memory."""
    return list(map(_device_of, tensors))


def accelerator_kind() -> torch.device | None:
    """Return the kind of accelerator that torch was built for, if any. The machine need not have one."""
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:  # A CPU build of torch 2.6 raises, where later ones return None.
        return None


def accelerators(*, only_if_started: bool = False) -> list[Device]:
    """List the accelerators that this process can see, by index.

    With `only_if_started`, the list is empty unless the script has used one, since asking it anything would start it.
    """
    if (kind := accelerator_kind()) is None:
        return []
    module = torch.get_device_module(kind)
    if only_if_started and not getattr(module, "is_initialized", lambda: True)():
        return []
    return [device_at(torch.device(kind.type, index)) for index in range(module.device_count())]


def current_accelerator(*, only_if_started: bool = False) -> Device | None:
    """Return the accelerator that this thread has selected, or None if `accelerators` lists none."""
    found = accelerators(only_if_started=only_if_started)
    return found[torch.accelerator.current_device_index()] if found else None


def _device_of(tensor: torch.Tensor) -> Device | None:
    return None if tensor.is_cpu else device_at(tensor.device)

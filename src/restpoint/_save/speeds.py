"""Times the three stages of a save one after another, through the code that a save uses."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import torch

from restpoint._device import Device
from restpoint._dist.group import ProcessGroup
from restpoint._save.saver import Saver
from restpoint._state.app_state import AppState
from restpoint._state.modules import ModuleEntry
from restpoint._stores import Store

SAMPLE_KEY = "sample.safetensors"
_TENSOR_BYTES = 32 << 20


class StageSpeeds(NamedTuple):
    """How many bytes each stage of a save handles in a second."""

    copy: float
    hash: float
    """This includes the search for NaN."""
    write: float
    """Until durable."""


def measure_speeds(device: Device | None, store: Store, size: int) -> StageSpeeds:
    """Time a save of about `size` bytes of weights, and at most 4 GB, from a device or else from host memory.

    The file stays in the store as `SAMPLE_KEY`, for the caller to read and delete.
    """
    count = max(1, min(size, 4 * 10**9) // _TENSOR_BYTES)
    # Random, so that no file system can compress it.
    values = torch.rand(min(size, _TENSOR_BYTES) // 4, generator=torch.Generator(), device="cpu", dtype=torch.float32)
    weights = torch.nn.ParameterList(values.to(device.place if device else "cpu") + number for number in range(count))
    app_state = AppState({"model": weights}, [ModuleEntry.bind], [])
    with closing(Saver(ProcessGroup(), memory=2 * size + _TENSOR_BYTES)) as saver:
        saver.stage(app_state)  # The first copy faults the buffer in, pins it, and checks a device's fast path.
        copy = min(_seconds(lambda: saver.stage(app_state)) for _ in range(2))
        snapshot = saver.stage(app_state)
        (file,) = snapshot.plan.files

        def write() -> None:
            store.write_staged(SAMPLE_KEY, file.size, snapshot.chunks(file, lambda: None))
            store.sync([""])

        return StageSpeeds(file.size / copy, file.size / _seconds(snapshot.inspect), file.size / _seconds(write))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start

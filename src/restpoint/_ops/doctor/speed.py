"""Measures the stages of a save and of a restore, and works out the stall to expect."""

import time
from dataclasses import dataclass
from typing import Literal

from restpoint._device import Device
from restpoint._errors import StorageError
from restpoint._format.blobs import Blob
from restpoint._format.integrity import Check
from restpoint._format.spans import load_spans, whole_file
from restpoint._log import size_text
from restpoint._ops.doctor.scratch import empty
from restpoint._save.speeds import measure_speeds
from restpoint._stores import Store

_FIRST_SIZE, _LARGEST_SIZE = 32 << 20, 512 << 20
_SECONDS = 3
_GB = 1e9


@dataclass(frozen=True)
class DeviceSpeeds:
    """The bytes per second of each stage, for one kind of device and one storage."""

    device: str
    measured_bytes: int
    copy: float
    hash: float
    write: float
    read: float

    @property
    def limit(self) -> Literal["copy", "hash", "write"]:
        """The slowest stage of a save."""
        return "copy" if self._slowest == self.copy else "hash" if self._slowest == self.hash else "write"

    @property
    def stall_per_gb(self) -> float:
        """The seconds that training waits, without overlap, for each GB that fits the staging buffer."""
        return _GB / self.copy

    @property
    def streamed_stall_per_gb(self) -> float:
        """The same for each GB beyond the staging buffer, which must wait for the slowest stage."""
        return _GB / self._slowest

    @property
    def _slowest(self) -> float:
        return min(self.copy, self.hash, self.write)


def speed_check(scratch: Store, device: Device | None) -> tuple[Check, DeviceSpeeds | None]:
    """Measure on a small size, and then on as much as the storage takes in a few seconds."""
    name = str(device or "cpu")
    try:
        speeds = _measure(scratch.child("speed"), device, _FIRST_SIZE)
        size = min(_LARGEST_SIZE, int(min(speeds.write, speeds.read) * _SECONDS))
        if size > 2 * _FIRST_SIZE:
            speeds = _measure(scratch.child("speed"), device, size - size % _FIRST_SIZE)
    except (StorageError, RuntimeError, MemoryError) as error:  # torch raises RuntimeError for a device's faults.
        return Check(name, "failed", str(error) or type(error).__name__), None
    rates = ", ".join(f"{stage} {size_text(getattr(speeds, stage))}/s" for stage in ("copy", "hash", "write", "read"))
    return Check(name, "passed", f"{rates}; the {speeds.limit} limits a save"), speeds


def _measure(store: Store, device: Device | None, size: int) -> DeviceSpeeds:
    try:
        saving = measure_speeds(device, store, size)
        blobs = [Blob(store, key, length) for key, length in store.walk().items()]
        start = time.perf_counter()
        load_spans(span for blob in blobs for span in whole_file(blob))
        read = sum(blob.size for blob in blobs) / (time.perf_counter() - start)
    finally:
        empty(store)
    return DeviceSpeeds(str(device or "cpu"), size, saving.copy, saving.hash, saving.write, read)

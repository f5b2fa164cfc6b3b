"""The fast path for CUDA, and for ROCm, which torch also calls "cuda"."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch

from restpoint._device.base import CopyStream, Device, PinError
from restpoint._log import log
from restpoint._threads import on_thread

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.
_RELAXED = 2  # cudaStreamCaptureModeRelaxed


class CudaDevice(Device):
    """One GPU. `cuda` is `torch.cuda`, or a stand-in with the same calls."""

    def __init__(self, place: torch.device, cuda: Any = torch.cuda) -> None:
        super().__init__(place)
        self._cuda = cuda
        self._stream: _CudaStream | None = None
        self._fast = True

    def selected(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = self._cuda.device(self.place)
        return scope

    def synchronize(self) -> None:
        self._cuda.synchronize(self.place)

    def is_capturing(self) -> bool:
        with self.selected():
            return bool(self._cuda.is_current_stream_capturing())

    @property
    def has_fast_path(self) -> bool:
        return self._fast

    def give_up_fast_path(self) -> None:
        self._fast = False

    def copy_stream(self) -> CopyStream:
        if self._stream is None:  # It is made once, since torch keeps a pool of memory for each stream.
            self._stream = _CudaStream(self.place, self._cuda)
        return self._stream

    def pin(self, address: int, size: int) -> None:
        # torch's pinned allocator is not used, since it rounds sizes up to a power of two.
        self._call_runtime(lambda runtime: runtime.cudaHostRegister(address, size, _PORTABLE))

    def unpin(self, address: int) -> None:
        self._call_runtime(lambda runtime: runtime.cudaHostUnregister(address))

    def host_buffer(self, size: int) -> memoryview:
        try:
            with self.selected():
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data
        except RuntimeError as error:
            log.debug("Could not allocate pinned memory for %s: %s", self, error)
            return super().host_buffer(size)

    def _call_runtime(self, call: Callable[[Any], Any]) -> None:
        """Make a call on a thread of its own, and wait for it.

        CUDA keeps a failure as its thread's last error, which torch would raise at that thread's next kernel.
        """

        def status() -> int:
            with self.selected():
                return int(call(self._cuda.cudart()))

        try:
            code = on_thread(status).result()
        except Exception as error:
            raise PinError(f"{type(error).__name__}: {error}") from error
        if code:
            raise PinError(f"CUDA error {code}")


class _CudaStream:
    def __init__(self, place: torch.device, cuda: Any) -> None:
        self._place = place
        self._cuda = cuda
        # torch hands out each priority's streams in turn, so at the default one this could be a graph's stream too.
        self._stream = cuda.Stream(place, priority=-1)

    @property
    def works_in_background(self) -> bool:
        return _capture_mode_switch() is not None

    def follow_training(self) -> None:
        self._stream.wait_stream(self._cuda.current_stream(self._place))

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._cuda.device(self._place), _relaxed_capture_mode(), self._cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()

    def enqueue(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Callable[[], None]:
        wait: Callable[[], None] = self._stream.record_event().synchronize
        return wait


@contextmanager
def _relaxed_capture_mode() -> Iterator[None]:
    """Let this thread wait for its own stream while another captures a graph, as torch's NCCL watchdog does.

    In the default mode, such a call fails, and so does the capture.
    """
    if (exchange := _capture_mode_switch()) is None:
        yield
        return
    mode = ctypes.c_int(_RELAXED)
    if code := exchange(ctypes.pointer(mode)):
        raise RuntimeError(f"Could not set the stream capture mode: CUDA error {code}.")
    try:
        yield
    finally:
        exchange(ctypes.pointer(mode))


@cache
def _capture_mode_switch() -> Any:
    """Find cudaThreadExchangeStreamCaptureMode, which torch does not expose, in the runtime that torch links to."""
    prefix = "hip" if torch.version.hip else "cuda"
    return getattr(ctypes.CDLL(torch._C.__file__), f"{prefix}ThreadExchangeStreamCaptureMode", None)

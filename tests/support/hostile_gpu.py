"""A stand-in for `torch.cuda` that runs on a CPU, and does the worst that CUDA's rules allow.

Kernels and copies run only when something waits for them, and copies land in a random order. Until then, their
targets hold rubbish. Whatever breaks one of CUDA's rules is noted in `violations`, and fails.
"""

import random
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from restpoint import _device
from restpoint._device import cuda

GLOBAL, RELAXED = 0, 2


class HostileGpus:
    """Two GPUs. Tensors of float32 count as being on cuda:1, and those of float64 on cuda:2, unless they are scalars.

    These faults go beyond the rules, as a wrong driver or a wrong call of ours would:
    events_come_early: waiting for an event lands no copy.
    ignores_order: a stream does not wait for the one that it was told to.
    flips_a_bit: copies on a stream are wrong.
    has_no_events: recording one raises.
    pin_limit: how many bytes can be pinned.
    """

    events_come_early = ignores_order = flips_a_bit = has_no_events = False
    pin_limit = 1 << 60

    def __init__(self, monkeypatch, *, can_relax=True):
        self.violations = []
        self.calls = []
        """The name and the thread of each call."""
        self.pinned = {}
        self.copies = []
        """The size of each copy on a stream."""
        self.kernels = []
        self.streams = []
        self.before_copy = lambda: None
        self.random = random.Random(0)
        self._capturing = None
        self._local = threading.local()
        self.devices = {
            dtype: _Gpu(torch.device("cuda", index), self) for index, dtype in ((1, torch.float32), (2, torch.float64))
        }
        monkeypatch.setattr(_device, "_device_of", lambda t: self.devices.get(t.dtype) if t.ndim else None)
        monkeypatch.setattr(cuda, "_capture_mode_switch", lambda: self._exchange_mode if can_relax else None)

    def launch(self, kernel):
        """Queue work on the training's stream."""
        self.kernels.append(kernel)

    def run_kernels(self):
        while self.kernels:
            with torch.no_grad():
                self.kernels.pop(0)()

    @contextmanager
    def capture(self):
        """Capture a graph on this thread, in the global mode that `torch.cuda.graph` uses."""
        self.synchronize(torch.device("cuda", 1))
        self._capturing = threading.current_thread()
        try:
            yield
        finally:
            self._capturing = None

    def count(self, name, *, off_thread=False):
        main = threading.main_thread()
        return sum(called == name and (not off_thread or thread is not main) for called, thread in self.calls)

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise RuntimeError(rule)

    def call(self, name, *, safe_if_relaxed=True):
        thread = threading.current_thread()
        self.calls.append((name, thread))
        selected = getattr(self._local, "device", None) is not None
        self.require(selected or thread is threading.main_thread(), f"{name} opened a context on GPU 0")
        relaxed = safe_if_relaxed and getattr(self._local, "mode", GLOBAL) == RELAXED and thread is not self._capturing
        self.require(self._capturing is None or relaxed, f"{name} broke a graph capture")

    # The rest is torch.cuda's interface.

    @contextmanager
    def device(self, place):
        before, self._local.device = getattr(self._local, "device", None), place
        try:
            yield
        finally:
            self._local.device = before

    def Stream(self, place, priority):
        self.call("Stream")
        self.streams.append(_Stream(self, place))
        return self.streams[-1]

    def current_stream(self, place):
        self.require(threading.current_thread() is threading.main_thread(), "a thread took its stream for training's")
        return place

    def stream(self, stream):
        self.call("stream")
        return _CopiesOn(stream)

    def synchronize(self, place):
        self.call("synchronize", safe_if_relaxed=False)
        for stream in self.streams:
            stream.land(len(stream.queue))
        self.run_kernels()

    def is_current_stream_capturing(self):
        return self._capturing is threading.current_thread()

    def cudart(self):
        return SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)

    def _register(self, address, size, flags):
        self.call("pin", safe_if_relaxed=False)
        self.require(flags == 1, "memory was pinned for one GPU only")
        apart = all(address + size <= start or start + length <= address for start, length in self.pinned.items())
        self.require(apart, "a range was pinned twice")
        if sum(self.pinned.values()) + size > self.pin_limit:
            return 2  # cudaErrorMemoryAllocation
        self.pinned[address] = size
        return 0

    def _unregister(self, address):
        self.call("unpin", safe_if_relaxed=False)
        self.require(not any(any(stream.queue) for stream in self.streams), "memory was unpinned under a copy")
        self.require(self.pinned.pop(address, None), "a range was unpinned that was not pinned")
        return 0

    def _exchange_mode(self, pointer):
        self.require(getattr(self._local, "device", None), "setting the capture mode opened a context on GPU 0")
        self._local.mode, pointer.contents.value = pointer.contents.value, getattr(self._local, "mode", GLOBAL)
        return 0


class _Gpu(cuda.CudaDevice):
    def copy_to_host(self, target, source):
        self._cuda.call("blocking copy")
        self._cuda.run_kernels()
        super().copy_to_host(target, source)


class _Stream:
    def __init__(self, gpus, place):
        self.gpus, self.place = gpus, place
        self.queue = []
        """Each copy, or None once it has landed."""
        self._follows = False

    def wait_stream(self, other):
        self.gpus.call("wait_stream")
        self.gpus.require(other == self.place, "a stream waited for the wrong GPU")
        self._follows = not self.gpus.ignores_order

    def enqueue(self, target, source):
        gpus, start = self.gpus, target.data_ptr()
        gpus.before_copy()
        gpus.call("copy")
        inside = any(first <= start and start + target.nbytes <= first + size for first, size in gpus.pinned.items())
        gpus.require(inside, "a copy's target does not lie in one pinned range")
        gpus.copies.append(target.nbytes)
        target.numpy()[:] = 0xA5
        self.queue.append((target.numpy(), source.numpy()))

    def record_event(self):
        self.gpus.call("record_event")
        if self.gpus.has_no_events:
            raise RuntimeError("CUDA error: operation not supported")
        count = len(self.queue)

        def synchronize():
            self.gpus.call("wait for event")
            self.land(0 if self.gpus.events_come_early else count)

        return SimpleNamespace(synchronize=synchronize)

    def synchronize(self):
        self.gpus.call("wait for stream")
        self.land(len(self.queue))

    def land(self, count):
        if self._follows:
            self._follows = False
            self.gpus.run_kernels()
        waiting = [number for number in range(count) if self.queue[number]]
        for number in self.gpus.random.sample(waiting, len(waiting)):
            (target, source), self.queue[number] = self.queue[number], None
            target[:] = source
            target[-1] ^= self.gpus.flips_a_bit


class _CopiesOn(TorchFunctionMode):
    """Sends this thread's non-blocking copies to a stream, if they come from a tensor that is on its GPU."""

    def __init__(self, stream):
        super().__init__()
        self._stream = stream
        self._memory = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and (kwargs or {}).get("non_blocking"):
            if args[1].untyped_storage().data_ptr() in self._memory:
                return self._stream.enqueue(*args)
            # An outer mode may stand for the other GPU's stream.
            self._stream.gpus.require(torch._C._len_torch_function_stack(), "a copy went to the training's stream")
        result = function(*args, **(kwargs or {}))
        gpu = self._stream.gpus.devices.get(getattr(result, "dtype", None))
        if isinstance(result, torch.Tensor) and gpu is not None and gpu.place == self._stream.place:
            self._memory.add(result.untyped_storage().data_ptr())
        return result

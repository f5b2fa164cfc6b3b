"""Signal-safe DataLoader workers, which outlive a signal to the whole job and still end with their parent.

A scheduler or a terminal signals every process of a job. The training process then needs its workers until
it has finished the step, so they ignore the signal and are told to end through a pipe instead.
"""

import multiprocessing
import os
import signal
import threading
import weakref
from multiprocessing import resource_tracker, util
from multiprocessing.context import BaseContext, ForkContext, ForkProcess, SpawnContext, SpawnProcess
from multiprocessing.process import BaseProcess

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_PARENT_CHECK_SECONDS = 0.5
_GRACE_SECONDS = 2.0


class _Worker(BaseProcess):
    """A process that is told to end through a pipe, since it ignores SIGTERM."""

    def start(self) -> None:
        self._parent = os.getpid()
        self._stop_reader, self._stop_writer = multiprocessing.Pipe(duplex=False)
        # The mask passes through fork and exec, and covers the child until it calls `ignore_signals`.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # At exit, multiprocessing sends its daemons a bare SIGTERM and waits for them. This runs before that.
        util.Finalize(self, _end_at_exit, (weakref.ref(self),), exitpriority=0)

    def run(self) -> None:
        threading.Thread(target=self._end_with_parent, name="restpoint-watch", daemon=True).start()
        super().run()

    def _end_with_parent(self) -> None:
        while os.getppid() == self._parent and not self._stop_reader.poll(_PARENT_CHECK_SECONDS):
            pass
        os._exit(0)  # torch reports any other status as a crash.

    def terminate(self) -> None:
        self._stop_writer.send_bytes(b"end")
        self.join(_GRACE_SECONDS)
        if self.is_alive():
            self.kill()


def _end_at_exit(reference: "weakref.ref[_Worker]") -> None:
    if (worker := reference()) is not None and worker.is_alive():
        worker.terminate()


class _ForkedWorker(_Worker, ForkProcess):
    pass


class _SpawnedWorker(_Worker, SpawnProcess):
    pass


class _Forking(ForkContext):
    Process = _ForkedWorker


class _Spawning(SpawnContext):
    Process = _SpawnedWorker


def signal_safe_context(context: BaseContext | None) -> BaseContext:
    """Return a context that starts signal-safe workers as the given one would. Each must call `ignore_signals`."""
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    if (method or multiprocessing.get_all_start_methods()[0]) == "fork":
        return _Forking()
    # A fork server would die of the signal and take its children along, so those are spawned too.
    # Spawning needs the resource tracker, which guards itself against all but SIGUSR1.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        resource_tracker.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return _Spawning()


def ignore_signals() -> None:
    """Make this worker ignore the job's signals, in place of torch's handler and any that a fork brought along."""
    signal.set_wakeup_fd(-1)
    for number in _SIGNALS:
        # Not SIG_IGN, which the programs that a dataset starts would inherit.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

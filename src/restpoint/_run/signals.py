"""Turns a preemption signal into a request to save and stop at the end of the step."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from restpoint._log import log

_CAUGHT = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_forking = threading.local()


class SecondInterrupt(KeyboardInterrupt):
    """A second Ctrl-C, which asks to stop at once and not to wait for the save in flight."""


class Signals:
    """The handlers for SIGTERM, SIGUSR1 and Ctrl-C, and the first of those signals that came."""

    def __init__(self) -> None:
        self.received = 0
        self._earlier: dict[int, Any] = {}
        self._interrupted = False
        self._pid = os.getpid()

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            log.warning(
                "This run is not on the main thread, so it cannot catch signals: SIGTERM will end it without a save. "
                "Set the option signals=False to say that you know."
            )
            return
        self._pid = os.getpid()
        for number in _CAUGHT:
            self._earlier[number] = signal.signal(number, self._receive)

    def restore(self) -> None:
        """Put back the handlers that were there before."""
        for number, earlier in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
        self._earlier = {}

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked worker must outlast a signal to the whole job, until the step ends.
            return
        if number == signal.SIGINT:
            if self._interrupted:
                raise SecondInterrupt
            self._interrupted = True
            # Not through logging or print, whose locks the interrupted code may hold.
            os.write(2, b"\nrestpoint: finishing this step, then saving. Press Ctrl-C again to stop at once.\n")
        self.received = self.received or number


def _before_fork() -> None:
    """Hold SIGTERM back until the child has dropped our handler. Python loses a signal that comes before that."""
    ours = isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Signals)
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if ours else None


def _after_fork(*, in_child: bool) -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        if in_child:  # A pool ends its workers with SIGTERM.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)

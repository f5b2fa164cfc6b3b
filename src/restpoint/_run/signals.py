"""Turns a signal into a wish to stop at the end of the step."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from restpoint._log import log

_CAUGHT = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class SecondInterrupt(KeyboardInterrupt):
    """Stop at once: do not wait for the save in flight."""


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._earlier: dict[int, Any] = {}
        self._interrupted = False
        self._pid = os.getpid()

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            log.warning(
                "This Run is not on the main thread, so it cannot catch signals: SIGTERM will end it without a save. "
                "Pass signals=False to say that you know."
            )
            return
        self._pid = os.getpid()
        for number in _CAUGHT:
            self._earlier[number] = signal.signal(number, self._receive)

    def restore(self) -> None:
        for number, earlier in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
        self._earlier = {}

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked child, such as a pool's worker, has inherited this. It must still end when it is told to.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            if self._interrupted:
                raise SecondInterrupt
            self._interrupted = True
            # Not through logging or print, whose locks the interrupted code may hold.
            os.write(2, b"\nrestpoint: finishing this step, then saving. Press Ctrl-C again to stop at once.\n")
        self.received = self.received or number

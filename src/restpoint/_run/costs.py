"""Measures how much of a job's time its checkpoints take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from restpoint._log import log


class SaveCosts:
    def __init__(self) -> None:
        self.saves = 0
        self.last_save_seconds = 0.0
        """How long the last save took to become durable."""
        self._stalled = 0.0
        self._began = time.monotonic()

    @contextmanager
    def stalling(self) -> Iterator[None]:
        """Count the time in this block as time that training waited."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self._stalled += time.perf_counter() - start

    def report(self, held: float) -> None:
        """Log the total. `held` is how long overlapped saves held the optimizer back."""
        if self.saves:
            total, cost = time.monotonic() - self._began, self._stalled + held
            saves = "1 checkpoint" if self.saves == 1 else f"{self.saves:,} checkpoints"
            log.info("%s took %.2f s of this run's %.1f s: %.1f%% of its time.", saves, cost, total, 100 * cost / total)

"""When to save, apart from what to keep; and what saving has cost."""

import math
import numbers
import time
from datetime import timedelta

from restpoint._log import log
from restpoint._quantities import seconds_in

_NOTICEABLE = 0.05


class Schedule:
    def __init__(self, every: int | str | timedelta | None) -> None:
        self._steps: int | None = None
        self._seconds: float | None = None
        if isinstance(every, numbers.Integral) and not isinstance(every, bool):
            if every < 1:
                raise ValueError(f"every must be at least 1; got {every}. To save only at the end, pass every=None.")
            self._steps = int(every)
        elif isinstance(every, str | timedelta):
            self._seconds = seconds_in("every", every)
        elif every is not None:
            raise TypeError(f"every must be a number of steps, or a duration such as '15m'; got {every!r}.")
        self.saves = 0
        self.stalled = 0.0
        """Seconds that training has waited for checkpoints."""
        self._said_too_often = False
        self.start(0)

    def start(self, step: int) -> None:
        self._began = self._last_time = time.monotonic()
        self._last_step = step

    def step_is_due(self, step: int) -> bool:
        return self._steps is not None and step % self._steps == 0

    def time_is_due(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._last_time >= self._seconds

    def saved(self, step: int) -> None:
        self.saves += 1
        self._last_time, self._last_step = time.monotonic(), step

    def waited(self, step: int, seconds: float, save_seconds: float) -> None:
        """A save that was due had to wait this long for the one before it."""
        training = time.monotonic() - self._last_time - seconds
        if seconds > _NOTICEABLE and step > self._last_step and not self._said_too_often:
            self._said_too_often = True
            steps = math.ceil(1.2 * save_seconds / max(training / (step - self._last_step), 1e-6))
            log.warning(
                "Saves come faster than the storage takes them: one takes %.2f s, and training waited %.2f s for it. "
                "An interval of every=%s would fit.",
                save_seconds,
                seconds,
                f"'{math.ceil(1.2 * save_seconds)}s'" if self._seconds else steps,
            )

    def report(self, held: float) -> None:
        total, cost = time.monotonic() - self._began, self.stalled + held
        saves = "1 checkpoint" if self.saves == 1 else f"{self.saves:,} checkpoints"
        log.info("%s took %.2f s of this run's %.1f s: %.1f%% of its time.", saves, cost, total, 100 * cost / total)

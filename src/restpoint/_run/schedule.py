"""Decides when a Run saves. What it keeps is decided apart from this, in `_native.retention`."""

import math
import numbers
import time
from datetime import timedelta

from restpoint._log import log
from restpoint._quantities import seconds_in

_NOTICEABLE = 0.05


class Schedule:
    """The `every` option: a number of steps, a duration, or None for no scheduled saves."""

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
        self._warned = False
        self.restart(0)

    def restart(self, step: int) -> None:
        """Start the next interval here, at a resume or after a save."""
        self._last_time, self._last_step = time.monotonic(), step

    def step_is_due(self, step: int) -> bool:
        return self._steps is not None and step % self._steps == 0

    def time_is_due(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._last_time >= self._seconds

    def warn_if_too_often(self, step: int, waited: float, save_seconds: float) -> None:
        """Suggest a longer interval, once, if a scheduled save had to wait for the one before it."""
        training = time.monotonic() - self._last_time - waited
        if waited > _NOTICEABLE and step > self._last_step and not self._warned:
            self._warned = True
            steps = math.ceil(1.2 * save_seconds / max(training / (step - self._last_step), 1e-6))
            log.warning(
                "Saves come faster than the storage takes them: one takes %.2f s, and training waited %.2f s for it. "
                "An interval of every=%s would fit.",
                save_seconds,
                waited,
                f"'{math.ceil(1.2 * save_seconds)}s'" if self._seconds else steps,
            )

"""Shows training progress: as a bar on a terminal, and as occasional plain lines in a log file."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from restpoint._log import number_text, printable, say

_FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 30.0


class Progress:
    def __init__(self, step: int) -> None:
        self._step = self._printed = step
        self._figures: dict[str, float] = {}
        self._figures_step = step
        self._bar: Any = None
        self._terminal = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._pause = _FIRST_PAUSE
        self._next_line = 0.0

    def set_total(self, total: int | None) -> None:
        if self._terminal and self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(initial=self._step, total=total, unit="step", dynamic_ncols=True)
        elif self._bar is not None and total is not None:
            self._bar.total = total

    def advance(self, step: int) -> None:
        self.set_total(None)
        if self._bar is not None:
            self._bar.update(step - self._step)
        self._step = step

    def show(self, step: int, figures: Mapping[str, float], rate: float | None) -> None:
        """Show the latest metrics. `rate` is the optimizer's learning rate, which is shown if they have no `lr`."""
        self._figures |= figures
        self._figures_step = step
        if rate is not None and "lr" not in figures:
            self._figures["lr"] = rate
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join(f"{name}={text}" for name, text in self._texts()), refresh=False)
        elif not self._terminal and time.monotonic() >= self._next_line:
            self._print()
            self._next_line = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif not self._terminal:
            self._print()
        self._bar = None

    def _print(self) -> None:
        if self._figures_step > self._printed:
            say(" | ".join([f"Step {self._figures_step}", *(f"{name}: {text}" for name, text in self._texts())]))
            self._printed = self._figures_step

    def _texts(self) -> list[tuple[str, str]]:
        names = sorted(self._figures, key=lambda name: (name != "loss", name == "lr"))
        return [
            (printable(name), f"{self._figures[name]:.2e}" if name == "lr" else number_text(self._figures[name]))
            for name in names
        ]

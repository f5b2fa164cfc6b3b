"""What was logged, until it is passed on. Tensors are read in batches, as each read waits for the device."""

import numbers
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from restpoint._native.metrics import Rows
from restpoint._torch.tensors import is_sharded

_PAUSE = 1.0


class MetricsBuffer:
    def __init__(self) -> None:
        self._rows: dict[int, dict[str, Any]] = defaultdict(dict)
        self._next = 0.0

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        if held := {name: _hold(name, value) for name, value in metrics.items()}:
            self._rows[step].update(held)

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def take(self) -> Rows:
        rows, self._rows = dict(sorted(self._rows.items())), defaultdict(dict)
        self._next = time.monotonic() + _PAUSE
        waiting: dict[tuple[torch.device, torch.dtype], list[tuple[dict[str, Any], str]]] = defaultdict(list)
        for row in rows.values():
            for name, value in row.items():
                if isinstance(value, torch.Tensor):
                    waiting[value.device, value.dtype].append((row, name))
        for places in waiting.values():
            for (row, name), number in zip(places, torch.stack([row[n] for row, n in places]).tolist(), strict=True):
                row[name] = int(number) if isinstance(number, bool) else number
        return rows


def _hold(name: object, value: Any) -> Any:
    if not isinstance(name, str) or name == "step":
        raise ValueError(f"A metric cannot be called {name!r}. To log for another step, pass step=.")
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.shape and tuple(value.shape) != (1,) * value.ndim:
            raise ValueError(f"The metric {name!r} has shape {list(value.shape)}; log one number, such as its mean.")
        if isinstance(value, np.ndarray):
            return _hold(name, value.item())
        if not value.is_complex():
            whole = value.detach().full_tensor() if is_sharded(value) else value.detach()  # type: ignore[attr-defined]
            return whole.reshape(()).clone()
    if isinstance(value, numbers.Integral | np.bool_) and abs(int(value)) < 2**63:
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"The metric {name!r} must be a number; got a {type(value).__name__}.")


class Trackers:
    """TensorBoard writers, and anything with `log(metrics, step=)`."""

    def __init__(self, trackers: Any) -> None:
        self._trackers = [trackers] if _is_tracker(trackers) else list(trackers)
        for tracker in self._trackers:
            if not _is_tracker(tracker):
                raise TypeError(f"A tracker needs log(metrics, step=) or add_scalar(); got a {type(tracker).__name__}.")

    def send(self, rows: Rows, *, flush: bool) -> None:
        for tracker in self._trackers:
            for step, metrics in rows.items():
                if hasattr(tracker, "add_scalar"):
                    for name, value in metrics.items():
                        tracker.add_scalar(name, value, step)
                else:
                    tracker.log(dict(metrics), step=step)
            if flush and hasattr(tracker, "add_scalar") and hasattr(tracker, "flush"):
                tracker.flush()


def _is_tracker(value: object) -> bool:
    return hasattr(value, "add_scalar") or callable(getattr(value, "log", None))

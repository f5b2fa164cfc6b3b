"""Buffers logged metrics, so that tensors are read in batches: each read waits for the device."""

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
        """Tell whether it is time to empty the buffer again."""
        return time.monotonic() >= self._next

    def take(self) -> Rows:
        """Empty the buffer, and return its metrics as plain numbers by step."""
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
    """Check one metric, and return a number, or a copy of its tensor that stays on the device."""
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

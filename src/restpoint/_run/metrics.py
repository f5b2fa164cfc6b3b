"""Buffers logged metrics, so that tensors are read in batches: each read waits for the device."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from restpoint._native.metric_values import check_metric, metric_value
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

    def discard(self) -> None:
        self._rows.clear()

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


def _hold(name: str, value: Any) -> Any:
    """Check one metric, and return a number, or a copy of its tensor that stays on the device."""
    if not isinstance(value, torch.Tensor) or value.is_complex():
        return metric_value(name, value)
    check_metric(name, value)
    whole = value.detach().full_tensor() if is_sharded(value) else value.detach()  # type: ignore[attr-defined]
    return whole.reshape(()).clone()

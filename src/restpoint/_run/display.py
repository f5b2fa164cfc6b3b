"""Passes a Run's metrics on to the user's trackers and to the progress bar."""

from typing import Any

from restpoint._native.metrics import Rows
from restpoint._run.progress import Progress
from restpoint._state.app_state import AppState


class Display:
    """Used on rank 0's training thread. A tracker is a TensorBoard writer, or anything with `log(metrics, step=)`."""

    def __init__(self, trackers: Any, app_state: AppState) -> None:
        self.progress: Progress | None = None
        self._app_state = app_state
        self._trackers = [trackers] if _is_tracker(trackers) else list(trackers)
        for tracker in self._trackers:
            if not _is_tracker(tracker):
                raise TypeError(f"A tracker needs log(metrics, step=) or add_scalar(); got a {type(tracker).__name__}.")

    def show(self, rows: Rows, step: int, *, flush: bool) -> None:
        for tracker in self._trackers:
            _send(tracker, rows, flush=flush)
        if self.progress is not None:
            groups = (group for entry in self._app_state.optimizers() for group in entry.optimizer.param_groups)
            rate = next((group["lr"] for group in groups if isinstance(group.get("lr"), float)), None)
            self.progress.show(step, {name: value for row in rows.values() for name, value in row.items()}, rate)

    def close(self) -> None:
        if self.progress is not None:
            self.progress.close()


def _send(tracker: Any, rows: Rows, *, flush: bool) -> None:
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

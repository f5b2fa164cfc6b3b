"""A training loader as Lightning's fit loop uses it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from restpoint._data import Resumable


class FitLoader:
    """Keeps a resumable loader's position in step with Lightning's fit loop.

    Lightning ends an epoch by counting, not by reading to the end. Where it cannot count, it reads one batch ahead.
    """

    def __init__(self, data: Resumable, trainer: Any, on_fetch: Callable[[], None]) -> None:
        self.data = data
        self.was_iterated = False
        self._trainer = trainer
        self._on_fetch = on_fetch
        self._read_in: int | None = None
        """Lightning's epoch when the pass in progress was last read from. A short loader makes several in one."""
        self._ended_in: int | None = None
        self._restored = False
        self._before_read_ahead: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("data"), name)

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Any]:
        self.was_iterated = True
        return _Fetches(self)

    def fetch(self) -> Any:
        self._on_fetch()
        epoch = self._trainer.fit_loop.epoch_progress.current.processed
        restored, self._restored = self._restored, False
        if restored and self._ended_in == epoch:
            raise StopIteration
        if self._read_in not in (None, epoch):
            self.data.set_epoch(self.data.epoch + 1)
        self._read_in, self._ended_in = epoch, None
        if self._trainer.num_training_batches == math.inf:
            self._before_read_ahead = self._now()
        try:
            return next(iter(self.data))
        except StopIteration:
            self._read_in, self._ended_in, self._before_read_ahead = None, epoch, None
            raise

    def position(self) -> dict[str, Any]:
        return self._before_read_ahead or self._now()

    def go_to(self, position: dict[str, Any]) -> None:
        self.data.load_state_dict(position["data"])
        self._read_in, self._ended_in, self._restored = position["read_in"], position.get("ended_in"), True
        self._before_read_ahead = None

    def _now(self) -> dict[str, Any]:
        return {"data": self.data.state_dict(), "read_in": self._read_in, "ended_in": self._ended_in}

    # These tell Lightning that the loader can resume. It would give every rank the first rank's state, so the
    # callback keeps the position instead.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _Fetches:
    def __init__(self, loader: FitLoader) -> None:
        self._loader: FitLoader | None = loader

    def __iter__(self) -> "_Fetches":
        return self

    def __next__(self) -> Any:
        if self._loader is None:  # A CombinedLoader in the mode max_size asks again after the end.
            raise StopIteration
        try:
            return self._loader.fetch()
        except StopIteration:
            self._loader = None
            raise

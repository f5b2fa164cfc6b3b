"""`Resumable`, the loader that the user iterates in place of their DataLoader."""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from restpoint._data.source import BatchSource, DataTerms, Failure, State
from restpoint._errors import MismatchError
from restpoint._log import log

_FORMAT = 1
_SHOWN = frozenset(
    {"dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "collate_fn", "num_workers", "pin_memory"}
)


Delivery = Generator[Any, None, None]


def deliver(source: BatchSource) -> Delivery:
    """Yield the rest of the epoch. The position moves as each batch is handed out."""
    for batch, mark in source.read():
        source.take(mark)
        yield batch


class Resumable:
    """A DataLoader with an exact position. `restpoint.resumable` makes one.

    It has one position, however many iterators there are, and they all follow a restore.
    """

    def __init__(self, loader: Any, source: BatchSource, deliver: Callable[[BatchSource], Delivery] = deliver) -> None:
        self._loader = loader
        self._source = source
        self._deliver = deliver
        self._reading: Delivery | None = None

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0. It goes up when iteration ends, not with the last batch."""
        return self._source.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the epoch in progress changes nothing."""
        if epoch != self.epoch:
            _check_count("epoch", epoch)
            if epoch < self.epoch:
                log.warning(
                    f"set_epoch({epoch}) takes the data back from epoch {self.epoch}. To go on where it was, "
                    "count from its own epoch: for epoch in range(data.epoch, epochs)."
                )
            stop_reading(self)
            self._source.begin(epoch)

    def __iter__(self) -> Iterator[Any]:
        """Iterate the rest of the current epoch."""
        return _Batches(self, endless=False)

    def forever(self) -> Iterator[Any]:
        """Iterate the rest of the current epoch, and then every later one."""
        return _Batches(self, endless=True)

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch."""
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name not in _SHOWN:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._loader, name)

    def state_dict(self) -> State:
        """Return the position, as plain data."""
        return {"format": _FORMAT} | copy.deepcopy(self._source.state())

    def state_at(self, epoch: int, batches: int) -> State:
        """Return the state after so many batches of an epoch, for a position that another tool counted."""
        _check_count("epoch", epoch)
        _check_count("batches", batches)
        return {"format": _FORMAT} | self._source.state_at(epoch, batches)

    def check_state(self, saved: object) -> list[str]:
        """List the reasons why `load_state_dict` would refuse this state. Changes nothing."""
        if not isinstance(saved, Mapping) or not {"format", "kind"} <= saved.keys():
            return ["what was saved is not the position of a resumable loader"]
        if saved["format"] != _FORMAT:
            return [f"the position has format {saved['format']!r}, which needs a newer restpoint"]
        if saved["kind"] != self._source.kind:
            return [f"the data was {saved['kind']} and is now {self._source.kind}"]
        if missing := self._source.state_at(0, 0).keys() - saved.keys():
            return [f"the position lacks {', '.join(sorted(missing))}"]
        if wrong := [name for name in ("seed", "epoch", "batches") if not _is_count(saved[name])]:
            return [f"the position's {name} is {saved[name]!r}" for name in wrong]
        return self._source.mismatches(saved)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. Raises MismatchError, and changes nothing, if it does not fit this loader."""
        if mismatches := self.check_state(state):
            raise MismatchError(
                f"The saved data position does not fit this loader: {'; '.join(mismatches)}. Nothing was changed. "
                "Build the loader as it was when the position was saved."
            )
        stop_reading(self)
        self._source.load(copy.deepcopy(state))

    def _next(self) -> list[Any]:
        """Return the next batch in a list. At the end of an epoch, begin the next one and return an empty list."""
        if self._reading is None:
            self._reading = self._deliver(self._source)
        try:
            batch = next(self._reading)
        except StopIteration:
            self._reading = None
            self._source.begin(self.epoch + 1)
            return []
        except BaseException:
            self._reading = None
            raise
        if isinstance(batch, Failure):
            batch.throw()
        return [batch]


def stop_reading(data: Resumable) -> None:
    """End the iteration in progress and shut down its workers. The position stays, and the next batch follows it."""
    reading, data._reading = data._reading, None
    if reading is not None:
        reading.close()


def set_terms(data: Resumable, terms: DataTerms) -> None:
    """Word a loader's messages for a framework's user, who has not called `resumable`."""
    data._source.terms = terms


class _Batches:
    """Iterates a `Resumable`. Like a DataLoader's iterator and unlike a generator, it goes on after an error."""

    def __init__(self, data: Resumable, *, endless: bool) -> None:
        self._data: Resumable | None = data
        self._endless = endless

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        if self._data is None:
            raise StopIteration
        for _ in range(2 if self._endless else 1):
            if found := self._data._next():
                return found[0]
        if self._endless:
            raise ValueError("forever() found no batch in a whole epoch. Is the dataset empty, or used up?")
        self._data = None
        raise StopIteration


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _check_count(name: str, value: object) -> None:
    if not _is_count(value):
        raise ValueError(f"{name} must be an int of 0 or more, not {value!r}")

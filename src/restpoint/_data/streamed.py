"""Reads iterable datasets. A position is restored from the dataset's `state_dict`, or by reading up to it again."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, count, islice, takewhile
from typing import Any

from torch.utils.data import DataLoader

from restpoint._data.seeds import derive, seed_globals
from restpoint._data.source import BatchSource, Reading, State
from restpoint._data.workers import Job, Workers, describe_worker, tell_epoch
from restpoint._errors import MismatchError
from restpoint._log import log


@dataclass(frozen=True)
class _Cursor:
    """How far one worker has come in an epoch."""

    batches: int = 0
    ended: bool = False
    dataset: Any = None
    iterator: Any = None

    @property
    def is_restorable(self) -> bool:
        return not self.batches or self.dataset is not None or self.iterator is not None


@dataclass(frozen=True)
class _Start:
    """A worker's first key, which tells it where to start and makes no batch."""

    seed: int
    epoch: int
    worker: int
    cursor: _Cursor
    load: bool


def _state_of(value: Any) -> Any:
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return copy.deepcopy(value.state_dict()) if stateful else None


class _Read(Job):
    """Reads one worker's stream. For the key True, it returns a list of at most one batch and the cursor after it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self._seed = 0
        self._cursor = _Cursor()
        self._iterator: Any = None
        self._just_loaded = False

    def __getitem__(self, key: _Start | bool) -> tuple[list[Any], _Cursor]:
        with self.fork_rng():
            if isinstance(key, _Start):
                self._start(key)
            elif key and not self._cursor.ended:
                return self._next(), self._cursor
        return [], self._cursor

    def _start(self, start: _Start) -> None:
        self._seed, self._cursor = derive(start.seed, start.epoch, start.worker), start.cursor
        cursor, begun = start.cursor, start.cursor.batches or start.cursor.ended
        if self.in_worker:
            describe_worker(seed=derive(start.seed, start.epoch) // 2 + start.worker)
        seed_globals(derive(start.seed, start.epoch, "dataset"))
        # A state from within this epoch must outlast set_epoch; one from before it must not.
        if begun:
            tell_epoch(self.dataset, start.epoch)
        if start.load and cursor.dataset is not None:
            self.dataset.load_state_dict(copy.deepcopy(cursor.dataset))
            self._just_loaded = cursor.ended or not cursor.batches
        if not begun:
            tell_epoch(self.dataset, start.epoch)
        if not cursor.ended:
            seed_globals(self._seed)
            self._iterator = iter(self.dataset)
            if cursor.iterator is not None:
                self._iterator.load_state_dict(copy.deepcopy(cursor.iterator))

    def _next(self) -> list[Any]:
        size, batches = self._batch_size or 1, self._cursor.batches
        seed_globals(derive(self._seed, batches))
        samples = list(islice(self._iterator, size))
        if self._just_loaded and not samples:
            # Its state was taken after an epoch's end, and it has now finished that epoch again.
            self._just_loaded = False
            seed_globals(self._seed)
            self._iterator = iter(self.dataset)
            return self._next()
        self._just_loaded = False
        ended = len(samples) < size
        made = []
        if samples and not (ended and self._drop_last):
            made.append(self.collate(samples if self._batch_size else samples[0]))
        iterator = None if self._iterator is self.dataset else _state_of(self._iterator)
        self._cursor = _Cursor(batches + len(made), ended, _state_of(self.dataset), iterator)
        return made


class StreamedSource(BatchSource):
    """The batches of an iterable dataset. The workers take turns, and each batch comes with its worker's cursor."""

    kind = "iterable"

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        super().__init__(seed)
        self._loader = loader
        self._workers = Workers(loader, _Read(loader))
        self._cursors = self._fresh()
        self._turn = 0
        self._final: list[_Cursor] | None = None
        self._loaded = False

    def _fresh(self) -> list[_Cursor]:
        return [_Cursor()] * max(1, self._loader.num_workers)

    @property
    def _needs_replay(self) -> bool:
        counted = sum(cursor.batches for cursor in self._cursors) == self.batches
        return not (counted and all(cursor.is_restorable for cursor in self._cursors))

    def read(self) -> Reading:
        if not self._needs_replay:
            yield from self._read(list(self._cursors), self._turn)
            return
        log.warning(
            f"{type(self._loader.dataset).__name__} left no state_dict, so the first {self.batches:,} batches of "
            f"epoch {self.epoch} are read again and dropped. That is exact only if it gives the same samples in the "
            "same order each time, which restpoint cannot check."
        )
        reading = self._read(self._fresh(), 0)
        if (found := sum(1 for _ in islice(reading, self.batches))) < self.batches:
            raise MismatchError(
                f"The data position is {self.batches:,} batches into epoch {self.epoch}, but the dataset now ends "
                f"after {found:,}. Bring back the data as it was, or start afresh: a Run does so for an entry "
                "that is named in its skip option."
            )
        yield from reading

    def _read(self, cursors: list[_Cursor], turn: int) -> Reading:
        load, self._loaded = self._loaded or bool(self.batches), False
        starts = [_Start(self.seed, self.epoch, worker, cursor, load) for worker, cursor in enumerate(cursors)]
        turns = takewhile(lambda _: not all(cursor.ended for cursor in cursors), count())
        keys = chain(starts, (number >= turn for number in turns))
        try:
            results: Iterator[Any] = self._workers.run(keys, derive(self.seed, self.epoch))
            for number, (made, cursor) in enumerate(results):
                cursors[number % len(cursors)] = cursor
                for batch in made:
                    yield batch, (list(cursors), (number + 1) % len(cursors))
        except BaseException:
            self._workers.shutdown()
            raise
        self._final = cursors

    def take(self, mark: tuple[list[_Cursor], int]) -> None:
        super().take(mark)
        self._cursors, self._turn = mark

    def begin(self, epoch: int) -> None:
        super().begin(epoch)
        last, self._final = self._final or self._cursors, None
        lasting = self._loader.persistent_workers or not self._loader.num_workers
        self._cursors = [_Cursor(dataset=cursor.dataset) for cursor in last] if lasting else self._fresh()
        self._turn = 0

    def _settings(self) -> State:
        loader = self._loader
        return {"num_workers": loader.num_workers, "batch_size": loader.batch_size, "drop_last": loader.drop_last}

    def state_at(self, epoch: int, batches: int) -> State:
        return super().state_at(epoch, batches) | self._settings() | {"cursors": [], "turn": 0}

    def state(self) -> State:
        cursors = self._cursors
        if not (self.batches or self._loaded or self._loader.num_workers):
            cursors = [replace(cursors[0], dataset=_state_of(self._loader.dataset))]
        return super().state() | {"cursors": [dict(vars(cursor)) for cursor in cursors], "turn": self._turn}

    def mismatches(self, saved: Mapping[str, Any]) -> list[str]:
        if saved["ranks"] != self.ranks:
            return []
        found = [
            f"{name} was {saved[name]} and is now {value}, which moves an iterable dataset's position"
            for name, value in self._settings().items()
            if saved["batches"] and saved[name] != value
        ]
        had_state = any(cursor["dataset"] is not None for cursor in saved["cursors"])
        if had_state and not hasattr(self._loader.dataset, "load_state_dict"):
            found.append(f"the dataset had a state_dict, and {type(self._loader.dataset).__name__} cannot load one")
        return found

    def load(self, saved: Mapping[str, Any]) -> None:
        self._workers.shutdown()
        self.epoch, self.batches = saved["epoch"], 0
        self._cursors, self._turn, self._final, self._loaded = self._fresh(), 0, None, True
        if saved["ranks"] != self.ranks:
            log.warning(
                f"The number of ranks went from {saved['ranks']} to {self.ranks}, and an iterable dataset's "
                f"position cannot be shared out anew. Epoch {self.epoch} starts again, which repeats "
                f"{saved['batches']:,} steps' samples."
            )
            return
        self.seed, self.batches = saved["seed"], saved["batches"]
        if saved["num_workers"] == self._loader.num_workers and saved["cursors"]:
            self._cursors, self._turn = [_Cursor(**cursor) for cursor in saved["cursors"]], saved["turn"]
        elif any(cursor["dataset"] is not None for cursor in saved["cursors"]):
            log.warning("num_workers has changed, so what the dataset kept from earlier epochs is not restored.")

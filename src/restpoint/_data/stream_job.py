"""Reads one worker's share of an iterable dataset, and says after each batch how far it has come."""

import copy
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from restpoint._data.hf_streams import is_hf_stream
from restpoint._data.pipeline import Attributes, Pipeline, own_state
from restpoint._data.sample_digest import extend_digest
from restpoint._data.seeds import derive, global_states, seed_globals
from restpoint._data.workers import Job, describe_worker, tell_epoch


@dataclass(frozen=True)
class Cursor:
    """How far one worker has come in an epoch."""

    batches: int = 0
    ended: bool = False
    dataset: Any = None
    """The dataset's own state."""
    iterator: Any = None
    """Its iterator's own state."""
    attributes: Attributes = field(default_factory=dict)
    digest: int | None = 0
    """The checksum of the epoch's samples so far, or None if that is not known."""
    first_digest: int | None = None
    """That checksum after the first batch."""
    drew: bool = False
    """Whether code that a loaded state would run again has drawn from the global RNGs in this epoch."""

    @property
    def has_begun(self) -> bool:
        return bool(self.batches) or self.ended

    @property
    def is_restorable(self) -> bool:
        return not self.batches or self.dataset is not None or self.iterator is not None


@dataclass(frozen=True)
class Start:
    """A worker's first key, which tells it where to start and makes no batch."""

    seed: int
    epoch: int
    worker: int
    cursor: Cursor
    load: bool
    rewinds: bool
    """Whether it goes back to the start of an epoch that was already under way."""


class ReadStream(Job):
    """Reads one worker's stream. For the key True, it returns a list of at most one batch and the cursor after it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.pipeline = Pipeline(self.dataset)
        self.lasts = loader.persistent_workers or not loader.num_workers
        """Whether the dataset that is read outlives an epoch, along with whatever reading has done to it."""
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self._seed = 0
        self._cursor = Cursor()
        self._iterator: Any = None
        self._is_new_worker = False
        self._has_loaded = False
        self._just_loaded = False

    def __getstate__(self) -> dict[str, Any]:
        # The pipeline may hold objects that the dataset's own pickle leaves out. A worker makes another.
        return vars(self) | {"pipeline": None, "_iterator": None}

    def enter_worker(self, worker: int) -> None:
        super().enter_worker(worker)
        self.pipeline, self._is_new_worker = Pipeline(self.dataset), True
        for stream in self.pipeline.streams:
            stream.enter_worker(sets_epoch=hasattr(self.dataset, "set_epoch"))

    def __getitem__(self, key: Start | bool) -> tuple[list[Any], Cursor]:
        with self.fork_rng():
            if isinstance(key, Start):
                self._start(key)
            elif key and not self._cursor.ended:
                return self._next(), self._cursor
        return [], self._cursor

    def _start(self, start: Start) -> None:
        self._iterator = None  # An abandoned one may have threads that still read, and would move the new position.
        self._seed, cursor = derive(start.seed, start.epoch, start.worker), start.cursor
        if self.in_worker:
            describe_worker(seed=derive(start.seed, start.epoch) // 2 + start.worker)
        seed_globals(derive(start.seed, start.epoch, "dataset"))
        if start.load or self._has_loaded:
            self._forget_loaded_states()
        # A state from within this epoch must outlast set_epoch; one from before it must not.
        if cursor.has_begun:
            tell_epoch(self.dataset, start.epoch)
            self._load(start)
        else:
            if start.rewinds or self._is_new_worker:
                self.pipeline.set_attributes(cursor.attributes)
            if is_hf_stream(self.dataset):  # It carries nothing from one pass to the next.
                cursor = replace(cursor, dataset=None)
            else:
                self._load(start)
            cursor = replace(cursor, attributes=self.pipeline.attributes())
            if cursor.dataset is None and not (self.in_worker or self.pipeline.streams):
                cursor = replace(cursor, dataset=own_state(self.dataset))
            tell_epoch(self.dataset, start.epoch)
        self._cursor, self._is_new_worker = cursor, False
        if not cursor.ended:
            self._iterate()
            if cursor.iterator is not None:
                self._iterator.load_state_dict(copy.deepcopy(cursor.iterator))

    def _load(self, start: Start) -> None:
        if start.load and start.cursor.dataset is not None:
            self.dataset.load_state_dict(copy.deepcopy(start.cursor.dataset))
            self._has_loaded, self._just_loaded = True, start.cursor.ended or not start.cursor.batches

    def _forget_loaded_states(self) -> None:
        self._has_loaded = False
        for stream in self.pipeline.streams:
            stream.forget_loaded_state()

    def _watching(self) -> AbstractContextManager[None]:
        return self.pipeline.watching() if self.lasts else nullcontext()

    def _iterate(self) -> None:
        seed_globals(self._seed)
        with self._watching():
            self._iterator = iter(self.dataset)

    def _next(self) -> list[Any]:
        size, cursor = self._batch_size or 1, self._cursor
        seed_globals(derive(self._seed, cursor.batches))
        states = global_states() if self.pipeline.runs_user_code_again and not cursor.drew else None
        with self._watching():
            samples = list(islice(self._iterator, size))
        just_loaded, self._just_loaded = self._just_loaded, False
        if just_loaded and not samples:
            # Its state was taken after an epoch's end, and it has now finished that epoch again.
            self._forget_loaded_states()
            self._iterate()
            return self._next()
        drew = cursor.drew or (states is not None and states != global_states())
        ended, digest, made = len(samples) < size, cursor.digest, []
        if samples and not (ended and self._drop_last):
            digest = extend_digest(digest, samples)
            made.append(self.collate(samples if self._batch_size else samples[0]))
        self._cursor = Cursor(
            batches=cursor.batches + len(made),
            ended=ended,
            dataset=own_state(self.dataset),
            iterator=None if self._iterator is self.dataset else own_state(self._iterator),
            attributes=self.pipeline.attributes(),
            digest=digest,
            first_digest=cursor.first_digest if cursor.batches else digest,
            drew=drew,
        )
        return made

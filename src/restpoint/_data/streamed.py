"""The position in an iterable dataset, which a resume reaches by the dataset's `state_dict` or by a replay."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, count, islice, takewhile
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from restpoint._data.pipeline import own_state
from restpoint._data.seeds import derive
from restpoint._data.source import BatchSource, Reading, State
from restpoint._data.stream_job import Cursor, ReadStream, Start
from restpoint._data.workers import Workers
from restpoint._errors import MismatchError
from restpoint._log import log

# Release 0.1.0 takes no other keys in a cursor, so the other fields are stored beside the cursors.
_RELEASED_FIELDS = ("batches", "ended", "dataset", "iterator")
_LEAST_CHECKED = 2
"""How many batches before its position a stream of the `datasets` library is loaded, if it has fewer workers."""


class _Place(NamedTuple):
    """A place in an epoch: each worker's cursor, and the worker whose turn it is."""

    cursors: list[Cursor]
    turn: int = 0

    @property
    def batches(self) -> int:
        return sum(cursor.batches for cursor in self.cursors)


class StreamedSource(BatchSource):
    """The batches of an iterable dataset. The workers take turns, and each batch comes with its worker's cursor."""

    kind = "iterable"

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        super().__init__(seed)
        self._loader = loader
        self._name = type(loader.dataset).__name__
        self._job = ReadStream(loader)
        self._workers = Workers(loader, self._job)
        self._earlier: deque[_Place] = deque(maxlen=max(_LEAST_CHECKED, loader.num_workers))
        """The places before the last few batches."""
        self._final: list[Cursor] | None = None
        self._loaded = False
        self._start_from(self._each(Cursor()))

    def _each(self, cursor: Cursor) -> list[Cursor]:
        return [cursor] * max(1, self._loader.num_workers)

    def _start_from(self, cursors: list[Cursor]) -> None:
        self.batches, self._place, self._origins = 0, _Place(cursors), list(cursors)
        self._earlier.clear()

    def read(self) -> Reading:
        yield from self._resume() if self.batches else self._read(self._place)

    def _resume(self) -> Reading:
        """Return a reading that stands at the position, which is within the epoch."""
        place = self._place
        if place.batches != self.batches or not all(cursor.is_restorable for cursor in place.cursors):
            if self.replay is not False:
                return self._replay(f"{self._name} left no state_dict")
            log.warning(
                f"{self._name} left no state_dict, and replay is False. Epoch {self.epoch} starts again, which may "
                f"repeat the samples of {self.batches:,} batches."
            )
            self._start_from(self._origins)
            self._loaded = True
            return self._read(self._place, rewinds=True)
        if self.replay:
            return self._replay("replay is True")
        if gap := self._job.pipeline.gap(drew=any(cursor.drew for cursor in place.cursors)):
            reason = f"The state_dict of {self._name} leaves out {gap}"
            if self.replay is None:
                return self._replay(reason)
            log.warning(f"{reason}, and replay is False. The rest of epoch {self.epoch} may skip or repeat samples.")
        elif self.replay is None and self._job.pipeline.streams and self._earlier:
            return self._load_checked()
        return self._read(place)

    def _load_checked(self) -> Reading:
        """Load a state from a few batches back, and trust it only if those batches come out as they did."""
        earlier = self._earlier[0]
        self._earlier.clear()
        reading = self._read(earlier)
        try:
            reached = self._advance(reading, earlier, self.batches)
        except LookupError as error:  # The library fails so on a state whose form it does not expect.
            return self._replay(f"{self._name} cannot load its state_dict ({error!r})", may_give_up=True)
        if reached.batches == self.batches and not self._differs(reached, "digest"):
            return reading
        reading.close()
        return self._replay(f"The state_dict of {self._name} does not bring back its last batches", may_give_up=True)

    def _replay(self, reason: str, *, may_give_up: bool = False) -> Reading:
        """Read the epoch again up to the position. With `may_give_up`, not if its first batches have changed."""
        log.info(
            f"{reason}, so the first {self.batches:,} batches of epoch {self.epoch} are read again and dropped. That "
            f"takes as long as loading them did. To do without it, and without an exact resume, "
            f"{self.terms.without_replay}."
        )
        self._earlier.clear()
        started, reached = time.monotonic(), _Place(list(self._origins))
        reading = self._read(reached, rewinds=True)
        reached = self._advance(reading, reached, min(self.batches, len(self._origins)))
        if may_give_up and self._differs(reached, "first_digest"):
            reading.close()
            self._earlier.clear()
            self._warn_of_other_samples("It goes on from its state_dict instead")
            return self._read(self._place)
        reached = self._advance(reading, reached, self.batches)
        if reached.batches < self.batches:
            raise MismatchError(
                f"The data position is {self.batches:,} batches into epoch {self.epoch}, but the dataset now ends "
                f"after {reached.batches:,}. Bring back the data as it was, or {self.terms.without_replay}."
            )
        if self._differs(reached, "digest"):
            self._warn_of_other_samples("It goes on after the same number of batches")
        elif any(cursor.digest is None for cursor in (*reached.cursors, *self._place.cursors)):
            log.warning(
                f"The resume is exact only if {self._name} gave the same {self.batches:,} batches as before, which "
                "restpoint cannot check: the position has no checksum of their samples."
            )
        else:
            log.info(f"Reading them took {time.monotonic() - started:,.1f} s, and their checksum is as it was.")
        self._place = reached
        return reading

    def _advance(self, reading: Reading, place: _Place, batches: int) -> _Place:
        """Drop batches until a reading that is at `place` has given so many in all, or has ended. Return its place."""
        for _, mark in islice(reading, batches - place.batches):
            self._earlier.append(place)
            place = mark
        return place

    def _differs(self, reached: _Place, field: str) -> bool:
        """Tell whether a worker's checksum is known both here and at the position, and is not the same."""
        pairs = zip(reached.cursors, self._place.cursors, strict=True)
        digests = [(getattr(ours, field), getattr(saved, field)) for ours, saved in pairs]
        return any(None not in pair and pair[0] != pair[1] for pair in digests)

    def _warn_of_other_samples(self, outcome: str) -> None:
        log.warning(
            f"{self._name} gave other samples than before when epoch {self.epoch} was read again, so this resume is "
            f"not exact. {outcome}. Either the data has changed, or it is shuffled or augmented without a fixed seed."
        )

    def _read(self, place: _Place, *, rewinds: bool = False) -> Reading:
        load, self._loaded = self._loaded or bool(self.batches), False
        cursors, size = list(place.cursors), len(place.cursors)
        starts = [Start(self.seed, self.epoch, worker, cursor, load, rewinds) for worker, cursor in enumerate(cursors)]
        turns = takewhile(lambda _: not all(cursor.ended for cursor in cursors), count())
        keys = chain(starts, (number >= place.turn for number in turns))
        self._final = None
        try:
            results: Iterator[Any] = self._workers.run(keys, derive(self.seed, self.epoch))
            for number, (made, cursor) in enumerate(results):
                cursors[number % size] = cursor
                if not cursor.has_begun:
                    self._origins[number % size] = cursor
                    if not self.batches:
                        self._place = _Place(list(self._origins))
                for batch in made:
                    yield batch, _Place(list(cursors), (number + 1) % size)
        except BaseException:
            self._workers.shutdown()
            raise
        self._final = cursors

    def take(self, mark: _Place) -> None:
        super().take(mark)
        self._earlier.append(self._place)
        self._place = mark

    def begin(self, epoch: int) -> None:
        super().begin(epoch)
        last, self._final = self._final or self._place.cursors, None
        carried = [Cursor(dataset=cursor.dataset, attributes=cursor.attributes) for cursor in last]
        self._start_from(carried if self._job.lasts else self._each(Cursor()))
        if self._loaded:
            self._restore_attributes()

    def _restore_attributes(self) -> None:
        """At an epoch's start, set the dataset's counters and generators now, before the user's loop can set them."""
        if not (self.batches or self._loader.num_workers):
            self._job.pipeline.set_attributes(self._place.cursors[0].attributes)

    def _settings(self) -> State:
        loader = self._loader
        return {"num_workers": loader.num_workers, "batch_size": loader.batch_size, "drop_last": loader.drop_last}

    def state_at(self, epoch: int, batches: int) -> State:
        return super().state_at(epoch, batches) | self._settings() | {"cursors": [], "turn": 0}

    def state(self) -> State:
        cursors = self._place.cursors
        if not (self.batches or self._loaded or self._loader.num_workers):
            attributes = self._job.pipeline.attributes()
            cursors = [replace(cursors[0], dataset=own_state(self._loader.dataset), attributes=attributes)]
        fields = [vars(cursor) for cursor in cursors]
        state = super().state() | {
            "cursors": [{name: held[name] for name in _RELEASED_FIELDS} for held in fields],
            "turn": self._place.turn,
            "notes": [{name: held[name] for name in held if name not in _RELEASED_FIELDS} for held in fields],
            "origins": [dict(vars(cursor)) for cursor in self._origins] if self.batches else None,
        }
        if self._earlier and self._job.pipeline.streams:
            earlier = self._earlier[0]
            state["earlier"] = {"cursors": [dict(vars(cursor)) for cursor in earlier.cursors], "turn": earlier.turn}
        return state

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
        self.epoch, self._final, self._loaded = saved["epoch"], None, True
        self._start_from(self._each(Cursor(attributes=self._attributes_after(self.epoch))))
        if saved["ranks"] != self.ranks:
            log.warning(
                f"The number of ranks went from {saved['ranks']} to {self.ranks}, and an iterable dataset's "
                f"position cannot be shared out anew. Epoch {self.epoch} starts again, which repeats "
                f"{saved['batches']:,} steps' samples."
            )
        else:
            self.seed, self.batches = saved["seed"], saved["batches"]
            self._load_places(saved)
        self._restore_attributes()

    def _load_places(self, saved: Mapping[str, Any]) -> None:
        # What a position leaves out if release 0.1.0 or another tool wrote it.
        unknown: State = {"digest": None, "attributes": self._attributes_after(self.epoch + 1)} if self.batches else {}
        self._place = _Place([replace(origin, **unknown) for origin in self._origins])
        if saved["num_workers"] == self._loader.num_workers and saved["cursors"]:
            notes = saved.get("notes") or [{}] * len(saved["cursors"])
            rows = zip(self._place.cursors, saved["cursors"], notes, strict=True)
            self._place = _Place([replace(blank, **cursor, **more) for blank, cursor, more in rows], saved["turn"])
            if origins := saved.get("origins"):
                self._origins = [Cursor(**cursor) for cursor in origins]
            if earlier := saved.get("earlier"):
                self._earlier.append(_Place([Cursor(**cursor) for cursor in earlier["cursors"]], earlier["turn"]))
        elif any(cursor["dataset"] is not None for cursor in saved["cursors"]):
            log.warning("num_workers has changed, so what the dataset kept from earlier epochs is not restored.")

    def _attributes_after(self, passes: int) -> State:
        return self._job.pipeline.attributes_after(passes) if self._job.lasts else {}

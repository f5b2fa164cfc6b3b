"""The order of one epoch's indices. A position in it is restored by drawing them again, which loads no sample."""

from array import array
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import torch
import xxhash
from torch.utils.data import BatchSampler

from restpoint._data.samplers import Samplers, same
from restpoint._data.seeds import ForkedRng, derive, seed_globals, seeded_generator
from restpoint._data.source import State
from restpoint._data.workers import tell_epoch
from restpoint._log import log

_END = object()


def packed(indices: Any) -> bytes:
    """Pack a batch of indices into bytes that identify it. Keys that are neither integers nor text are left out."""
    keys = indices.tolist() if hasattr(indices, "tolist") else indices
    keys = keys if isinstance(keys, list | tuple) else [keys]
    try:
        return array("q", keys).tobytes()
    except (TypeError, OverflowError):
        return ascii([key for key in keys if isinstance(key, str)]).encode()


class Order:
    """Draws one epoch's batches of indices from the samplers.

    Nothing is drawn before it is asked for, so the user may still set the sampler up at the top of an epoch.
    """

    def __init__(self, samplers: Samplers, seed: int, epoch: int, rest: State | None = None) -> None:
        self._samplers = samplers
        self._epoch = epoch
        self._seed = self.seed_of(seed, epoch)
        self.rest = rest
        """If the epoch began in another layout, this is the recipe of its order and how much of that was used."""
        self._forked_rng = ForkedRng()
        self._iterator: Iterator[Any] | None = None
        self._waiting: deque[Any] = deque()
        self._taken = self._draws = self._digest = 0
        self._ended = False
        self._start: list[State] | None = None
        self._saved: State | None = None
        self._just_loaded = False

    @staticmethod
    def seed_of(seed: int, epoch: int) -> int:
        return derive(seed, epoch, "order")

    def upcoming(self) -> Iterator[tuple[int, Any]]:
        """Yield the batches that are not yet taken, with their numbers."""
        self.catch_up()
        for number in count(self._taken):
            if number - self._taken == len(self._waiting) and not self._ended:
                if self._samplers.are_stock and self._draws:
                    self._draw()
                else:
                    with self._forked_rng:
                        self._draw()
            if number - self._taken == len(self._waiting):
                return
            yield number, self._waiting[number - self._taken]

    def take(self) -> None:
        """Move the position past the next batch."""
        self._digest = xxhash.xxh3_64_intdigest(packed(self._waiting.popleft()), self._digest) >> 1
        self._taken += 1

    def state(self) -> State:
        if self._saved is not None:
            return self._saved
        now = self._samplers.state()
        return {"draws": self._draws, "digest": self._digest, "start": self._start, "now": now}

    def load(self, taken: int, saved: Mapping[str, Any]) -> None:
        """Go to the position after `taken` batches. `saved` is empty for a position that another tool counted."""
        if taken or saved.get("draws"):
            self._taken, self._saved = taken, dict(saved)
        elif saved.get("now"):
            self._samplers.load(saved["now"])
            self._just_loaded = True

    def catch_up(self) -> None:
        """Draw again what had been drawn before a loaded position, and warn if the order is not the same."""
        if self._saved is None:
            return
        saved, taken, self._saved, self._taken = self._saved, self._taken, None, 0
        if saved.get("start"):
            self._samplers.load(saved["start"])
            self._just_loaded = True
        with self._forked_rng:
            while self._draws < max(taken, saved.get("draws", 0)) and not self._ended:
                self._draw()
                if self._waiting and self._taken < taken:
                    self.take()
        if saved.get("digest", self._digest) != self._digest:
            log.warning(
                f"The sampler does not give the order that it gave before the checkpoint, so the rest of epoch "
                f"{self._epoch} may repeat or skip samples. Its order must follow from its seed, set_epoch, the "
                "global RNGs, its own generators or its state_dict."
            )
        # As many draws were made as before the save, so any difference left is one that training made.
        if saved.get("now") and not same(self._samplers.state(), saved["now"]):
            self._samplers.load(saved["now"])

    def _draw(self) -> None:
        if not (self._samplers.are_stock and self._draws):
            seed_globals(derive(self._seed, self._draws))
        if self._iterator is not None:
            indices = next(self._iterator, _END)
        else:
            self._start = self._samplers.state()
            indices = self._draw_first()
            if indices is _END and self._just_loaded:
                # Its state was taken after an epoch's end, and it has now finished that epoch again.
                indices = self._draw_first()
        self._draws += 1
        if indices is _END:
            self._ended = True
        else:
            # A sampler may fill one list again and again.
            self._waiting.append(indices.copy() if type(indices) is list else indices)

    def _draw_first(self) -> Any:
        for link in self._samplers.chain:
            tell_epoch(link, self._epoch)
        # torch's samplers pick up their generator for the first index, so theirs can be put back after it.
        theirs = [(link, link.generator) for link in self._samplers.drawing]
        for link, _ in theirs:
            link.generator = seeded_generator(self._seed)
        try:
            self._iterator = iter(self._samplers.top if self.rest is None else self._share(self.rest))
            return next(self._iterator, _END)
        finally:
            for link, generator in theirs:
                link.generator = generator

    def _share(self, rest: State) -> Any:
        """Return this rank's batches of what is left of an order."""
        samplers, recipe = self._samplers, rest["recipe"]
        layout = samplers.layout()
        assert layout is not None
        if isinstance(recipe, int):
            order = torch.randperm(layout.length, generator=seeded_generator(recipe)).tolist()
        else:
            order = list(range(layout.length) if recipe == "sorted" else samplers.sampler)
        left = order[rest["used"] :]
        if samplers.trims:
            del left[len(left) - len(left) % layout.replicas :]
        left += [order[index % len(order)] for index in range(-len(left) % layout.replicas)]
        mine = left[samplers.rank :: layout.replicas]
        return BatchSampler(mine, layout.batch_size, layout.drop_last) if samplers.batcher else mine

"""The interface that a `Resumable` reads its batches from. Each kind of dataset has its own kind of source."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch.distributed as dist
from torch._utils import ExceptionWrapper

State = dict[str, Any]
Reading = Generator[tuple[Any, Any], None, None]


def length_of(value: Any) -> int | None:
    """Return `len(value)`, or None if it has no length."""
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


@dataclass
class Failure:
    """Stands in for a batch that the dataset could not make."""

    error: Exception | ExceptionWrapper

    def throw(self) -> NoReturn:
        if isinstance(self.error, ExceptionWrapper):
            self.error.reraise()
        assert isinstance(self.error, Exception)
        raise self.error


@dataclass(frozen=True)
class DataTerms:
    """The phrases of a loader's messages that depend on its caller. The defaults are those of `resumable`."""

    without_replay: str = "pass replay=False to restpoint.resumable"
    """How to resume an iterable dataset without reading its epoch again."""


class BatchSource(ABC):
    """Makes batches and keeps a position. Reading runs ahead of training, so only `take` moves the position."""

    kind: str

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.epoch = 0
        self.batches = 0
        """The number of this epoch's batches that were taken."""
        self.read_by_one_rank = False
        """Whether one rank reads for all, so that the position does not depend on the number of ranks."""
        self.replay: bool | None = None
        """The user's choice of how to resume an iterable dataset. See `resumable`."""
        self.terms = DataTerms()

    @property
    def ranks(self) -> int:
        distributed = dist.is_available() and dist.is_initialized()
        return dist.get_world_size() if distributed and not self.read_by_one_rank else 1

    def reseed(self, seed: int) -> None:
        """Replace the seed. Call this before the first read."""
        self.seed = seed
        self.begin(self.epoch)

    @abstractmethod
    def read(self) -> Reading:
        """Yield each remaining batch of the epoch, with a mark to give to `take`."""

    def take(self, mark: Any) -> None:
        """Move the position past a batch that training has received."""
        self.batches += 1

    def begin(self, epoch: int) -> None:
        """Go to the start of an epoch."""
        self.epoch, self.batches = epoch, 0

    def state_at(self, epoch: int, batches: int) -> State:
        return {"kind": self.kind, "seed": self.seed, "epoch": epoch, "batches": batches, "ranks": self.ranks}

    def state(self) -> State:
        return self.state_at(self.epoch, self.batches)

    @abstractmethod
    def mismatches(self, saved: Mapping[str, Any]) -> list[str]:
        """List the ways in which a saved state of this kind does not fit the loader."""

    @abstractmethod
    def load(self, saved: Mapping[str, Any]) -> None:
        """Go to a saved position that has no mismatches."""

"""What a `Resumable` reads from: one kind of source for each kind of dataset."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch.distributed as dist
from torch._utils import ExceptionWrapper

State = dict[str, Any]
Reading = Generator[tuple[Any, Any], None, None]


def length_of(value: Any) -> int | None:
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


class BatchSource(ABC):
    """Reading runs ahead of training, so only `take` moves the position."""

    kind: str

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.epoch = 0
        self.batches = 0
        """How many of this epoch's were taken."""
        self.read_by_one_rank = False
        """Then the position is the same whatever the number of ranks."""

    @property
    def ranks(self) -> int:
        distributed = dist.is_available() and dist.is_initialized()
        return dist.get_world_size() if distributed and not self.read_by_one_rank else 1

    def reseed(self, seed: int) -> None:
        """Before the first read."""
        self.seed = seed
        self.begin(self.epoch)

    @abstractmethod
    def read(self) -> Reading:
        """The rest of the epoch: each batch, with a mark to give to `take`."""

    def take(self, mark: Any) -> None:
        self.batches += 1

    def begin(self, epoch: int) -> None:
        self.epoch, self.batches = epoch, 0

    def state_at(self, epoch: int, batches: int) -> State:
        return {"kind": self.kind, "seed": self.seed, "epoch": epoch, "batches": batches, "ranks": self.ranks}

    def state(self) -> State:
        return self.state_at(self.epoch, self.batches)

    @abstractmethod
    def mismatches(self, saved: Mapping[str, Any]) -> list[str]:
        """For a state of this kind."""

    @abstractmethod
    def load(self, saved: Mapping[str, Any]) -> None:
        """For a state without mismatches."""

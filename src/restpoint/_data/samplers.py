"""Inspects a loader's samplers: how they divide an epoch among ranks, and what state they keep between epochs."""

import copy
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from restpoint._data.source import length_of
from restpoint._torch.rng import GENERATORS, get_rng_state, set_rng_state
from restpoint._torch.wrappers import is_instance

_DRAWING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def _iterates_as(sampler: object, *classes: type) -> bool:
    return any(getattr(type(sampler), "__iter__", None) is vars(known)["__iter__"] for known in classes)


def _is_batcher(sampler: object) -> bool:
    return _iterates_as(sampler, BatchSampler) or is_instance(sampler, "torchdata", "BatchSampler", exact=True)


def _is_batch_sharder(sampler: object) -> bool:
    return is_instance(sampler, "accelerate", "BatchSamplerShard", exact=True)


def _is_distributed(sampler: object) -> bool:
    return _iterates_as(sampler, DistributedSampler) or is_instance(
        sampler, "torchdata", "StatefulDistributedSampler", exact=True
    )


@dataclass(frozen=True)
class RankLayout:
    """How ranks divide one shared order: each step takes its next `replicas * batch_size` indices."""

    length: int
    replicas: int
    batch_size: int
    drop_last: bool


class Samplers:
    """The sampler that a loader iterates, and those that it wraps."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.chain: list[Any] = []
        link: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        while link is not None and not any(link is known for known in self.chain):
            self.chain.append(link)
            inner = getattr(link, "batch_sampler", None)
            link = getattr(link, "sampler", None) if inner is None else inner
        self.top = self.chain[0]
        rest = list(self.chain)
        self._sharder = rest.pop(0) if _is_batch_sharder(rest[0]) else None
        self.batcher = rest.pop(0) if _is_batcher(rest[0]) else None
        self.sampler = rest[0]
        self._custom = [link for link in self.chain if not self._is_stock(link)]
        self._first_counters = [_counters(link) for link in self._custom]

    @staticmethod
    def _is_stock(link: object) -> bool:
        plain = _iterates_as(link, SequentialSampler, *_DRAWING) or isinstance(link, list | tuple | range)
        return plain or _is_batcher(link) or _is_batch_sharder(link) or _is_distributed(link)

    @property
    def are_stock(self) -> bool:
        """Whether all are library samplers, which draw random numbers only at an epoch's start and keep no state."""
        return not self._custom

    @property
    def drawing(self) -> list[Any]:
        """The samplers of torch's own that take a `generator`."""
        return [link for link in self.chain if _iterates_as(link, *_DRAWING)]

    @property
    def rank(self) -> int:
        """The data-parallel rank. The ranks of one tensor-parallel group get the same data, and have the same one."""
        return self._number("process_index", "rank", default=0)

    @property
    def replicas(self) -> int:
        return self._number("num_processes", "num_replicas", "world_size", default=1)

    def _number(self, *names: str, default: int) -> int:
        values = (getattr(link, name, None) for link in self.chain for name in names)
        return next((value for value in values if isinstance(value, int)), default)

    @property
    def trims(self) -> bool:
        """Whether indices that do not divide evenly among the ranks are dropped, rather than padded."""
        return _is_distributed(self.sampler) and bool(self.sampler.drop_last)

    def layout(self) -> RankLayout | None:
        """Describe how the ranks divide an epoch. Return None if a custom sampler makes the batches or the shares."""
        distributed = _is_distributed(self.sampler)
        length = length_of(self.sampler.dataset if distributed else self.sampler)
        if length is None or (self.batcher is None and (self._sharder or not self._is_stock(self.sampler))):
            return None
        size, drop_last = (self.batcher.batch_size, self.batcher.drop_last) if self.batcher else (1, False)
        if self._sharder is None:
            return RankLayout(length, self.replicas, size, drop_last) if distributed or self.replicas == 1 else None
        if distributed:
            return None
        return RankLayout(
            length, self.replicas, size // self.replicas if self._sharder.split_batches else size, drop_last
        )

    def recipe(self, epoch: int, seed: int) -> int | str:
        """Tell how to make the shared order again: from the seed of a permutation, "sorted", or by the "sampler"."""
        sampler = self.sampler
        if _is_distributed(sampler):
            return int(sampler.seed) + epoch if sampler.shuffle else "sorted"
        if _iterates_as(sampler, SequentialSampler):
            return "sorted"
        permutes = _iterates_as(sampler, RandomSampler) and not sampler.replacement
        return seed if permutes and len(sampler) == len(sampler.data_source) else "sampler"

    def state(self) -> list[dict[str, Any]]:
        """Return each custom sampler's `state_dict`, or else its generators and the counters that have changed."""
        states = []
        for link, first in zip(self._custom, self._first_counters, strict=True):
            if _is_stateful(link):
                states.append({"own": copy.deepcopy(link.state_dict())})
            elif is_instance(link, "accelerate", "SeedableRandomSampler", exact=True):
                # It seeds its generator from this and the epoch, and took this from the process.
                states.append({"counters": {"initial_seed": link.initial_seed}, "rngs": {}})
            else:
                counters = {name: value for name, value in _counters(link).items() if first.get(name) != value}
                states.append({"counters": counters, "rngs": {name: get_rng_state(rng) for name, rng in _rngs(link)}})
        return states

    def load(self, states: list[dict[str, Any]]) -> None:
        """Put the custom samplers into the states that `state` returned."""
        for link, first, state in zip(self._custom, self._first_counters, states, strict=True):
            if "own" in state:
                link.load_state_dict(copy.deepcopy(state["own"]))
                continue
            for name, value in (first | state["counters"]).items():
                setattr(link, name, value)
            for name, rng in _rngs(link):
                if name in state["rngs"]:
                    set_rng_state(rng, state["rngs"][name])

    def names(self) -> list[str]:
        """Return the names of the custom samplers, which tell whether a state is theirs."""
        return [type(link).__name__ + (" with state_dict" if _is_stateful(link) else "") for link in self._custom]


def _is_stateful(link: object) -> bool:
    return hasattr(link, "state_dict") and hasattr(link, "load_state_dict")


def _counters(link: object) -> dict[str, int]:
    return {name: value for name, value in getattr(link, "__dict__", {}).items() if type(value) is int}


def _rngs(link: object) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(link, "__dict__", {}).items():
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            yield name, value


def same(one: Any, other: Any) -> bool:
    """Compare two states, which may hold tensors and arrays."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(value, other[key]) for key, value in one.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return torch.equal(one.cpu(), other.cpu())
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    return type(one) is type(other) and bool(one == other)

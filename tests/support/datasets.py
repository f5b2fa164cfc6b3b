"""Datasets and samplers for the tests of `resumable`. Spawned workers import them."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import restpoint


def noise():
    return [torch.rand(()).item(), np.random.standard_normal(), random.random()]


class Noisy(Dataset):
    """A sample is its index, and a draw from each global RNG."""

    def __init__(self, length=22):
        self.length = length
        self.loaded = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index, *noise()], dtype=torch.float64)


class Stream(IterableDataset):
    """The first worker has fewer samples than the others."""

    def __init__(self, length=9):
        self.length = length
        self.epoch = 0
        self.loaded = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def share(self):
        worker = info.id if (info := get_worker_info()) else 0
        return range(100 * worker, 100 * worker + self.length + 7 * worker)

    def sample(self, index):
        self.loaded += 1
        return torch.tensor([index, self.epoch, *noise()], dtype=torch.float64)

    def __iter__(self):
        return map(self.sample, self.share())


class Rewinding(Stream):
    """Goes back to its start when it ends, and counts its passes."""

    at = passes = 0

    def __iter__(self):
        for index in self.share()[self.at :]:
            self.at += 1
            yield self.sample(index + 1000 * self.passes)
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        self.at, self.passes = state["at"], state["passes"]


class StartsWhereLoaded(Stream):
    """Stays at its end, and starts from a loaded state once."""

    at = start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for index in self.share()[self.at :]:
            self.at += 1
            yield self.sample(index)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class _Cursor:
    def __init__(self, stream):
        self.stream, self.at = stream, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.stream.share()):
            raise StopIteration
        self.at += 1
        return self.stream.sample(self.stream.share()[self.at - 1])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class StatefulIterator(Stream):
    def __iter__(self):
        return _Cursor(self)


def wrapped(dataset, seed=0, replay=None, **options):
    torch.manual_seed(seed)
    return restpoint.resumable(DataLoader(dataset, **options), replay=replay)


def trace(data, epochs):
    """What a loop over epochs meets, and the state after each of those events."""
    events, states = [], []
    for epoch in range(data.epoch, epochs):
        for batch in data:
            events.append(batch.tolist())
            states.append(data.state_dict())
        events.append(f"end of {epoch}")
        states.append(data.state_dict())
    return events, states


def assert_exact(make, epochs=3, stride=1):
    """`make(seed)` builds the loader. The resumed one has another seed, so all must come from the state."""
    data = make(0)
    first = data.state_dict()
    events, states = trace(data, epochs)
    assert len(events) > 2 * epochs
    for done, state in list(enumerate([first, *states]))[::stride]:
        resumed = make(1)
        resumed.load_state_dict(state)
        again = make(2)
        again.load_state_dict(resumed.state_dict())
        assert trace(again, epochs)[0] == events[done:], f"after {done} events"


def as_released(state):
    """Cut the position in an iterable dataset down to what release 0.1.0 stored."""
    return {key: value for key, value in state.items() if key not in ("notes", "origins", "earlier")}


def numbers(samples):
    return torch.tensor([float(sample["n"]) for sample in samples], dtype=torch.float64)


def indices(batches):
    return [int(index) for batch in batches for index in batch[:, 0]]


class Prioritised:
    """Training changes the weights; the next epoch's order uses them."""

    def __init__(self):
        self.weights = torch.ones(22)

    def __iter__(self):
        return iter(torch.multinomial(self.weights, 12).tolist())

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]

"""From every position, a new loader goes on as the unbroken one did."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from support.datasets import Noisy, Rewinding, StartsWhereLoaded, StatefulIterator, Stream, assert_exact, trace, wrapped

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Custom:
    def __len__(self):
        return 10


class DrawsAsItGoes(Custom):
    def __iter__(self):
        for _ in range(10):
            yield (random.randrange(22) + np.random.randint(22) + int(torch.randint(22, ()))) % 22


class OwnGenerators(Custom):
    def __init__(self):
        self.python, self.numpy, self.legacy = random.Random(), np.random.default_rng(), np.random.RandomState()
        self.torch = torch.Generator()
        self.torch.seed()

    def __iter__(self):
        for _ in range(10):
            drawn = self.python.randrange(22) + self.numpy.integers(22) + self.legacy.randint(22)
            yield (drawn + int(torch.randint(22, (), generator=self.torch))) % 22


class CountsItsEpochs(Custom):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(22), 10))


class StaysAtItsEnd(Custom):
    at = start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 10:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class ShufflesInPlace(Custom):
    def __init__(self):
        self.order = list(range(10))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


class RefillsOneList:
    def __iter__(self):
        batch = []
        for size in (1, 3, 2, 4):
            batch[:] = random.sample(range(22), size)
            yield batch


def own_generator():
    generator = torch.Generator()
    generator.seed()
    return generator


SAMPLERS = {
    "sorted": lambda: {"batch_size": 5},
    "shuffle": lambda: {"batch_size": 5, "shuffle": True},
    "drop_last": lambda: {"batch_size": 5, "shuffle": True, "drop_last": True},
    "unbatched": lambda: {"batch_size": None, "sampler": RandomSampler(range(4))},
    "generator": lambda: {"batch_size": 5, "shuffle": True, "generator": own_generator()},
    "replacement": lambda: {"batch_size": 20, "sampler": RandomSampler(range(22), True, 70, own_generator())},
    "weighted": lambda: {"batch_size": 4, "sampler": WeightedRandomSampler(range(1, 23), 12)},
    "subset": lambda: {"batch_size": 2, "sampler": SubsetRandomSampler([1, 5, 9, 12, 20])},
    "distributed": lambda: {"batch_size": 4, "sampler": DistributedSampler(range(22), 2, 1)},
    "batch": lambda: {"batch_sampler": BatchSampler(RandomSampler(range(22)), 6, False)},
    "list": lambda: {"batch_sampler": [[3, 1], [2], [7, 8, 9]]},
    "draws as it goes": lambda: {"batch_size": 4, "sampler": DrawsAsItGoes()},
    "own generators": lambda: {"batch_size": 4, "sampler": OwnGenerators()},
    "counts its epochs": lambda: {"batch_size": 4, "sampler": CountsItsEpochs()},
    "stays at its end": lambda: {"batch_size": 4, "sampler": StaysAtItsEnd()},
    "shuffles in place": lambda: {"batch_size": 4, "sampler": ShufflesInPlace()},
    "refills one list": lambda: {"batch_sampler": RefillsOneList()},
}
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler(sampler, said):
    assert_exact(lambda seed: wrapped(Noisy(), seed, **SAMPLERS[sampler]()))
    assert not said()


@pytest.mark.parametrize("workers", ["workers", "persistent"])
@pytest.mark.parametrize("sampler", ["shuffle", "own generators", "stays at its end"])
def test_with_workers_reading_ahead(sampler, workers, said):
    assert_exact(lambda seed: wrapped(Noisy(), seed, **SAMPLERS[sampler](), **WORKERS[workers]), 2, stride=2)
    assert not said()


@pytest.mark.parametrize("sampler", sorted(SAMPLERS.keys() - {"generator", "replacement", "own generators"}))
def test_batches_do_not_depend_on_the_workers(sampler):
    alone, helped = (wrapped(Noisy(), **SAMPLERS[sampler](), **WORKERS[name]) for name in ("no workers", "persistent"))
    assert trace(alone, 2)[0] == trace(helped, 2)[0]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("dataset", [Stream, Rewinding, StartsWhereLoaded, StatefulIterator])
def test_iterable_datasets(dataset, workers, said):
    stride = 1 if workers == "no workers" or dataset is Rewinding else 3
    assert_exact(lambda seed: wrapped(dataset(), seed, batch_size=4, **WORKERS[workers]), 2, stride)
    assert ("their checksum is as it was" in said()) == (dataset is Stream)
    assert "not exact" not in said()


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 3}, {"batch_size": 4, "drop_last": True}])
@pytest.mark.parametrize("dataset", [Stream, Rewinding, StartsWhereLoaded])
def test_iterable_datasets_in_other_batches(dataset, options):
    assert_exact(lambda seed: wrapped(dataset(), seed, **options))


def test_spawned_workers():
    events, states = trace(wrapped(Noisy(), batch_size=5, shuffle=True), 2)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    resumed = wrapped(Noisy(), 1, batch_size=5, shuffle=True, **options)
    resumed.load_state_dict(states[2])
    assert trace(resumed, 2)[0] == events[3:]

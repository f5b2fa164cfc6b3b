"""How `resumable` behaves as a loader, apart from resuming at every position."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import restpoint
from support.datasets import Noisy, Prioritised, Rewinding, Stream, indices, noise, trace, wrapped


def seed_all():
    torch.manual_seed(7)
    random.seed(7)
    np.random.seed(7)


def test_each_epoch_has_every_sample_once_in_a_new_order_with_new_augmentation():
    data = wrapped(Noisy(), batch_size=5, shuffle=True)
    first, second = list(data), list(data)
    assert len(data) == len(first) == 5
    assert data.epoch == 2
    assert sorted(indices(first)) == sorted(indices(second)) == list(range(22))
    assert indices(first) != indices(second)
    draws = torch.cat(first + second)[:, 1:]
    assert len(draws.unique()) == draws.numel()


def test_the_seed_follows_manual_seed_or_the_loaders_generator():
    def first(seed, **options):
        return next(iter(wrapped(Noisy(), seed, batch_size=8, shuffle=True, **options))).tolist()

    assert first(1) == first(1) != first(2)
    own = [first(seed, generator=torch.Generator().manual_seed(own)) for seed, own in ((1, 5), (2, 5), (2, 6))]
    assert own[0] == own[1] != own[2]


def test_two_loaders_of_one_size_are_shuffled_apart():
    one, other = (restpoint.resumable(DataLoader(Noisy(), batch_size=5, shuffle=True)) for _ in range(2))
    assert indices(one) != indices(other)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Noisy, Rewinding])
def test_loading_saving_and_restoring_leave_the_global_rngs_alone(dataset, workers):
    data = wrapped(dataset(), batch_size=4, shuffle=dataset is Noisy, num_workers=workers)
    seed_all()
    expected = [noise() for _ in range(9)]
    seed_all()
    drawn, batches = [], data.forever()
    for step in range(9):
        next(batches)
        drawn.append(noise())  # One normal a step, so NumPy has a spare one at every other batch.
        if step == 4:
            data.load_state_dict(data.state_dict())
    assert drawn == expected


def test_skipped_samples_are_not_loaded():
    dataset = Noisy()
    data = wrapped(dataset, batch_size=5, shuffle=True)
    data.load_state_dict(data.state_at(3, 4))
    assert indices(data) == dataset.loaded
    assert len(dataset.loaded) == 2


def test_a_stream_with_a_state_dict_is_not_read_again():
    _, states = trace(wrapped(Rewinding(), batch_size=4), 1)
    dataset = Rewinding()
    data = wrapped(dataset, batch_size=4)
    data.load_state_dict(states[1])
    assert indices(data) == [8]
    assert dataset.loaded == 1


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
@pytest.mark.parametrize("dataset", [Noisy, Stream, Rewinding])
def test_the_samples_and_their_order_are_the_bare_loaders(dataset, options):
    bare = [batch[:, 0].tolist() for batch in DataLoader(dataset(), batch_size=4, **options)]
    assert [batch[:, 0].tolist() for batch in wrapped(dataset(), batch_size=4, **options)] == bare


@pytest.mark.parametrize("dataset", [Noisy, Stream, Rewinding])
def test_state_at_is_the_position_that_was_counted(dataset):
    events, _ = trace(wrapped(dataset(), batch_size=4, num_workers=2), 1)
    data = wrapped(dataset(), batch_size=4, num_workers=2)
    data.load_state_dict(data.state_at(0, 3))
    assert trace(data, 1)[0] == events[3:]


def test_ranks_augment_differently_unless_they_get_the_same_samples():
    def draws(sampler):
        return torch.cat(list(wrapped(Noisy(), batch_size=4, sampler=sampler)))[:, 1:]

    first, twin, second = (draws(DistributedSampler(range(22), 2, rank)) for rank in (0, 0, 1))
    assert torch.equal(first, twin)
    assert not torch.isin(first, second).any()
    assert not torch.isin(draws(range(0, 22, 2)), draws(range(1, 22, 2))).any()


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_iterators_made_before_a_restore_follow_it(options):
    events, states = trace(wrapped(Noisy(), batch_size=5, shuffle=True), 2)
    data = wrapped(Noisy(), 1, batch_size=5, shuffle=True, **options)
    untouched, used = iter(data), data.forever()
    next(used)
    data.load_state_dict(states[7])
    assert [next(used).tolist(), next(untouched).tolist()] == events[8:10]


def test_after_a_break_the_epoch_goes_on_unless_set_epoch_ends_it(said):
    events, _ = trace(wrapped(Noisy(), batch_size=5, shuffle=True), 2)
    data = wrapped(Noisy(), batch_size=5, shuffle=True)
    assert next(iter(data)).tolist() == events[0]
    data.set_epoch(0)
    assert next(iter(data)).tolist() == events[1]
    data.set_epoch(1)
    assert next(iter(data)).tolist() == events[6]
    assert not said()
    data.set_epoch(0)
    assert next(iter(data)).tolist() == events[0]
    assert "back from epoch 1" in said()


def test_a_spent_iterator_stays_spent():
    batches = iter(wrapped(Noisy(), batch_size=11))
    assert (len(list(batches)), list(batches)) == (2, [])


def test_what_training_did_to_a_sampler_comes_back():
    def train(data, steps):
        batches, seen = data.forever(), []
        for _ in range(steps):
            seen.append(indices([next(batches)]))
            data.sampler.weights[seen[-1]] /= 50
        return seen

    unbroken, broken, resumed = (wrapped(Noisy(), batch_size=4, sampler=Prioritised()) for _ in range(3))
    before = train(broken, 5)
    resumed.load_state_dict(broken.state_dict())
    assert before + train(resumed, 7) == train(unbroken, 12)


def test_an_endless_sampler():
    class Endless:
        def __iter__(self):
            while True:
                yield from torch.randperm(22).tolist()

    data, resumed = (wrapped(Noisy(), seed, batch_size=4, sampler=Endless()) for seed in (0, 1))
    batches = iter(data)
    for _ in range(20):
        next(batches)
    resumed.load_state_dict(data.state_dict())
    assert torch.equal(next(iter(resumed)), next(batches))


def test_a_sampler_that_cannot_repeat_its_order_is_noticed(said):
    class Unrepeatable:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(22), 22))

    data = wrapped(Noisy(), batch_size=11, sampler=Unrepeatable())
    next(iter(data))
    data.load_state_dict(data.state_dict())
    assert len(list(data)) == 1
    assert "does not give the order" in said()


def test_in_order_false_is_overruled_aloud(said):
    assert indices(wrapped(Noisy(), batch_size=2, num_workers=2, in_order=False)) == list(range(22))
    assert "in_order=False is ignored" in said()


@pytest.mark.parametrize("dataset", [Noisy, Rewinding])
def test_torchdatas_loader(dataset, said):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        return restpoint.resumable(StatefulDataLoader(dataset(), 4, shuffle=dataset is Noisy, num_workers=2))

    events, states = trace(make(), 2)
    resumed = make()
    resumed.load_state_dict(states[2])
    assert trace(resumed, 2)[0] == events[3:]
    assert not said()


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_numpys_state_is_kept_through_many_refills_of_its_generator(kind):
    def normals(between):
        np.random.set_bit_generator(kind(3))
        return [(between(), np.random.standard_normal())[1] for _ in range(700)]

    usual = np.random.get_bit_generator()
    try:
        assert normals(wrapped(Noisy()).forever().__next__) == normals(lambda: None)
    finally:
        np.random.set_bit_generator(usual)

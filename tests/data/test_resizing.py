"""On another number of ranks, or with another batch size, the epoch goes on."""

from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, Sampler

from restpoint._data.source import BatchSource
from support.datasets import Noisy, Rewinding, indices, trace, wrapped


def world(ranks, batch_size, state=None, *, length=50, shuffle=True, drop_last=False):
    """One rank has no DistributedSampler, as in most scripts. All get the old first rank's state."""
    loaders = []
    for rank in range(ranks):
        sampler = DistributedSampler(range(length), ranks, rank, shuffle, drop_last=drop_last)
        options = {"sampler": sampler} if ranks > 1 else {"shuffle": shuffle}
        loaders.append(wrapped(Noisy(length), rank, batch_size=batch_size, **options))
        if state is not None:
            loaders[-1].load_state_dict(state)
    return loaders


def consume(loaders, steps=None):
    shares = [list(islice(data, steps)) for data in loaders]
    assert len({len(share) for share in shares}) == 1, "some ranks would wait for ever"
    return [index for share in shares for index in indices(share)]


LEGS = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(0, 2)), min_size=2, max_size=4)


@settings(max_examples=60)
@given(legs=LEGS, length=st.integers(97, 104), shuffle=st.booleans())
def test_no_sample_is_repeated_or_skipped_beyond_the_padding(legs, length, shuffle):
    seen, state, last = Counter(), None, None
    for ranks, batch_size, steps in legs:
        if ranks != last:  # On the same number of ranks, each would get its own state.
            loaders = world(ranks, batch_size, state, length=length, shuffle=shuffle)
            seen.update(consume(loaders, steps))
            state, last = loaders[0].state_dict(), ranks
    seen.update(consume(loaders))
    assert seen.keys() == set(range(length))
    assert seen.total() - length < last
    assert all(data.epoch == 1 for data in loaders)
    assert set(consume(loaders)) == set(range(length))


def test_the_log_says_what_is_left_and_what_is_new(said):
    loaders = world(2, 4)
    consume(loaders, 2)
    world(1, 8, loaders[0].state_dict())
    assert "34 samples that it had left; their augmentations are new" in said()


def test_another_batch_size_on_one_rank():
    (data,) = world(1, 4)
    before = consume([data], 3)
    assert sorted(before + consume(world(1, 7, data.state_dict()))) == list(range(50))


def test_after_a_change_a_resume_is_exact_again(said):
    loaders = world(2, 4)
    consume(loaders, 2)
    events, states = trace(world(3, 2, loaders[0].state_dict())[1], 2)
    for done, state in enumerate(states, 1):
        resumed = world(3, 2)[1]
        resumed.load_state_dict(state)
        assert trace(resumed, 2)[0] == events[done:]
    assert "does not give the order" not in said()


def test_a_sampler_that_drops_the_tail_repeats_nothing():
    loaders = world(2, 4, drop_last=True)
    seen = consume(loaders, 2) + consume(world(3, 4, loaders[0].state_dict(), drop_last=True))
    assert len(seen) == len(set(seen)) == 49


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_change_at_the_last_batch_ends_the_epoch_once(ranks):
    loaders = world(2, 4)
    consume(loaders, len(loaders[0]))
    assert trace(world(ranks, 4, loaders[0].state_dict())[0], 1)[0] == ["end of 0"]


class Strided(Sampler):
    def __init__(self, num_replicas):
        self.num_replicas = num_replicas

    def __iter__(self):
        return iter(range(0, 22, self.num_replicas))


def test_a_sampler_of_the_users_own_starts_the_epoch_again_and_says_so(said):
    old, new = (wrapped(Noisy(), batch_size=2, sampler=Strided(ranks)) for ranks in (2, 3))
    old.set_epoch(4)
    consume([old], 3)
    new.load_state_dict(old.state_dict())
    assert "Epoch 4 starts again" in said()
    assert (new.epoch, consume([new])) == (4, list(range(0, 22, 3)))


def test_a_stream_starts_its_epoch_again_and_says_so(said):
    data = wrapped(Rewinding(), batch_size=3)
    consume([data], 2)
    resumed = wrapped(Rewinding(), batch_size=3)
    resumed.load_state_dict(data.state_dict() | {"ranks": 2})
    assert "Epoch 0 starts again" in said()
    assert consume([resumed]) == list(range(9))


def test_ranks_that_only_their_seeds_set_apart_keep_those(monkeypatch, said):
    state = wrapped(Noisy(), batch_size=3, shuffle=True).state_at(1, 2)
    monkeypatch.setattr(BatchSource, "ranks", 2)
    loaders = [wrapped(Noisy(), seed, batch_size=3, shuffle=True) for seed in (1, 2)]
    for data in loaders:
        data.load_state_dict(state)
    first, second = map(indices, loaders)
    assert len(first) == 16
    assert first != second
    assert "Each keeps its own seed" in said()

"""Samples, positions and loaders that `resumable` refuses."""

import pytest
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import restpoint
from restpoint._data import adopt
from restpoint._data.samplers import same
from support.datasets import Noisy, Prioritised, Rewinding, Stream, wrapped


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_sample_raises_and_can_be_passed_over(workers):
    data = wrapped({0: 1, 2: 3, 3: 4}, num_workers=workers)
    batches = iter(data)
    assert next(batches) == 1
    with pytest.raises(KeyError):
        next(batches)
    assert next(batches) == 3


def test_forever_on_no_data_raises():
    with pytest.raises(ValueError, match="no batch in a whole epoch"):
        next(wrapped(Noisy(3), batch_size=4, drop_last=True).forever())


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ((Noisy(), {}), (Noisy(23), {}), "had 22 samples and now has 23"),
        ((Noisy(), {}), (Stream(), {}), "was map-style and is now iterable"),
        ((Noisy(), {}), (Noisy(), {"sampler": Prioritised()}), "the sampler or the batch size"),
        ((Stream(), {}), (Stream(), {"num_workers": 1}), "num_workers was 0 and is now 1"),
        ((Stream(), {}), (Stream(), {"batch_size": 2}), "batch_size was 1 and is now 2"),
        ((Rewinding(), {}), (Stream(), {}), "Stream cannot load one"),
    ],
)
def test_a_position_in_other_data_is_refused(before, after, reason):
    old, new = (wrapped(dataset, **options) for dataset, options in (before, after))
    next(iter(old))
    untouched = new.state_dict()
    assert reason in " ".join(new.check_state(old.state_dict()))
    with pytest.raises(restpoint.MismatchError, match=reason):
        new.load_state_dict(old.state_dict())
    assert same(new.state_dict(), untouched)


def test_what_is_not_a_position_is_refused():
    data = wrapped(Noisy())
    good = data.state_dict()
    assert data.check_state(good) == []
    for bad in (None, {"step": 3}, good | {"format": 2}, good | {"epoch": -1}, {"format": 1, "kind": "map-style"}):
        assert data.check_state(bad)


def test_a_stream_that_has_become_shorter_is_refused():
    data = wrapped(Stream(3))
    data.load_state_dict(data.state_at(0, 5))
    with pytest.raises(restpoint.MismatchError, match="now ends after 3"):
        next(iter(data))


def test_what_cannot_be_wrapped_is_refused():
    class Prefetching(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    for loader, reason in (
        ([1, 2], "not list"),
        (Prefetching(Noisy()), "Prefetching has its own __iter__"),
        (DataLoader(IterableWrapper([1])), "DataPipes"),
    ):
        with pytest.raises(TypeError, match=reason):
            restpoint.resumable(loader)
    assert adopt(DataLoader(Noisy())) is None

"""Streams with no state of their own, WebDataset's among them, are read again and checked."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import restpoint
from restpoint._data.sample_digest import extend_digest
from support.datasets import Rewinding, Stream, as_released, assert_exact, numbers, trace, wrapped

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    wds, folder = pytest.importorskip("webdataset"), tmp_path_factory.mktemp("shards")
    for shard in range(4):
        with wds.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for n in range(5 * shard, 5 * shard + 5):
                writer.write({"__key__": f"sample{n}", "cls": n})
    urls = str(folder / "{0..3}.tar")
    rest = [wds.decode(), wds.rename(n="cls")]
    return {
        "detshuffle": lambda: wds.WebDataset(urls, shardshuffle=4, detshuffle=True, seed=1).compose(
            wds.detshuffle(6, 6, seed=2), *rest
        ),
        "seed": lambda: wds.WebDataset(urls, shardshuffle=4, seed=1).shuffle(6, seed=2).compose(*rest),
        "rng": lambda: wds.WebDataset(urls, shardshuffle=False).shuffle(6, rng=random.Random(3)).compose(*rest),
        "resampled": lambda: wds.DataPipeline(
            wds.ResampledShards(urls, 2, deterministic=True), wds.tarfile_to_samples(), wds.detshuffle(6, 6), *rest
        ).with_epoch(14),
        "unseeded": lambda: wds.WebDataset(urls, shardshuffle=False).shuffle(20).compose(*rest),
    }


def loader(make, seed=0, **options):
    return wrapped(make(), seed, batch_size=4, collate_fn=numbers, **options)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # WebDataset leaves its files to the garbage collector.
class TestWebDataset:
    @pytest.mark.parametrize(
        ("kind", "workers"),
        [
            *((kind, "no workers") for kind in ("detshuffle", "seed", "rng", "resampled")),
            ("detshuffle", "workers"),
            ("resampled", "persistent"),
            pytest.param("rng", "persistent", marks=pytest.mark.slow),
        ],
    )
    def test_a_seeded_shuffle_is_exact_in_every_epoch(self, pipelines, kind, workers, said):
        stride = 1 if workers == "no workers" else 8
        assert_exact(lambda seed: loader(pipelines[kind], seed, **WORKERS[workers]), 3, stride)
        assert "their checksum is as it was" in said()
        assert "not exact" not in said()

    def test_the_order_is_the_bare_loaders(self, pipelines):
        bare = DataLoader(pipelines["detshuffle"](), batch_size=4, collate_fn=numbers)
        data = loader(pipelines["detshuffle"])
        assert [[b.tolist() for b in data] for _ in range(2)] == [[b.tolist() for b in bare] for _ in range(2)]

    @pytest.mark.parametrize("workers", ["no workers", "persistent"])
    def test_an_epoch_that_is_cut_short_still_counts(self, pipelines, workers):
        unbroken, resumed = (loader(pipelines["detshuffle"], **WORKERS[workers]) for _ in range(2))
        first = next(iter(unbroken)).tolist()
        resumed.load_state_dict(unbroken.state_dict())
        for data in (unbroken, resumed):
            data.set_epoch(1)
        events, _ = trace(unbroken, 2)
        assert events[0] != first
        assert trace(resumed, 2)[0] == events

    @pytest.mark.parametrize(("workers", "done"), [("no workers", 11), ("no workers", 13), ("persistent", 9)])
    def test_a_released_position_goes_on_as_the_unbroken_loader(self, pipelines, workers, done):
        events, states = trace(loader(pipelines["detshuffle"], **WORKERS[workers]), 3)
        data = loader(pipelines["detshuffle"], 1, **WORKERS[workers])
        data.load_state_dict(as_released(states[done]))
        assert trace(data, 3)[0] == events[done + 1 :]

    def test_a_shuffle_without_a_seed_is_reported(self, pipelines, said):
        data = loader(pipelines["unseeded"])
        data.load_state_dict(trace(loader(pipelines["unseeded"]), 1)[1][2])
        assert len(list(data)) == 2
        assert "gave other samples than before" in said()


class Reshuffles(IterableDataset):
    def __init__(self):
        self.rng, self.passes, self.noise = np.random.default_rng(0), 0, torch.Generator()

    def __iter__(self):
        self.passes += 1
        for n in self.rng.permutation(10):
            yield {"n": 100 * self.passes + int(n) + torch.rand((), generator=self.noise).item()}


class ToldItsEpoch(IterableDataset):
    epoch = 0

    def __iter__(self):
        return ({"n": 100 * self.epoch + n} for n in range(6))


def test_generators_and_counters_come_back_through_a_checkpoint(tmp_path):
    def read(location, total):
        data = loader(Reshuffles)
        with restpoint.Run(location, {"data": data}, progress=False) as run:
            batches = data.forever()
            return [next(batches).tolist() for _ in run.steps(total)]

    parts = [batch for total in (2, 3, 7, 10) for batch in read(tmp_path / "broken", total)]
    assert parts == read(tmp_path / "unbroken", 10)


def test_a_counter_that_the_loop_sets_is_left_to_the_loop():
    dataset, other = ToldItsEpoch(), ToldItsEpoch()
    dataset.epoch = other.epoch = 0
    data, resumed = loader(lambda: dataset), loader(lambda: other)
    dataset.epoch, other.epoch = 1, 2
    list(data)
    resumed.load_state_dict(data.state_dict())
    assert next(iter(resumed)).tolist() == [200, 201, 202, 203]


def test_replay_true_reads_a_stream_again_though_it_has_a_state(said):
    assert_exact(lambda seed: wrapped(Rewinding(), seed, batch_size=4, replay=True))
    assert "replay is True, so the first 2 batches of epoch 1 are read again" in said()
    assert "not exact" not in said()


def test_replay_false_starts_the_epoch_of_a_stream_without_a_state_again(said):
    events, states = trace(wrapped(Stream(), batch_size=4), 2)
    data = wrapped(Stream(), batch_size=4, replay=False)
    data.load_state_dict(states[5])
    assert trace(data, 2)[0] == events[4:]
    assert "Epoch 1 starts again" in said()


def test_replay_is_a_switch():
    with pytest.raises(TypeError, match="True, False or None, not 'never'"):
        wrapped(Stream(), replay="never")


@dataclass
class Pair:
    text: str
    label: int


@pytest.mark.parametrize(
    "sample",
    [
        lambda n: {"input_ids": [n] * 999, "image": object()},
        lambda n: (torch.full((3, 40, 40), n).permute(1, 2, 0).bfloat16(), None),
        lambda n: [np.arange(n, n + 100)[::2], np.float32(1)],
        lambda n: Pair(str(n), 0),
        lambda n: {"messages": [{"role": "user", "content": f"{n} apples"}]},
    ],
)
def test_the_checksum_follows_the_samples(sample):
    assert extend_digest(0, [sample(1)]) == extend_digest(0, [sample(1)]) != extend_digest(0, [sample(2)])


def test_samples_that_cannot_be_told_apart_are_not_called_checked(said):
    class Opaque(IterableDataset):
        def __iter__(self):
            return (object() for _ in range(3))

    data, resumed = (wrapped(Opaque(), collate_fn=len) for _ in range(2))
    next(iter(data))
    resumed.load_state_dict(data.state_dict())
    assert list(resumed) == [1, 1]
    assert "restpoint cannot check" in said()

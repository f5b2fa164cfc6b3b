"""Streams of the `datasets` library go on, from any position, as the unbroken loader did."""

import random

import pytest
from torch.utils.data import IterableDataset

from support.datasets import as_released, assert_exact, numbers, trace, wrapped

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def rows(first=0, count=20):
    return datasets.Dataset.from_dict({"n": range(first, first + count)}).to_iterable_dataset(4)


def shuffled():
    return rows().shuffle(seed=1, buffer_size=8)


def on_node(stream, nodes):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(stream, 1, nodes)


def count_up(shards):
    for shard in shards:
        yield from ({"n": 10 * shard + n} for n in range(5))


def with_own_generator():
    rng = random.Random(0)
    return rows().map(lambda row: {"n": row["n"] + rng.random()})


def running_total():
    total = [0]

    def add(row):
        total[0] += row["n"]
        return {"n": total[0]}

    return rows().map(add)


class Doubled(IterableDataset):
    """Hands on the state of the stream inside it, as training code bases do."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return ({"n": 2 * row["n"]} for row in self.stream)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


COMPLETE = {
    "mapped": lambda: rows().map(lambda row, index: {"n": row["n"] + index + random.random()}, with_indices=True),
    "packed": lambda: rows().map(lambda batch: {"n": batch["n"][:0:-1]}, batched=True, batch_size=5),
    "filtered": lambda: rows().filter(lambda row: row["n"] % 3).select_columns("n").with_format("numpy"),
    "interleaved": lambda: datasets.interleave_datasets([rows(), rows(100, 8)], stopping_strategy="all_exhausted"),
    "mixed": lambda: datasets.interleave_datasets([rows(), rows(100)], probabilities=[0.7, 0.3], seed=1),
    "joined": lambda: datasets.concatenate_datasets([rows(0, 8), rows(100, 8)]),
    "side by side": lambda: datasets.concatenate_datasets([rows(), rows().rename_column("n", "m")], axis=1),
    "cut": lambda: rows().skip(3).take(8).repeat(2),
    "by node": lambda: on_node(rows(0, 40), 3),
    "generated": lambda: datasets.IterableDataset.from_generator(count_up, gen_kwargs={"shards": [0, 1, 2, 3]}),
    "inside another": lambda: Doubled(rows()),
}
INCOMPLETE = {
    "shuffled": shuffled,
    "shuffled, then mapped": lambda: shuffled().map(lambda row: {"n": row["n"] + random.random()}),
    "shuffled shards by node": lambda: on_node(rows(0, 40).shuffle(seed=1, buffer_size=8), 2),
    "shuffled samples by node": lambda: on_node(rows(0, 48).shuffle(seed=1, buffer_size=8), 3),
    "shuffled and mixed": lambda: datasets.interleave_datasets([shuffled(), rows(100)], [0.5, 0.5], seed=1),
    "random in batches": lambda: rows().map(lambda b: {"n": random.sample(b["n"], 1) + b["n"]}, batched=True),
    "own generator": with_own_generator,
    "shuffled inside another": lambda: Doubled(shuffled()),
}


def loader(make, seed=0, **options):
    return wrapped(make(), seed, batch_size=3, collate_fn=numbers, **options)


@pytest.mark.parametrize("kind", [*COMPLETE, *INCOMPLETE])
def test_a_stream_is_read_again_only_if_its_state_is_incomplete(kind, said):
    assert_exact(lambda seed: loader((COMPLETE | INCOMPLETE)[kind], seed), 2, stride=3)
    assert ("are read again" in said()) == (kind in INCOMPLETE)
    assert "not exact" not in said()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, WORKERS) for kind in ("joined", "shuffled shards by node")),
        *((kind, PERSISTENT) for kind in ("packed", "mixed", "shuffled", "own generator")),
    ],
)
def test_with_workers(kind, options, said):
    assert_exact(lambda seed: loader((COMPLETE | INCOMPLETE)[kind], seed, **options), 2, stride=5)
    assert ("are read again" in said()) == (kind in INCOMPLETE)
    assert "not exact" not in said()


@pytest.mark.parametrize("make", [shuffled, COMPLETE["packed"]], ids=["replayed", "loaded"])
def test_a_resume_after_every_batch(make):
    events, states = trace(loader(make), 2)
    state = loader(make).state_dict()
    for expected, position in (pair for pair in zip(events, states, strict=True) if isinstance(pair[0], list)):
        data = loader(make, 1)
        data.load_state_dict(state)
        assert next(data.forever()).tolist() == expected
        state = data.state_dict()
        assert (state["notes"], state["origins"]) == (position["notes"], position["origins"])


@pytest.mark.parametrize("make", [shuffled, rows, with_own_generator])
def test_a_loader_goes_back_within_one_process(make):
    data = loader(make)
    events, states = trace(data, 2)
    for done in (11, 4, 7, 0):
        data.load_state_dict(states[done])
        assert trace(data, 2)[0] == events[done + 1 :]


def test_a_complete_state_is_loaded_close_to_the_position():
    seen = []
    data = loader(lambda: rows(0, 90).map(lambda row: seen.append(row["n"]) or row))
    data.load_state_dict(trace(loader(lambda: rows(0, 90).map(lambda row: row)), 1)[1][24])
    assert next(iter(data)).tolist() == [75, 76, 77]
    assert seen == list(range(69, 78))


def test_a_state_that_proves_incomplete_is_replaced_by_a_replay(said):
    events, states = trace(loader(running_total, num_workers=1), 1)
    data = loader(running_total, num_workers=1)
    data.load_state_dict(states[4])
    assert trace(data, 1)[0] == events[5:]
    assert "does not bring back its last batches" in said()


def test_a_stream_that_never_repeats_itself_goes_on_from_its_state_and_says_so(said):
    def make():
        return rows().map(lambda row: {"n": row["n"] + random.Random().random()})

    data = loader(make)
    data.load_state_dict(trace(loader(make), 1)[1][4])
    assert [int(n) for batch in data for n in batch] == list(range(15, 20))
    assert "not exact. It goes on from its state_dict" in said()


@pytest.mark.parametrize("options", [{}, WORKERS], ids=["no workers", "workers"])
def test_without_replay_the_buffer_is_lost_and_that_is_said(options, said):
    def make():
        return rows(0, 60).shuffle(seed=1, buffer_size=16)

    events, states = trace(loader(make, **options), 1)
    data = loader(make, replay=False, **options)
    data.load_state_dict(states[9])
    assert 0 < len(list(data)) < len(events[10:-1])
    assert "leaves out its shuffle buffer, and replay is False" in said()
    assert "are read again" not in said()


@pytest.mark.parametrize("options", [{}, WORKERS], ids=["no workers", "workers"])
@pytest.mark.parametrize("make", [shuffled, rows])
def test_a_released_position_goes_on_as_the_unbroken_loader(make, options):
    events, states = trace(loader(make, **options), 2)
    data = loader(make, 1, **options)
    data.load_state_dict(as_released(states[-5]))
    assert trace(data, 2)[0] == events[-4:]


@pytest.mark.slow
def test_spawned_workers():
    events, states = trace(loader(shuffled, num_workers=1), 2)
    data = loader(shuffled, 1, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    data.load_state_dict(states[3])
    assert trace(data, 2)[0] == events[4:]

"""A tree of many NumPy arrays, such as a replay buffer, comes back as pickle would bring it, in few reads."""

import json
import pickle
from collections import deque
from itertools import pairwise

import numpy as np
import pytest

import restpoint
from restpoint._format.blobs import MemorySource
from restpoint._format.dtypes import DTYPES
from restpoint._format.tensors import Region, StoredChunk, StoredTensor
from restpoint._format.tree import decode_tree
from restpoint._stores import LocalStore
from support.comparing import same

KINDS = [
    lambda n: np.full(3, n, np.float32),
    lambda n: np.array([n % 2], bool),
    lambda n: np.arange(n, n + 6.0).reshape(2, 3).T,
    lambda n: np.array(n, ">i2"),
    lambda n: np.zeros((0, n)),
    lambda n: np.array([(n, "text")], [("a", "i8"), ("b", "U5")]),
    lambda n: np.array([n], "datetime64[s]"),
    lambda n: np.full(5000, n % 256, np.uint8),
]


class Replay:
    def __init__(self, count=0):
        states = [KINDS[n % len(KINDS)](n) for n in range(count + 1)]
        self.memory = deque(((states[n], np.int64(n), n / 3, states[n + 1]) for n in range(count)), 5000)

    def state_dict(self):
        return {"memory": self.memory}

    def load_state_dict(self, state):
        self.memory = state["memory"]


@pytest.mark.parametrize(("count", "version"), [(200, 1), (1000, 2)])
def test_a_replay_buffer_comes_back_whole_and_each_file_is_read_once(tmp_path, monkeypatch, said, count, version):
    saved, reads, read_into = Replay(count), [], LocalStore.read_into
    checkpoint = restpoint.save(
        tmp_path / "c", {"replay": saved, "plain": list(pickle.loads(pickle.dumps(saved.memory)))}
    )
    assert json.loads((tmp_path / "c/restpoint.json").read_text())["version"] == version
    monkeypatch.setattr(LocalStore, "read_into", lambda s, key, *rest: reads.append(key) or read_into(s, key, *rest))
    checkpoint.restore(state := {"replay": Replay(), "plain": []})
    memory = list(state["replay"].memory)
    assert same(memory, list(saved.memory))
    assert same(state["plain"], pickle.loads(pickle.dumps(list(saved.memory))))
    assert all(before[3] is after[0] for before, after in pairwise(memory))
    assert len({id(item[0]) for item in memory}) == count
    assert all(item[0].flags.owndata and item[0].flags.writeable for item in memory)
    assert reads.count("state/tensors.safetensors") <= 4
    assert not said()


@pytest.mark.parametrize("load", [lambda own, saved: None, lambda own, saved: np.copyto(own[:-1], saved[:-1])])
def test_an_array_that_an_object_does_not_take_gets_a_warning(tmp_path, said, load):
    class Buffer(Replay):
        def load_state_dict(self, state):
            load(self.memory, state["memory"])

    saved, fresh = Buffer(), Buffer()
    saved.memory, fresh.memory = np.ones(1_100_000, np.uint8), np.zeros(1_100_000, np.uint8)
    checkpoint = restpoint.save(tmp_path / "c", {"replay": saved})
    checkpoint.restore({"replay": fresh})
    assert "After loading, replay.memory did not hold what was saved" in said()


@pytest.mark.parametrize(
    "node",
    [
        *({"$": "packed", "v": v} for v in ([-4, "uint8", 2], [7, "uint8", 2], [0, "uint8", 1 << 50], [0, "'O'", 1])),
        {"$": "array", "v": "p", "dtype": "uint8", "shape": [1 << 50]},
        {"$": "array", "v": "p", "dtype": "uint8", "shape": [-2, -4]},
    ],
)
def test_an_array_that_lies_outside_its_bytes_is_refused(node):
    pack = StoredTensor(DTYPES["U8"], (8,), [StoredChunk(Region.whole((8,)), MemorySource(bytes(8)).blob("p"), 0)])
    with pytest.raises(ValueError):
        decode_tree({"$": "version 2", "v": node, "pack": "p"}, {"p": pack})

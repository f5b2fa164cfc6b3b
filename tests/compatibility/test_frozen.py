"""Runs that were written once, by the release that began each format version. Every later one must open them."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import restpoint

FROZEN = Path(__file__).parent / "frozen"
VALUES = {"pair": (1, b"x"), 7: {2.5}, "big": 2**70, "count": Counter("aab"), "array": np.arange(3), "low": -np.inf}


def build():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    nn.init.zeros_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    return {
        "model": model,
        "ema": nn.Linear(1, 1, dtype=torch.bfloat16),
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        "data": restpoint.resumable(torch.utils.data.DataLoader(range(10), batch_size=2)),
        "values": None,
    }


def step(state):
    state["model"][0].weight.grad = torch.ones(3, 2)
    state["optimizer"].step()
    state["scheduler"].step()


def test_format_1_opens_verifies_and_resumes(tmp_path):
    location = shutil.copytree(FROZEN / "format-1", tmp_path / "run")
    assert [checkpoint.step for checkpoint in restpoint.checkpoints(location)] == [1, 2]
    assert all(checkpoint.verify() for checkpoint in restpoint.checkpoints(location))
    thinned = restpoint.open(location, step="lowest:score")
    assert thinned.metrics == {"loss": 1.0, "score": 0.25}
    assert thinned.weights()["1.weight"].eq(-1).all()
    with pytest.raises(restpoint.MismatchError, match="keeps only weights"):
        thinned.restore(build())
    state = build()
    with restpoint.Run(location, state, keep=1) as run:
        assert repr(state["values"]) == repr(VALUES)  # Unlike ==, this tells types and dtypes apart.
        assert state["ema"].weight.item() == 0.5
        assert torch.randint(1 << 30, ()).item() == torch.randint(1 << 30, (), generator=torch.manual_seed(5)).item()
        for _ in run.steps(3):
            assert next(state["data"].forever()).tolist() == [4, 5]
            step(state)
    assert state["model"][0].weight.eq(-1 - 1.5 / 2 - 1.75 / 4).all()
    assert [folder.name for folder in location.glob("[!.]*") if folder.is_dir()] == ["checkpoint-3"]


def test_format_1_of_two_ranks_opens_and_restores():
    checkpoint = restpoint.open(FROZEN / "format-1-sharded")
    assert checkpoint.verify()
    checkpoint.restore({"model": (model := nn.Linear(2, 3, bias=False))})
    assert model.weight.tolist() == [[0, 1], [2, 3], [4, 5]]

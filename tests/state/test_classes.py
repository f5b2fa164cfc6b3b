"""Enums, named tuples and OmegaConf's containers come back with their types, and nothing is imported for that."""

import enum
import json
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn, optim

import restpoint
from restpoint import MismatchError
from support.comparing import same


class Phase(enum.Enum):
    WARM = 1
    COLD = (2, "not simple")


Mode = enum.Enum("Mode", {"FAST": "fast"}, type=str)


class Parts(enum.Flag):
    A = 1
    B = 2


class Best(NamedTuple):
    phase: Phase
    weights: torch.Tensor


VALUE = {
    "best": [Best(Phase.COLD, torch.randn(2))],
    "by phase": {Phase.WARM: Mode.FAST},
    "flags": (Parts.A | Parts.B, Parts(0)),
    "peak": torch.randn(2, 2).max(0),
    "counts": np.arange(3),
}


def format_of(checkpoint):
    with open(f"{checkpoint.location}/restpoint.json") as file:
        return json.load(file)["version"]


def test_they_come_back_as_values_and_in_an_optimizer_and_only_they_need_format_2(tmp_path, said):
    def build():
        model = nn.Linear(2, 2)
        return {"model": model, "optimizer": optim.SGD(model.parameters()), "value": None}

    saved, fresh = build(), build()
    assert format_of(restpoint.save(tmp_path / "without", saved)) == 1
    saved["value"] = saved["optimizer"].state[saved["model"].bias] = VALUE
    checkpoint = restpoint.save(tmp_path / "with", saved)
    assert format_of(checkpoint) == 2
    checkpoint.verify()
    checkpoint.restore(fresh)
    assert same(fresh["value"], VALUE)
    assert same(dict(sorted(fresh["optimizer"].state[fresh["model"].bias].items())), dict(sorted(VALUE.items())))
    assert not said()


@pytest.fixture
def saved_elsewhere(tmp_path, monkeypatch):
    """A checkpoint with the classes of a module that can be imported, but is not."""
    source = (
        "import enum, collections\nPhase = enum.Enum('Phase', 'WARM HOT')\nBest = collections.namedtuple('Best', 'a')"
    )
    (tmp_path / "elsewhere.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    import elsewhere

    del sys.modules["elsewhere"]
    values = {"warm": elsewhere.Phase.WARM, "hot": elsewhere.Phase.HOT, "best": elsewhere.Best(4)}
    return restpoint.save(tmp_path / "c", values)


def test_a_class_that_the_script_lacks_is_named_and_not_imported(saved_elsewhere, said):
    saved_elsewhere.restore(state := {"hot": None, "best": None})
    assert (state["hot"], state["best"].a) == (2, 4)
    assert "elsewhere" not in sys.modules
    assert "hot holds the enum elsewhere.Phase" in said()
    assert "best holds the named tuple elsewhere.Best" in said()


def test_the_live_state_shows_a_class_that_has_moved_and_it_must_still_fit(saved_elsewhere):
    saved_elsewhere.restore(state := {"warm": Phase.COLD})
    assert state["warm"] is Phase.WARM
    with pytest.raises(MismatchError, match=r"Phase\.HOT in the checkpoint(?s:.*)fields \['a'\]"):
        saved_elsewhere.restore({"hot": Phase.COLD, "best": Best(Phase.COLD, None)})


def test_settings_from_omegaconf_come_back_resolved(tmp_path):
    from omegaconf import OmegaConf

    def build(first):
        config = OmegaConf.create({"first": first, "group": {"betas": ["${first}", 0.9]}})
        model = nn.Linear(2, 2)
        return {"model": model, "optimizer": optim.AdamW([{"params": model.parameters(), **config.group}]), "c": config}

    restpoint.save(tmp_path / "c", build(0.5)).restore(fresh := build(0.75))
    assert list(fresh["optimizer"].param_groups[0]["betas"]) == list(fresh["c"].group.betas) == [0.5, 0.9]

"""Scalers, generators and the user's own objects in a state, and states that are refused."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader

import restpoint
from support.comparing import same
from support.training import resumes_exactly, tiny_model, tiny_state, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_scaler_that_backed_off_and_an_average_come_back(tmp_path):
    def build():
        state = tiny_state()
        average = optim.swa_utils.AveragedModel(state["model"], multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9))
        return state | {"scaler": torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=4), "ema": average}

    def step(state):
        state["optimizer"].zero_grad()
        state["scaler"].scale(3 * state["model"](torch.randn(6, 4)).square().mean()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["ema"].update_parameters(state["model"])

    assert resumes_exactly(tmp_path, build, step)
    state = build()
    restpoint.open(tmp_path / "broken", step=3).restore(state)
    assert state["scaler"].get_scale() < 2.0**127


def draws(generators):
    own = [torch.rand(1, generator=generators["torch"]).item(), *(g.random() for g in list(generators.values())[1:])]
    return own, [random.gauss(0, 1), np.random.randn(), torch.randn(1).item()]


def test_generators_come_back_and_only_a_run_touches_the_global_ones(tmp_path):
    def build():
        return {
            "torch": torch.Generator(),
            "new": np.random.default_rng(),
            "old": np.random.RandomState(),
            "py": random.Random(),
        }

    state = build()
    draws(state)
    with restpoint.Run(tmp_path, state) as run:
        run.advance()
    own, shared = draws(state)
    restpoint.open(tmp_path).restore(state := build())
    again = draws(state)
    assert again[0] == own
    assert not set(again[1]) & set(shared)
    with restpoint.Run(tmp_path, state := build()):
        assert draws(state) == (own, shared)


def test_saving_changes_no_state(tmp_path):
    often, never = (train(tmp_path / str(every), 5, every=every)[1] for every in (1, None))
    assert same(often["model"].state_dict(), never["model"].state_dict())


class Shadow:
    """It starts out sharing the model's memory, as hand-written averages often do."""

    def __init__(self, model):
        self.values = [parameter.detach() for parameter in model.parameters()]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def test_own_objects_and_bare_parameters_resume_exactly(tmp_path):
    def build():
        model, scale = tiny_model(), nn.Parameter(torch.ones(()))
        return {
            "shadow": Shadow(model),
            "model": model,
            "scale": scale,
            "optimizer": optim.Adam([scale, *model.parameters()]),
        }

    saved = build()
    (saved["scale"] * saved["model"](torch.randn(3, 4))).sum().backward()
    saved["optimizer"].step()
    saved["shadow"].values = [value + 1 for value in saved["shadow"].values]
    fresh = build()
    scale = fresh["scale"]
    restpoint.save(tmp_path / "c", saved).restore(fresh)
    assert fresh["scale"] is scale
    assert same(scale, saved["scale"])
    assert all(same(fresh[name].state_dict(), saved[name].state_dict()) for name in ("shadow", "model", "optimizer"))


def zero_three():
    model = nn.Linear(2, 2)
    model.weight.ds_id = 0
    return model


@pytest.mark.parametrize(
    ("state", "error", "cause"),
    [
        ({"data": DataLoader([1])}, TypeError, "resumable"),
        ({"optimizer": optim.SGD(nn.Linear(3, 2).parameters())}, ValueError, r"shape \[2, 3\] that no entry"),
        ({"state": nn.Linear(1, 1)}, ValueError, "collide"),
        ({"ema": nn.Linear(1, 1), "EMA": nn.Linear(1, 1)}, ValueError, "collide"),
        ({"model": nn.Linear(1, 1), "model.safetensors": nn.Linear(1, 1)}, ValueError, "collide"),
        ({"../up": nn.Linear(1, 1)}, ValueError, "folder"),
        ({"model": nn.Linear(2, 2, device="meta")}, TypeError, "meta device"),
        ({"model": zero_three()}, restpoint.CheckpointError, "ZeRO-3"),
        ({3: 1}, TypeError, "names"),
    ],
)
def test_a_state_that_cannot_work_fails_on_entering(tmp_path, state, error, cause):
    with pytest.raises(error, match=cause):
        restpoint.Run(tmp_path, copy.copy(state)).__enter__()


def test_a_location_that_cannot_be_written_fails_on_entering(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(restpoint.StorageError, match="file/run"):
        restpoint.Run(tmp_path / "file/run", tiny_state()).__enter__()


def test_views_of_one_buffer_are_filled_and_a_dict_in_two_entries_comes_apart(tmp_path):
    saved = {"stats": [torch.ones(2), torch.full((2,), 2.0)], "config": {"lr": 2}, "best": {"lr": 1}}
    flat, shared = torch.zeros(2, 2), {"lr": 0}
    fresh = {"stats": list(flat), "config": shared, "best": shared}
    restpoint.save(tmp_path / "c", saved).restore(fresh)
    assert same(fresh, saved)
    assert flat.tolist() == [[1, 1], [2, 2]]

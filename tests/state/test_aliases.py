"""A restore fills what the script holds, and writes through no alias into anything else."""

import numpy as np
import pytest
import torch
from torch import nn, optim

import restpoint
from support.comparing import same
from support.training import quiet_run, resumes_exactly


def ends_alike(tmp_path, job):
    """Tell whether a job that is stopped twice returns what an unbroken one does."""
    unbroken = job(tmp_path / "unbroken", 6)
    return same([job(tmp_path / "broken", total) for total in (2, 2, 4, 6)][-1], unbroken)


@pytest.mark.parametrize(
    "start",
    [lambda data: data[:3], lambda data: data, torch.detach, lambda data: torch.from_numpy(data.numpy())],
    ids=["view", "itself", "detached", "numpy"],
)
@pytest.mark.parametrize("holder", ["value", "nested", "buffer"])
def test_what_a_replaced_tensor_started_as_is_not_overwritten(tmp_path, start, holder):
    def job(location, total):
        data, model = torch.arange(8.0), nn.Module()
        model.register_buffer("centres", start(data) if holder == "buffer" else None)
        state = {"model": model, "nested": {}}
        place = {"value": state, "nested": state["nested"], "buffer": model._buffers}[holder]
        place["centres"] = start(data)
        with quiet_run(location, state) as run:
            for _ in run.steps(total):
                place["centres"] = place["centres"] + data.sum()
        return place["centres"], data

    assert ends_alike(tmp_path, job)


def test_nor_is_what_a_replaced_array_started_as(tmp_path):
    def job(location, total):
        zeros = np.zeros(3)
        with quiet_run(location, state := {"hidden": zeros}) as run:
            for _ in run.steps(total):
                state["hidden"] = state["hidden"] + zeros + 1
        return state["hidden"], zeros

    assert ends_alike(tmp_path, job)


def test_a_variable_that_the_loop_writes_back_gets_the_saved_values(tmp_path, said):
    def job(location, total):
        hidden = torch.zeros(3)
        with quiet_run(location, state := {"hidden": hidden}) as run:
            for _ in run.steps(total):
                state["hidden"] = hidden = hidden + 1
        return hidden

    assert ends_alike(tmp_path, job)
    assert "replaced" not in said()


def test_a_view_that_training_writes_through_is_filled_through(tmp_path):
    def job(location, total):
        table = torch.zeros(2, 3)
        with quiet_run(location, state := {"row": table[0]}, every=1) as run:
            for step in run.steps(total):
                if step in (0, 5):  # The starts between these see no write.
                    state["row"] += 1
        return table

    assert ends_alike(tmp_path, job)


def test_with_no_record_a_view_gets_its_own_memory_and_a_warning(tmp_path, said):
    data = torch.zeros(4)
    view = data[:2]
    restpoint.save(tmp_path / "c", {"centres": torch.ones(2)}).restore({"centres": view})
    assert (view.tolist(), data.tolist()) == ([1, 1], [0, 0, 0, 0])
    assert "centres was a view of memory outside the state" in said()


def test_buffers_that_start_as_one_tensor_come_apart_as_they_did_in_training(tmp_path):
    def build():
        model, zeros = nn.Module(), torch.zeros(2)
        for name in ("low", "high"):
            model.register_buffer(name, zeros)
        return {"model": model}

    def step(state):
        state["model"].low, state["model"].high = state["model"].low - 1, state["model"].high + 1

    assert resumes_exactly(tmp_path, build, step)


def test_a_value_that_is_also_a_modules_buffer_stays_that_buffer(tmp_path):
    def build():
        model = nn.BatchNorm1d(2)
        return {"model": model, "mean": model.running_mean}

    (saved := build())["model"](torch.randn(3, 2))
    restpoint.save(tmp_path / "c", saved).restore(fresh := build())
    assert fresh["mean"] is fresh["model"].running_mean
    assert same(fresh["mean"], saved["mean"])


class Replay:
    def __init__(self):
        self.items = torch.zeros(3)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items.zero_().add_(state["items"])


def test_an_object_may_clear_itself_before_it_loads(tmp_path):
    assert resumes_exactly(tmp_path, lambda: {"replay": Replay()}, lambda state: state["replay"].items.add_(1))


class Temperature:
    def __init__(self, load):
        self.value, self.load = nn.Parameter(torch.ones(2)), load

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.load(self, state["value"])


@pytest.mark.parametrize(
    "load",
    [lambda own, saved: setattr(own, "value", saved), lambda own, saved: own.value.data.zero_().add_(saved.data)],
    ids=["assigns", "clears and copies"],
)
def test_an_objects_parameter_stays_the_one_that_its_optimizer_holds(tmp_path, load):
    def build():
        temperature = Temperature(load)
        return {"temperature": temperature, "optimizer": optim.Adam([temperature.value], 0.1)}

    def step(state):
        state["optimizer"].zero_grad()
        state["temperature"].value.square().sum().backward()
        state["optimizer"].step()

    assert resumes_exactly(tmp_path, build, step)


LAYOUTS = {
    "transposed": torch.randn(3, 4).T,
    "sliced": torch.randn(6, 5).T[:, :2],
    "expanded": torch.randn(3).expand(2, 3),
    "channels last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("tensor", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("source", ["restpoint", "torch.save"])
def test_strides_come_back_as_from_torch_load(tmp_path, tensor, source):
    def build(values):
        model, replay = nn.Linear(2, 2), Temperature(lambda own, saved: setattr(own, "value", saved))
        optimizer, replay.value = optim.SGD(model.parameters()), values
        optimizer.state[model.weight] = {"basis": values, "moment": torch.ones(2, 2)}
        return {"model": model, "optimizer": optimizer, "object": replay, "value": values}

    saved, fresh = build(tensor), build(torch.zeros(tensor.shape))
    if source == "restpoint":
        restpoint.save(tmp_path / "c", saved)
    else:
        torch.save(
            {name: getattr(part, "state_dict", lambda: tensor)() for name, part in saved.items()}, tmp_path / "c"
        )
    restpoint.open(tmp_path / "c").restore(fresh)
    for back in (fresh["optimizer"].state[fresh["model"].weight]["basis"], fresh["object"].value, fresh["value"]):
        assert same(back, tensor)
        assert back.stride() == tensor.stride()


def test_moments_follow_a_change_of_their_parameters_memory_format(tmp_path):
    def build(layout):
        model = nn.Conv2d(3, 4, 2).to(memory_format=layout)
        return {"model": model, "optimizer": optim.Adagrad(model.parameters())}

    layouts = [torch.channels_last, torch.contiguous_format]
    for number, (first, second) in enumerate([layouts, layouts[::-1]]):
        restpoint.save(tmp_path / str(number), build(first)).restore(fresh := build(second))
        assert fresh["optimizer"].state[fresh["model"].weight]["sum"].stride() == fresh["model"].weight.stride()

"""A description that is reused is the one that a new entry would give, whatever has changed between two saves."""

import dataclasses
import weakref

import pytest
import torch

from restpoint._binders import bind_state
from restpoint._state import memo
from support.training import tiny_state, train_step


def weight(state):
    return state["model"][0].weight


def fields(state):
    return state["optimizer"].state[weight(state)]


def group(state):
    return state["optimizer"].param_groups[0]


def swap_moments(state):
    fields(state).update(exp_avg=fields(state)["exp_avg_sq"], exp_avg_sq=fields(state)["exp_avg"])


def add_group(state):
    state["extra"] = torch.nn.Parameter(torch.ones(2))
    state["optimizer"].add_param_group({"params": [state["extra"]]})


CHANGES = {
    "a step": train_step,
    "the rate": lambda state: group(state).update(lr=0.5, note=(1, float("inf"))),
    "a rate that is a tensor": lambda state: group(state).update(lr=torch.tensor(0.5)),
    "a key that is no string": lambda state: group(state).update({1: 2}),
    "other data": lambda state: setattr(weight(state), "data", torch.ones(4, 4)),
    "turned in place": lambda state: setattr(weight(state), "data", weight(state).data.T),
    "viewed as another type": lambda state: fields(state).update(exp_avg=fields(state)["exp_avg"].view(torch.int32)),
    "viewed in another shape": lambda state: fields(state).update(exp_avg=fields(state)["exp_avg"].view(2, 8)),
    "a turned moment": lambda state: fields(state)["exp_avg"].t_(),
    "swapped moments": swap_moments,
    "tied moments": lambda state: fields(state).update(exp_avg=fields(state)["exp_avg_sq"]),
    "a renamed field": lambda state: fields(state).update(other=fields(state).pop("exp_avg_sq")),
    "a number in the state": lambda state: fields(state).update(step=3),
    "state under another key": lambda state: state["optimizer"].state.update(k={"t": torch.ones(1)}),
    "reordered parameters": lambda state: group(state)["params"].reverse(),
    "a renamed entry": lambda state: state.update(net=state.pop("model")),
    "a cast": lambda state: state["model"].double(),
    "a new buffer": lambda state: state["model"].register_buffer("new", torch.ones(1)),
    "a tie": lambda state: state["model"].register_parameter("tied", weight(state)),
    "a sparse moment": lambda state: fields(state).update(exp_avg=fields(state)["exp_avg"].to_sparse()),
    "a hook": lambda state: state["optimizer"].register_state_dict_post_hook(lambda _, packed: packed | {"more": 1}),
    "a new group": add_group,
}


def described(app_state):
    return [
        (
            dataclasses.replace(state, tensors={}),
            [(name, tensor.data_ptr(), tensor.stride()) for name, tensor in state.tensors.items()],
            memo.form_of(state.tensors),
        )
        for state in app_state.capture()
    ]


def is_recalled(app_state):
    return [isinstance(state.tensors, memo._RecalledTensors) for state in app_state.capture()]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_saves_is_seen(monkeypatch, change):
    train_step(state := tiny_state(width=4))
    remembering, forgetting = bind_state(state, rng=False), bind_state(state, rng=False)
    forgetting.capture()
    assert (is_recalled(remembering), is_recalled(remembering)) == ([False] * 2, [True] * 2)
    CHANGES[change](state)
    first, second = described(remembering), described(remembering)
    monkeypatch.setattr(memo.CaptureMemo, "recall", lambda *args: None)
    assert first == second == described(forgetting)


def test_steps_and_a_schedule_leave_the_description_in_use_and_it_holds_no_tensor():
    train_step(state := tiny_state())
    (app_state := bind_state(state, rng=False)).capture()
    train_step(state)
    group(state)["lr"] /= 2
    assert is_recalled(app_state) == [True] * 2
    moment = weakref.ref(fields(state).pop("exp_avg"))
    assert moment() is None

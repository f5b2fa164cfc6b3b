"""A restore reports all mismatches before it changes anything."""

import pytest
import torch
from torch import nn, optim

import restpoint
from restpoint import MismatchError
from support.comparing import copy_of, same
from support.training import quiet_run, tiny_model, tiny_state, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_all_mismatches_come_together_before_anything_changes(tmp_path):
    train(tmp_path, 1, tiny_state() | {"dropped": 1})
    model = tiny_model(seed=1)
    model[3] = nn.Linear(8, 2, bias=False)
    model[1].double()
    model.append(nn.Linear(2, 2))
    before = copy_of(model)
    state = {"model": model, "optimizer": optim.SGD(model.parameters()), "added": 1}
    with pytest.raises(MismatchError) as caught:
        restpoint.Run(tmp_path, state).__enter__()
    for part in ("3.weight has shape [1, 8]", "1.weight is float32", "4.weight", "3.bias", "AdamW", "added", "dropped"):
        assert part in str(caught.value)
    assert same(copy_of(model), before)


def test_skip_lets_a_run_go_on_each_time_without_an_entry_that_it_adds_later(tmp_path, said):
    def job(total):
        torch.manual_seed(total)
        state = {"model": nn.ModuleDict({"ema": nn.Linear(2, 2)})}
        with quiet_run(tmp_path, state, skip=["ema"]) as run:
            for step in run.steps(total):
                if step >= 2:
                    state.setdefault("ema", torch.ones(2))
        return copy_of(state["model"])

    first, *later = (job(total) for total in (1, 3, 4, 5))
    assert all(same(weights, first) for weights in later)
    assert said().count("starts fresh: ema") == 2

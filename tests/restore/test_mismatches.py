"""A restore reports all mismatches before it changes anything."""

import pytest
from torch import nn, optim

import restpoint
from restpoint import MismatchError
from support.comparing import copy_of, same
from support.training import tiny_model, tiny_state, train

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

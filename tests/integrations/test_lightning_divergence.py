"""Lightning keeps its optimizers' state among the other values of a checkpoint."""

import math

import pytest
import torch

import restpoint
from restpoint._save.single import save_alone
from restpoint._stores import store_at


@pytest.mark.parametrize(("moment", "score", "diverged"), [(math.inf, 1.0, True), (1.0, math.inf, False)])
def test_an_infinite_moment_is_divergence_and_an_infinite_score_is_not(tmp_path, moment, score, diverged):
    from restpoint.integrations.lightning._entries import bind_checkpoint

    checkpoint = {
        "state_dict": torch.nn.Linear(1, 1).state_dict(),
        "optimizer_states": [{"state": {0: {"exp_avg_sq": torch.tensor([moment])}}, "param_groups": []}],
        "callbacks": {"ModelCheckpoint": {"kth_value": torch.tensor(score)}},
    }
    save_alone(store_at(tmp_path), bind_checkpoint(checkpoint, (), {})[0])
    assert restpoint.open(tmp_path)._reader.summary.diverged == diverged

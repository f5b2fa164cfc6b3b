"""When one rank fails or is signalled, all ranks leave in the same way."""

import signal

import pytest
from torch import nn

import restpoint
from support.runs import steps
from support.scripts.rank_exits import source_on_rank_0_only, trainer_signalled_in_its_last_step
from support.scripts.ranks import launch


@pytest.mark.parametrize("option", ["init", "resume_from"])
def test_a_source_that_one_rank_cannot_find_is_an_error_on_all(tmp_path, option):
    with restpoint.Run(tmp_path / "source", {"model": nn.Linear(2, 2)}) as run:
        run.advance()
    errors = launch(tmp_path, 2, source_on_rank_0_only, tmp_path, option)
    assert [type(error) for error in errors] == [restpoint.NotFoundError] * 2
    assert "On rank 1" in str(errors[0])
    assert "missing" in str(errors[0])


def test_trainer_ranks_save_together_after_a_late_signal_to_one(tmp_path):
    stops = launch(tmp_path, 2, trainer_signalled_in_its_last_step, tmp_path / "run")
    assert [type(stop) for stop in stops] == [restpoint.Preempted] * 2
    assert [(stop.signal, stop.step) for stop in stops] == [(signal.SIGUSR1, 2)] * 2
    assert steps(tmp_path / "run") == [2]

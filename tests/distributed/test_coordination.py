"""The ranks need nothing but the job's key-value store, and none waits for one that has failed."""

import pytest

from restpoint import CheckpointError
from support.runs import steps
from support.scripts import rank_exits
from support.scripts.ranks import launch


def test_a_run_needs_no_gloo_connection_of_its_own(tmp_path):
    assert launch(tmp_path, 2, rank_exits.without_gloo, tmp_path / "run") == [3, 3]
    assert steps(tmp_path / "run") == [3]


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("where", ["binding", "settings", "loading", "step", "leaving"])
def test_one_ranks_error_reaches_the_others_while_that_rank_lives_on(tmp_path, where, failing):
    errors = launch(tmp_path, 3, rank_exits.fail_on_one_rank, tmp_path, where, failing)
    assert all("broken on purpose" in str(error) for error in errors), errors
    assert all(str(error).startswith(f"On rank {failing}") for rank, error in enumerate(errors) if rank != failing)
    # The save that was in flight is finished, and none is begun without the rank.
    assert steps(tmp_path / "run") == ([1, 2] if where in ("step", "leaving") else [1])


def test_a_rank_that_never_ends_its_step_is_named(tmp_path):
    first, _, last = launch(tmp_path, 3, rank_exits.stall_in_a_step, tmp_path / "run")
    assert all(isinstance(error, CheckpointError) and "Rank 1 gave no sign" in str(error) for error in (first, last))


def test_the_store_does_not_grow_with_the_steps(tmp_path):
    early, late = launch(tmp_path, 2, rank_exits.count_keys, tmp_path / "run")[0]
    assert late == early

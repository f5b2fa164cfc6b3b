"""`diff`, `copy` and `prune` as functions. tests/ops and tests/cli cover the work that they share with the commands."""

import pytest
import torch

import restpoint
from support.files import flip_bit
from support.runs import steps, write_scored_run


@pytest.fixture
def run(tmp_path):
    return write_scored_run(tmp_path / "run", 30)


def test_diff_takes_checkpoints_and_locations(run):
    first, _, last = restpoint.checkpoints(run)
    assert restpoint.diff(last, run).equal
    result = restpoint.diff(first, last.location)
    assert not result.equal
    assert {change.name: round(change.largest, 3) for change in result.changed} == {
        "fast.weight": 0.2,
        "slow.weight": 0.02,
    }


def test_diff_takes_a_set_for_each_side(tmp_path):
    both = restpoint.save(tmp_path / "c", {"model": torch.nn.Linear(2, 2), "ema": torch.nn.Linear(2, 2)})
    assert restpoint.diff(both, both, weights="ema").equal
    assert not restpoint.diff(both, both, weights=("model", "ema")).equal
    with pytest.raises(TypeError, match="a pair"):
        restpoint.diff(both, both, weights=("model",))


def test_copy_takes_a_run_a_step_or_a_checkpoint(run, tmp_path):
    assert [each.result for each in restpoint.copy(run, tmp_path / "all").checkpoints] == ["copied"] * 3
    assert [each.result for each in restpoint.copy(run, tmp_path / "all").checkpoints] == ["already there"] * 3
    best = restpoint.copy(run, tmp_path / "best", step="lowest:loss", weights_only=True)
    one = restpoint.copy(restpoint.open(run, step=20), tmp_path / "one")
    assert restpoint.diff(best.destination, one.destination).equal
    assert best.checkpoints[0].bytes < one.checkpoints[0].bytes


def test_a_copy_that_fails_in_part_raises_after_copying_the_rest(run, tmp_path):
    flip_bit(next((run / "checkpoint-20").glob("*.safetensors")))
    with pytest.raises(restpoint.CheckpointError, match=r"checkpoint-20: .* checksum"):
        restpoint.copy(run, tmp_path / "copy")
    assert steps(tmp_path / "copy") == [10, 30]


def test_prune_takes_a_keep_or_a_number(run):
    planned = restpoint.prune(run, restpoint.Keep(lowest={"loss": 1}), dry_run=True)
    assert [each.action for each in planned.checkpoints] == ["delete", "keep", "keep"]
    assert steps(run) == [10, 20, 30]
    restpoint.open(run, step=10).pin("first")
    assert restpoint.prune(run, 1).freed_bytes > 0
    assert steps(run) == [10, 30]


@pytest.mark.parametrize("keep", [None, True, "2", 0, -1])
def test_prune_refuses_what_is_no_policy(run, keep):
    with pytest.raises((TypeError, ValueError), match=r"(?i)keep"):
        restpoint.prune(run, keep)
    assert steps(run) == [10, 20, 30]

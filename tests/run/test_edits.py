"""A resume warns of what the user edited and the checkpoint overrode, and of nothing that training changed."""

import argparse
import shutil

import pytest
import torch

import restpoint
from support.cli import cli
from support.files import read_files
from support.training import quiet_run, tiny_state, train_step


def session(location, total, *, lr=0.01, patience=0, run_options=None, **arguments):
    """Train with a rate, counters and a best score that all change on the way."""
    state = tiny_state()
    state["optimizer"].param_groups[0]["lr"] = lr
    state["scheduler"] = torch.optim.lr_scheduler.ReduceLROnPlateau(state["optimizer"], patience=patience)
    state["args"] = vars(argparse.Namespace(**{"data_dir": "/old", "clip": 1.0} | arguments))
    state["seen"] = {"tokens": 0, "best": None}
    with quiet_run(location, state, **run_options or {}) as run:
        for step in run.steps(total):
            train_step(state)
            state["scheduler"].step(1.0)
            state["seen"] |= {"tokens": 6 * step, "best": 1 / step, f"at {step}": True}
    return state


def test_what_training_changed_is_not_called_an_edit(tmp_path, said):
    for total in (3, 6, 9):
        state = session(tmp_path, total)
    assert state["optimizer"].param_groups[0]["lr"] < 0.01
    assert "overrode" not in said()


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"lr": 0.5}, "optimizer.param_groups.0.lr is 0.0001, not 0.5."),
        ({"patience": 7}, "scheduler.patience is 0, not 7."),
        ({"data_dir": "/new"}, "args.data_dir is '/old', not '/new'."),
        ({"warmup": 5}, "args.warmup is gone, though the script set it to 5."),
    ],
)
def test_each_resume_names_the_edit_alone_for_as_long_as_it_is_overridden(tmp_path, said, edit, named):
    session(tmp_path, 3)
    session(tmp_path, 3, **edit)
    assert f"edited since it was saved: {named}" in said()
    for total in (4, 5):
        session(tmp_path, total, **edit)
    assert said().count("overrode") == 3
    session(tmp_path, 6)
    assert said().count("overrode") == 3


def test_an_edit_that_took_effect_is_not_warned_of_then_or_later(tmp_path, said):
    session(tmp_path, 3)
    for total in (6, 9):
        session(tmp_path, total, lr=0.5, run_options={"skip": ["optimizer", "scheduler"]})
    assert "overrode" not in said()
    session(tmp_path, 9)
    assert "lr is" in said()


def test_a_removed_argument_that_comes_back_is_named(tmp_path, said):
    session(tmp_path, 1, warmup=5)
    session(tmp_path, 1)
    assert "args.warmup is 5, though the script no longer sets it." in said()


def test_the_record_goes_with_resume_from_and_with_a_copy(tmp_path, said):
    session(tmp_path / "first", 3)
    assert cli("copy", tmp_path / "first", tmp_path / "copy").code == 0
    session(tmp_path / "copy", 4)
    session(tmp_path / "second", 4, run_options={"resume_from": tmp_path / "first"})
    assert "overrode" not in said()
    session(tmp_path / "third", 4, clip=0.1, run_options={"resume_from": tmp_path / "first/checkpoint-3"})
    assert "saved: args.clip is 1.0, not 0.1." in said()


def test_a_checkpoint_without_its_record_gets_the_guess(tmp_path, said):
    session(tmp_path / "first", 1)
    shutil.copytree(tmp_path / "first/checkpoint-1", tmp_path / "alone")
    session(tmp_path / "second", 2, lr=0.5, run_options={"resume_from": tmp_path / "alone"})
    assert "lr is 0.01, not 0.5" in said()


def test_a_token_is_neither_printed_nor_recorded(tmp_path, said):
    session(tmp_path, 1, hf_token="first-secret")
    session(tmp_path, 2, hf_token="second-secret")
    assert "args.hf_token is <secret>, not <secret>" in said()
    assert "-secret" not in said()
    assert not any(b"secret" in data for data in read_files(tmp_path / ".restpoint").values())


@pytest.mark.parametrize("where", ["its weights", "its optimizer's state"])
def test_a_resume_from_a_run_that_diverged_names_the_way_back(tmp_path, said, where):
    state = tiny_state()
    weight = state["model"][0].weight
    with quiet_run(tmp_path, state, every=1, keep=1) as run:
        for step in run.steps(2):
            train_step(state)
            if step == 2:
                spoiled = weight.data if where == "its weights" else state["optimizer"].state[weight]["exp_avg_sq"]
                spoiled.fill_(float("inf"))
    with quiet_run(tmp_path, tiny_state()) as run:
        assert run.step == 2
    assert f"checkpoint-2 has NaN or Inf in {where}. checkpoint-1 is the last with finite weights" in said()
    assert restpoint.open(tmp_path, step=1).step == 1


def test_settings_beyond_the_size_of_a_record_do_not_cost_the_run_its_identity(tmp_path):
    for total in (1, 2):
        state = tiny_state() | {"table": {f"row {a}": dict.fromkeys(range(1000), 1) for a in range(40)}}
        with quiet_run(tmp_path, state, keep=1) as run:
            run.advance()
        assert [checkpoint.step for checkpoint in restpoint.checkpoints(tmp_path)] == [total]

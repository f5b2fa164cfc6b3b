"""Where a run starts: its own checkpoints, `init`, `resume_from` and `skip`."""

import shutil
import signal

import pytest
import torch

import restpoint
from restpoint import CheckpointError, MismatchError, Run
from support import processes
from support.comparing import copy_of, same, stored_state
from support.files import read_run_files
from support.runs import metric_rows, names, steps
from support.scripts.loops import script
from support.training import tiny_state, train, train_step


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    location = tmp_path_factory.mktemp("unbroken")
    assert processes.run(script, location, 10) == 0
    return location


def state_without_loader(location):
    """All but the loader's own record, which also counts the batches that workers fetched ahead."""
    return {key: value for key, value in stored_state(location).items() if key[1] != "data"}


@pytest.mark.parametrize(("at", "workers", "overlap"), [(2, 0, False), (5, 0, True), (7, 2, False), (10, 2, True)])
def test_a_killed_run_ends_where_an_unbroken_one_does(tmp_path, unbroken, at, workers, overlap):
    options = {"workers": workers, "overlap": overlap}
    assert processes.run(script, tmp_path, 10, send=[signal.SIGKILL], at=at, group=True, **options) == -signal.SIGKILL
    assert processes.run(script, tmp_path, 10, **options) == 0
    assert state_without_loader(tmp_path) == state_without_loader(unbroken)
    assert metric_rows(tmp_path) == metric_rows(unbroken)
    assert [row["step"] for row in metric_rows(tmp_path)] == list(range(1, 11))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_the_whole_group_finishes_the_step_and_saves(tmp_path, unbroken, number):
    assert processes.run(script, tmp_path, 10, workers=2, send=[number], at=4, group=True) == 128 + number
    assert steps(tmp_path) == [3, 4]
    assert processes.run(script, tmp_path, 10) == 0
    assert state_without_loader(tmp_path) == state_without_loader(unbroken)


def test_a_total_that_is_reached_trains_and_rewrites_nothing(tmp_path, said):
    train(tmp_path, 3)
    before = read_run_files(tmp_path)
    run, _ = train(tmp_path, 2)
    after = read_run_files(tmp_path)
    assert run.step == 3
    assert "already reached" in said()
    assert after.pop(".restpoint/start-000002.json")
    assert after == before


def test_init_gives_weights_while_the_run_is_empty(tmp_path, said):
    _, source = train(tmp_path / "source", 3)
    state = tiny_state(seed=1)
    state["model"].double()
    with Run(tmp_path / "run", state, init=tmp_path / "source") as run:
        assert (run.step, run.resumed_from, len(state["optimizer"].state)) == (0, None, 0)
        assert same(state["model"][0].weight.float(), source["model"][0].weight.float() + 0)
        run.advance()
    with Run(tmp_path / "run", state, init=tmp_path / "gone") as run:
        assert run.step == 1
    assert "cast from float32 to float64" in said()


def test_init_refuses_a_cast_that_overflows(tmp_path):
    state = tiny_state()
    state["model"][0].weight.data.fill_(70_000)
    with pytest.raises(MismatchError, match=r"0\.weight holds values that overflow float16"):
        Run(
            tmp_path / "run", {"model": tiny_state()["model"].half()}, init=restpoint.save(tmp_path / "c", state)
        ).__enter__()


def test_resume_from_branches_bit_for_bit(tmp_path, unbroken):
    before = read_run_files(unbroken)
    script(tmp_path, 10, resume_from=restpoint.open(unbroken, step=6), keep=1)
    assert steps(tmp_path) == [10]
    assert stored_state(tmp_path) == stored_state(unbroken)
    assert read_run_files(unbroken) == before


def test_resume_from_needs_a_step(tmp_path):
    with pytest.raises(CheckpointError, match="init"):
        train(tmp_path / "run", 1, resume_from=restpoint.save(tmp_path / "c", tiny_state()))


def new_head():
    model = tiny_state(seed=1)["model"]
    model[3] = torch.nn.Linear(8, 2)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "added": [0]}


def test_skip_starts_fresh_once_and_not_after_every_kill(tmp_path):
    _, first = train(tmp_path, 2)
    state = new_head()
    head = copy_of(state["model"][3])
    with Run(tmp_path, state, skip=["model.3", "added"]) as run:
        assert same(copy_of(state["model"][3]), head)
        assert same(copy_of(state["model"][0]), copy_of(first["model"][0]))
        assert [p in state["optimizer"].state for p in state["model"].parameters()] == [True] * 4 + [False] * 2
        for _ in run.steps(3):
            state["added"][0] += train_step(state).item()
    with Run(tmp_path, again := new_head(), skip=["model.3", "added"]):
        assert same(again["model"].state_dict(), state["model"].state_dict())
        assert again["added"] == state["added"]


def test_a_skip_that_names_nothing_is_refused(tmp_path):
    train(tmp_path, 1)
    with pytest.raises(MismatchError, match="optimiser"):
        train(tmp_path, 2, skip="optimiser")


def test_a_checkpoint_copied_into_an_empty_run_is_resumed_and_never_deleted(tmp_path, unbroken):
    shutil.copytree(unbroken / "checkpoint-6", tmp_path / "checkpoint-6")
    script(tmp_path, 10, keep=1)
    assert names(tmp_path) == ["checkpoint-10", "checkpoint-6"]
    assert stored_state(tmp_path) == stored_state(unbroken)


def test_a_run_whose_only_checkpoint_was_renamed_does_not_start_from_zero(tmp_path):
    train(tmp_path, 1)
    (tmp_path / "checkpoint-1").rename(tmp_path / "best")
    with pytest.raises(CheckpointError, match=r"best.*resume_from"):
        train(tmp_path, 2)
    assert train(tmp_path, 2, resume_from=tmp_path / "best")[0].resumed_from.step == 1


def test_init_does_not_restart_a_run_that_was_copied_without_its_hidden_folder(tmp_path):
    weights = restpoint.save(tmp_path / "weights", tiny_state())
    train(tmp_path / "run", 2, init=weights)
    shutil.rmtree(tmp_path / "run/.restpoint")
    assert train(tmp_path / "run", 3, init=weights)[0].resumed_from.step == 2


def test_skip_in_a_run_that_started_empty_resets_nothing_later(tmp_path):
    _, trained_state = train(tmp_path, 2, skip=["model.3"])
    _, resumed = train(tmp_path, 2, skip=["model.3"])
    assert same(resumed["model"].state_dict(), trained_state["model"].state_dict())


def test_skip_hits_only_what_it_names(tmp_path):
    def build(seed):
        model = tiny_state(seed)["model"]
        return {
            "model": model,
            "teacher": torch.nn.ModuleDict({"model": tiny_state(seed + 1)["model"]}),
            "best": model.state_dict(),
        }

    saved, fresh = build(0), build(5)
    before = copy_of(fresh["model"])
    restpoint.save(tmp_path / "c", saved).restore(fresh, skip=["model"])
    assert same(copy_of(fresh["model"]), before)
    assert same(copy_of(fresh["teacher"]), copy_of(saved["teacher"]))

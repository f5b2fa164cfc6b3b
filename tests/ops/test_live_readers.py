"""Readers beside a live run, which prunes what they are reading."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import restpoint
from restpoint import Keep, NotFoundError
from restpoint._native import scan
from restpoint._stores import LocalStore
from support.cli import cli
from support.runs import steps


class Live:
    """A run in this process, whose weights are its step."""

    def __init__(self, run, state, monkeypatch):
        self._run, self._state, self._monkeypatch = run, state, monkeypatch

    def save(self):
        self._state["model"].weight.data.fill_(self._run.step + 1)
        self._run.advance()
        self._run.wait()

    def save_before_reading(self, ending, times=1):
        """Save, and so prune, just before the newest checkpoint's file with this ending is read."""
        left, real = [True] * times, LocalStore.read_into

        def read_into(store, key, *arguments):
            is_newest = f"run/checkpoint-{self._run.step}/" in store.locate(key)
            if left and is_newest and key.endswith(ending) and not self._run._checkpointer.on_background_thread():
                left.pop()
                self.save()
            return real(store, key, *arguments)

        self._monkeypatch.setattr(LocalStore, "read_into", read_into)


def new_state():
    return {"model": torch.nn.Linear(2, 2), "moments": torch.zeros(4)}


@pytest.fixture
def live(request, tmp_path, monkeypatch):
    state, keep = new_state(), getattr(request, "param", 1)
    with restpoint.Run(tmp_path / "run", state, every=1, keep=keep, progress=False, signals=False) as run:
        live = Live(run, state, monkeypatch)
        live.save()
        yield live


@pytest.mark.parametrize("opened", ["its summary", "its manifest"])
def test_a_pruned_checkpoint_is_gone_and_not_damaged(live, tmp_path, opened):
    checkpoint = restpoint.checkpoints(tmp_path / "run")[0]
    if opened == "its manifest":
        checkpoint.weights()
    live.save()
    uses = [checkpoint.verify, lambda: checkpoint.restore(new_state()), lambda: dict(checkpoint.weights())]
    for use in (*uses, lambda: checkpoint.export(tmp_path / "out")):
        with pytest.raises(NotFoundError, match="checkpoint-1 is gone: its run pruned it"):
            use()


@pytest.mark.parametrize("live", [Keep(last=2, full=1)], indirect=True)
def test_a_stripped_checkpoint_still_gives_its_weights(live, tmp_path):
    checkpoint = restpoint.open(tmp_path / "run")
    live.save()
    assert checkpoint.weights()["weight"].unique().tolist() == [1]
    with pytest.raises(NotFoundError, match="stripped its training state"):
        checkpoint.verify()


@pytest.mark.parametrize("live", [Keep(last=2, full=1)], indirect=True)
def test_a_checkpoint_that_is_deleted_while_we_ask_whether_it_was_stripped_is_gone(live, tmp_path, monkeypatch):
    def size(store, key, real=LocalStore.size):
        if key == "restpoint.thinned.json" and left:
            left.pop()
            live.save()
        return real(store, key)

    checkpoint, left = restpoint.open(tmp_path / "run"), [True]
    live.save()
    monkeypatch.setattr(LocalStore, "size", size)
    with pytest.raises(NotFoundError, match="is gone"):
        checkpoint.verify()


def test_a_replaced_checkpoint_is_not_damaged(tmp_path):
    weights = restpoint.save(tmp_path / "one", new_state()).weights()
    shutil.rmtree(tmp_path / "one")
    restpoint.save(tmp_path / "one", new_state())
    with pytest.raises(NotFoundError, match="was replaced"):
        dict(weights)


def test_another_tools_checkpoint_that_is_rotated_away_is_gone(tmp_path):
    save_file(new_state()["model"].state_dict(), tmp_path / "epoch_1.safetensors")
    weights = restpoint.open(tmp_path).weights()
    (tmp_path / "epoch_1.safetensors").unlink()
    with pytest.raises(NotFoundError, match="is gone"):
        dict(weights)


def test_a_restore_that_loses_its_checkpoint_midway_says_that_the_state_is_spoilt(live, tmp_path):
    live.save_before_reading("model.safetensors")
    with pytest.raises(NotFoundError, match=r"(?s)is gone.*partly overwritten"):
        restpoint.open(tmp_path / "run").restore(new_state())


@pytest.mark.parametrize("command", ["show", "verify", "diff", "export", "copy", "copy one"])
def test_a_command_that_was_given_the_run_moves_on(live, tmp_path, command):
    run, out = tmp_path / "run", tmp_path / "out"
    restpoint.save(tmp_path / "other", new_state())
    live.save_before_reading("values.json" if command == "show" else "model.safetensors", times=2)
    arguments = {"diff": [tmp_path / "other"], "export": [out], "copy": [out], "copy one": [out, "--step", "latest"]}
    done = cli(command.split()[0], run, *arguments.get(command, []), "--json")
    assert done.code == (command == "diff"), done
    if command in ("show", "verify", "diff"):
        assert str(run / "checkpoint-3") in done.out
    else:
        (file,) = out.rglob("model.safetensors")
        assert load_file(file)["weight"].unique().tolist() == [3]
        assert cli("verify", out).code == 0


@pytest.mark.parametrize("named", [["run/checkpoint-1"], ["run", "--step", 1]])
def test_a_command_that_was_given_the_checkpoint_takes_no_other(live, tmp_path, named):
    live.save_before_reading("model.safetensors")
    done = cli("export", tmp_path / named[0], tmp_path / "out", *named[1:])
    assert (done.code, "checkpoint-1 is gone" in done.err, (tmp_path / "out").exists()) == (2, True, False)


def test_a_copy_that_never_catches_up_fails(live, tmp_path):
    live.save_before_reading("model.safetensors", times=99)
    done = cli("copy", tmp_path / "run", tmp_path / "out")
    assert (done.code, "5 times in a row" in done.err, steps(tmp_path / "out")) == (2, True, [])


@pytest.mark.parametrize("live", [Keep(lowest={"loss": 1})], indirect=True)
def test_a_copy_that_gets_only_older_checkpoints_says_so(live, tmp_path, said):
    live._run.log(loss=0)
    live.save()
    live._run.log(loss=1)
    real = live.save
    live.save = lambda: (real(), live._run.log(loss=1), live._run.wait())
    live.save_before_reading("model.safetensors", times=99)
    done = cli("copy", tmp_path / "run", tmp_path / "out", "--json")
    assert (done.code, steps(tmp_path / "out")) == (0, [1])
    assert [one["name"] for one in done.json["checkpoints"] if one["result"] == "copied"] == ["checkpoint-1"]
    assert "Only older checkpoints were copied" in said()


def test_a_copy_of_a_run_whose_checkpoints_are_all_on_record_as_damaged_fails(run, tmp_path):
    for folder in run.glob("checkpoint-*"):
        (folder / "restpoint.damaged.json").write_text('{"cause": "It is cut off."}')
    done = cli("copy", run, tmp_path / "out")
    assert (done.code, "No checkpoint of" in done.err) == (1, True)


def test_a_scan_that_a_prune_overtakes_does_not_find_the_run_empty(live, tmp_path, monkeypatch):
    def sort_in(run_index, name, real=scan._sort_in):
        if name == "checkpoint-1" and steps_before.pop():
            live.save()
        real(run_index, name)

    steps_before = [False, True]
    monkeypatch.setattr(scan, "_sort_in", sort_in)
    assert restpoint.open(tmp_path / "run").step == 2

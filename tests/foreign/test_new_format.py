"""A new format is one class and one line in FORMATS. The commands and a resume then work with no other change."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import restpoint
from restpoint._foreign.base import ForeignReader, LatestFile
from restpoint._foreign.containers import TorchSaveFile, UnguardedFile
from restpoint._foreign.contents import state_entry, weights_entry
from restpoint._foreign.formats import FORMATS
from restpoint._foreign.weights import read_weights
from restpoint._format.dtypes import DTYPES
from restpoint._format.reader import RNG_ENTRY, Traits
from restpoint._format.tensors import Region, StoredChunk, StoredTensor
from support.cli import cli
from support.comparing import assert_same_state, copy_of_state
from support.files import flip_tensor_bit
from support.foreign import training_state
from support.training import quiet_run


class ToyFolderReader(ForeignReader):
    kind = "toy"
    traits = Traits(continuable=True, saves_all_it_has=True)
    latest_file = LatestFile("newest.txt", "step_")

    def __init__(self, folder):
        super().__init__(folder)
        self.step = int(folder.name.removeprefix("step_"))

    @classmethod
    def recognises_folder(cls, folder):
        return folder.has("toy.safetensors")

    def _check_finished(self):
        if not self.folder.has("DONE"):
            raise self.folder.damaged("DONE", "is missing")

    def read_entries(self):
        yield read_weights(self.folder, "toy.safetensors", "model")
        files = [TorchSaveFile("rest.pt", self.folder)]
        yield state_entry("optimizer", "optimizer", lambda: self._rest()["opt"], files)
        yield state_entry("scheduler", "scheduler", lambda: self._rest()["lr"], files)
        yield state_entry(RNG_ENTRY, "rng", lambda: [self._rest()["dice"]], files)

    def convert_state(self, role, value):
        if role == "rng":
            return {"python": value["py"], "numpy": value["np"], "torch": value["pt"]}
        return value["wrapped"] if role == "scheduler" else value

    def _rest(self):
        return self.folder.torch_file("rest.pt").value


class ToyFileReader(ForeignReader):
    """The file is b"TOY!", a step of four bytes, and one float32 vector."""

    kind = "toy-file"
    suffixes = (".toy",)

    def __init__(self, folder, key):
        super().__init__(folder, key)
        self._blob = folder.blob(key)
        self.step = int.from_bytes(self._blob.read(4, 4), "little")

    @classmethod
    def recognises_file(cls, folder, key):
        return folder.head(key).startswith(b"TOY!")

    def read_entries(self):
        shape = ((self._blob.size - 8) // 4,)
        vector = StoredTensor(DTYPES["F32"], shape, [StoredChunk(Region.whole(shape), self._blob, 8)])
        yield weights_entry("model", {"vector": vector})

    def other_containers(self):
        return [UnguardedFile(self._blob.key, "a toy file")]


@pytest.fixture(autouse=True)
def registered():
    FORMATS[:0] = [ToyFolderReader, ToyFileReader]
    yield
    del FORMATS[:2]


def save_toy_folder(run, step):
    state, folder = training_state(steps=step), run / f"step_{step}"
    folder.mkdir(parents=True)
    save_file({name: t.clone() for name, t in state["model"].state_dict().items()}, folder / "toy.safetensors")
    dice = {"py": random.getstate(), "np": np.random.get_state(), "pt": torch.get_rng_state()}
    rest = {"opt": state["optimizer"].state_dict(), "lr": {"wrapped": state["scheduler"].state_dict()}, "dice": dice}
    torch.save(rest, folder / "rest.pt")
    (folder / "DONE").touch()
    (run / "newest.txt").write_text(folder.name)
    return state


def save_toy_file(path, step, values):
    path.write_bytes(b"TOY!" + step.to_bytes(4, "little") + np.array(values, "<f4").tobytes())


def test_a_folder_format_is_opened_listed_and_shown(tmp_path):
    save_toy_folder(tmp_path, 2)
    save_toy_folder(tmp_path, 10)
    assert [found.step for found in restpoint.checkpoints(tmp_path)] == [2, 10]
    assert [restpoint.open(tmp_path / path).step for path in ("", "newest.txt", "step_2/rest.pt")] == [10, 10, 2]
    shown = cli("show", tmp_path, "--json").json
    assert (shown["kind"], shown["step"], shown["files"]) == ("toy", 10, 3)
    assert [entry["role"] for entry in shown["entries"]] == ["weights", "optimizer", "scheduler", "rng"]


def test_a_folder_format_is_verified(tmp_path):
    state = save_toy_folder(tmp_path, 2)
    found = {check.name: check.outcome for check in restpoint.open(tmp_path).verify()}
    assert found == {"files": "passed", "zip CRCs": "passed", "checksums": "not checked", "finite values": "passed"}
    flip_tensor_bit(tmp_path / "step_2/rest.pt", state["optimizer"].state_dict()["state"][0]["exp_avg"])
    with pytest.raises(restpoint.DamagedError, match=r"rest\.pt fails the zip CRC"):
        restpoint.open(tmp_path).verify()


@pytest.mark.parametrize("fault", ["no DONE", "not announced"])
def test_an_unfinished_save_of_a_folder_format_is_passed_over(tmp_path, fault):
    save_toy_folder(tmp_path, 2)
    save_toy_folder(tmp_path, 4)
    if fault == "no DONE":
        (tmp_path / "step_4/DONE").unlink()
    else:
        (tmp_path / "newest.txt").write_text("step_2")
    assert restpoint.open(tmp_path).step == 2


def test_a_run_continues_from_a_format_that_says_it_may(tmp_path):
    old = save_toy_folder(tmp_path, 3)
    draws = (random.random(), np.random.rand(), torch.rand(1).item())
    new = training_state(1, steps=0)
    with quiet_run(tmp_path, new) as run:
        assert run.step == 3
        assert (random.random(), np.random.rand(), torch.rand(1).item()) == draws
    assert_same_state(new, copy_of_state(old))


def test_a_file_format_is_opened_listed_shown_and_verified(tmp_path):
    save_toy_file(tmp_path / "ckpt-1.toy", 1, [1, 2, 3])
    save_toy_file(tmp_path / "ckpt-2.toy", 2, [4, np.nan])
    assert [found.step for found in restpoint.checkpoints(tmp_path)] == [1, 2]
    shown = cli("show", tmp_path / "ckpt-1.toy", "--json").json
    assert (shown["kind"], shown["values"], shown["file_bytes"]) == ("toy-file", 3, 20)
    found = {check.name: check.outcome for check in restpoint.open(tmp_path, step=1).verify()}
    assert found == {"files": "passed", "checksums": "not checked", "finite values": "passed"}
    with pytest.raises(restpoint.DamagedError, match="NaN"):
        restpoint.open(tmp_path).verify()


def test_a_run_does_not_continue_from_a_format_that_does_not_say_so(tmp_path):
    save_toy_file(tmp_path / "ckpt-1.toy", 1, [1, 2, 3])
    with (
        pytest.raises(restpoint.CheckpointError, match="is a toy-file checkpoint"),
        quiet_run(tmp_path, training_state()),
    ):
        pass

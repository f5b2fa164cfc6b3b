"""`verify` and `show` go by what a file holds, and say what they did not read."""

import argparse
import json
import math

import pytest
import torch
from safetensors.torch import save_file

import restpoint
from support.cli import cli
from support.files import flip_tensor_bit


def net():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))


def checks(path):
    (verdict,) = cli("verify", path, "--json").json["checkpoints"]
    return {check["name"]: (check["outcome"], check["detail"]) for check in verdict["checks"]}


def training_checkpoint(kind):
    optimizer = {"state": {0: {"exp_avg": torch.full((4, 4), math.nan)}}, "param_groups": [{"params": [0]}]}
    if kind == "lightning":
        return {"state_dict": net().state_dict(), "optimizer_states": [optimizer], "global_step": 7}
    return {"model": net().state_dict(), "ema": net().state_dict(), "optimizer": optimizer, "step": 7}


@pytest.mark.parametrize("kind", ["lightning", "torch"])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors", "diffusion_pytorch_model.bin"])
def test_a_name_hides_neither_the_step_nor_the_optimizer(tmp_path, kind, name):
    saved = training_checkpoint(kind)
    torch.save(saved, tmp_path / name)
    for path in (tmp_path, tmp_path / name):
        shown = cli("show", path, "--json").json
        assert (shown["kind"], shown["step"]) == (kind, 7)
        assert checks(path)["finite values"] == ("failed", "NaN in optimizer: state.0.exp_avg")
        weights = restpoint.open(path).weights()
        assert torch.equal(weights["0.weight"], saved.get("model", saved.get("state_dict"))["0.weight"])


def test_torchscript_weights_are_read_and_its_constants_are_not_checked(tmp_path):
    model = net().eval()
    model[0].weight.data[0, 0] = math.nan
    torch.jit.script(model).save(tmp_path / "scripted.jit")
    assert checks(tmp_path / "scripted.jit")["finite values"] == ("failed", "NaN in 0.weight")
    assert restpoint.open(tmp_path / "scripted.jit").weights().keys() == model.state_dict().keys()
    torch.jit.freeze(torch.jit.script(model)).save(tmp_path / "frozen.pt")
    found = checks(tmp_path / "frozen.pt")
    assert (found["finite values"][0], found["other tensors"][0]) == ("not checked", "not checked")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert restpoint.open(tmp_path).location == str(tmp_path / "weights.pt")


@pytest.mark.parametrize("legacy", [False, True])
def test_tensors_inside_an_object_are_not_called_finite(tmp_path, legacy):
    saved = {"model": net().state_dict(), "ema": argparse.Namespace(shadow=[torch.full((4,), math.nan)] * 2)}
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=not legacy)
    found = checks(tmp_path / "a.pt")
    assert found["finite values"][0] == "not checked"
    assert "1 in a.pt" in found["other tensors"][1]
    del saved["ema"].shadow
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=not legacy)
    assert checks(tmp_path / "a.pt")["finite values"][0] == "passed"


def test_two_tensors_with_one_dotted_path_are_both_read(tmp_path):
    state = {"a.b": torch.full((2,), math.nan), "a": {"b": torch.zeros(2)}}
    torch.save({"model": net().state_dict(), "optimizer": {"state": state, "param_groups": []}}, tmp_path / "a.pt")
    assert checks(tmp_path / "a.pt")["finite values"][0] == "failed"


def test_other_files_of_tensors_are_named_and_never_stand_for_their_folder(tmp_path):
    (tmp_path / "2_Dense").mkdir()
    for name in ("model.safetensors", "2_Dense/model.safetensors", "spare.weights"):
        save_file(net().state_dict(), tmp_path / name)
    (tmp_path / "model.onnx").write_bytes(b"\x08\x07")
    (tmp_path / "log.json").write_text('{"loss": 1}\n{"loss": 2}\n')
    outcome, detail = checks(tmp_path)["other files"]
    assert outcome == "not checked"
    assert sorted(detail.rpartition(": ")[2].split(", ")) == [
        "2_Dense/model.safetensors",
        "model.onnx",
        "spare.weights",
    ]
    assert cli("verify", tmp_path).code == 0
    done = cli("verify", tmp_path / "model.onnx")
    assert (done.code, "model.onnx is not a checkpoint in any format" in done.err) == (2, True)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "pytorch_model.bin", "checkpoint-10/stray.pt"])
def test_a_bad_lone_file_is_not_blamed_on_its_folder(run, name):
    weights = net().state_dict()
    torch.save(weights, run / name)
    flip_tensor_bit(run / name, weights["0.weight"])
    assert f"{run / name} fails the zip CRC" in cli("verify", run / name).out
    (run / name).write_bytes(b"")
    done = cli("show", run / name)
    assert (done.code, done.err) == (1, f"restpoint: {run / name} is empty.\n")


@pytest.mark.parametrize("options", [["--step", "best"], ["--step", 7], ["--step", "lowest:typo"], ["--device", "cpu"]])
def test_a_bad_option_is_not_blamed_on_the_run(run, options):
    done = cli("verify", run, *options)
    assert (done.code, done.out, "damaged" in done.err) == (2, "", False)


def test_json_has_all_of_the_metadata_and_the_hyperparameters(tmp_path):
    metadata = {f"key {number}": "x" * 3000 for number in range(300)}
    save_file(net().state_dict(), tmp_path / "a.safetensors", metadata)
    assert cli("show", tmp_path / "a.safetensors", "--json").json["details"]["metadata"] == metadata
    deep = json.loads("[" * 30 + "1" + "]" * 30)
    settings = {"labels": [f"label {number}" for number in range(5000)], "deep": deep}
    torch.save({"model": net().state_dict(), "settings": settings, "keys": {1: "a", "1": "b"}}, tmp_path / "a.pt")
    details = cli("show", tmp_path / "a.pt", "--json").json["details"]
    assert details == {"settings": settings, "keys": {"1": "a", "1 (2)": "b"}}
    restpoint.save(tmp_path / "ours", {"settings": settings})
    (entry, _) = cli("show", tmp_path / "ours", "--json").json["entries"]
    assert entry["preview"] == repr(settings)
    assert max(map(len, cli("show", tmp_path / "ours").out.splitlines())) < 300


def test_objects_that_hold_each_other_are_shown_in_bounded_space(tmp_path):
    nodes = [argparse.Namespace(number=number) for number in range(14)]
    for node in nodes:
        node.others = list(nodes)
    torch.save({"model": net().state_dict(), "graph": nodes[0], "last": "end"}, tmp_path / "a.pt")
    assert cli("show", tmp_path / "a.pt", "--json").json["details"]["last"] == "end"


def test_no_two_rows_have_one_label(tmp_path):
    long = {"p" * 70 + middle + "q" * 70: middle for middle in "ab"}
    saved = {"model": net().state_dict(), "step": 3, "kind": "mine", "a.b": 1, "a": {"b": 2}, "long": long}
    torch.save(saved, tmp_path / "a.pt")
    rows = cli("show", tmp_path / "a.pt").out.partition("\n\n")[0].splitlines()[1:]
    labels = [row.partition("  ")[0] for row in rows]
    assert len(labels) == len(set(labels)) == 11
    assert {"kind", "details.kind", "a.b", "a.b (2)"} <= set(labels)

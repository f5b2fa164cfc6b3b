"""What ships beside the weights: processors, bundles, and provenance."""

import getpass
import hashlib
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import restpoint
from restpoint._export.configs import redacted
from support import models
from support.cli import cli
from support.comparing import assert_same_weights
from support.exports import export, make_repository, provenance, run_script
from support.files import read_files, read_json, tensors_in
from support.models import saved
from support.processes import ROOT


def marked(folder, mark):
    tokenizer = models.tokenizer()
    tokenizer.add_tokens([mark])
    tokenizer.chat_template = mark
    tokenizer.save_pretrained(folder)
    return folder


def test_the_processor_comes_from_the_checkpoint_then_the_option_then_the_base(weights_file, base, tmp_path, out):
    given = marked(models.publish(models.gpt2(n_layer=1), tmp_path / "given"), "<given>")
    export(weights_file, out, base=base, processor=given)
    assert "<given>" in (out / "tokenizer.json").read_text()
    assert read_json(out / "config.json")["n_layer"] == 2
    restpoint.save(tmp_path / "checkpoint", {"model": models.gpt2(), "tokenizer": models.tokenizer()})
    export(tmp_path / "checkpoint", out, base=base, processor=given, overwrite=True)
    assert "<given>" not in (out / "tokenizer.json").read_text()
    assert not (out / "chat_template.jinja").exists()
    assert provenance(out)["processor"]["from"] == "the checkpoint"


@pytest.mark.parametrize("damage", ["no files", "no vocabulary", "pointer"])
def test_a_processor_that_cannot_be_had_fails_the_export(damage, weights_file, base, tmp_path, out):
    stock = shutil.copytree(base, tmp_path / "stock")
    for file in stock.glob("tokenizer*" if damage == "no files" else "tokenizer.json"):
        file.unlink()
    if damage == "pointer":
        (stock / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    for flags in (["--base", stock], ["--base", base, "--processor", stock]):
        done = cli("export", weights_file, out, *flags)
        assert done.code == 1
        assert "--no-processor" in done.err
        assert not out.exists()
    assert cli("export", weights_file, out, "--base", stock, "--no-processor").code == 0
    assert not list(out.glob("tokenizer*"))


def test_a_tokenizer_of_bytes_needs_no_vocabulary(weights_file, base, tmp_path, out):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(tmp_path / "bytes")
    export(weights_file, out, base=base, processor=tmp_path / "bytes")
    assert read_json(out / "tokenizer_config.json")["tokenizer_class"] == "ByT5Tokenizer"


def test_a_vision_language_model_never_ships_with_only_a_tokenizer(tmp_path, out, said):
    restpoint.save(tmp_path / "checkpoint", {"model": models.llava(), "tokenizer": models.tokenizer()})
    with pytest.raises(restpoint.CheckpointError, match="no image processor"):
        export(tmp_path / "checkpoint", out)
    models.llava_processor().image_processor.save_pretrained(tmp_path / "images")
    with pytest.raises(restpoint.CheckpointError, match="no vocabulary"):
        export(tmp_path / "checkpoint", out, processor=tmp_path / "images")
    models.llava_processor().save_pretrained(tmp_path / "whole")
    export(tmp_path / "checkpoint", out, processor=tmp_path / "whole")
    assert read_files(tmp_path / "whole").items() < read_files(out).items()
    assert "All processor files come from processor=" in said()


def test_an_existing_path_wins_over_a_hub_id(weights_file, base, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["./tok", "models/tok", "gpt2"]):
        marked(Path(name), f"<{number}>")
        export(weights_file, out, base=base, processor=name, overwrite=True)
        assert (out / "chat_template.jinja").read_text() == f"<{number}>"
        assert provenance(out)["processor"]["repository"] is None


@pytest.fixture
def stock(tmp_path):
    """A model with a vision tower in a folder, and among its weights."""
    tower = {"model.visual.proj.weight": torch.ones(2, 3), "model.visual.norm.weight": torch.ones(2)}
    (tmp_path / "stock" / "tower").mkdir(parents=True)
    save_file(tower, tmp_path / "stock" / "tower" / "model.safetensors", {"by": "its maker"})
    save_file(tower | {"model.text.weight": torch.ones(1, 1)}, tmp_path / "stock" / "model.safetensors")
    (tmp_path / "stock" / "tower" / "config.json").write_text('{"width": 2}')
    (tmp_path / "stock" / "config.json").write_text('{"width": 99, "image_token_id": 0, "other": 1}')
    return tmp_path / "stock"


@pytest.mark.parametrize("given", ["", "tower"])
def test_a_bundle_is_a_byte_copy_whose_config_stands_alone(given, weights_file, stock, out):
    flags = ["--bundle", f"tower={stock / given}", "--bundle-keys"]
    assert "has depth" in cli("export", weights_file, out, *flags, "tower=width,depth").err
    assert cli("export", weights_file, out, *flags, "tower=width,image_token_id").code == 0
    assert read_files(out)["tower/model.safetensors"] == read_files(stock)["tower/model.safetensors"]
    assert read_json(out / "tower" / "config.json") == {"width": 2, "image_token_id": 0}
    assert provenance(out)["bundles"] == {
        "tower": {"repository": None, "commit": None, "bundled": True, "trained": False}
    }


@pytest.mark.parametrize("has_tower", [False, True])
def test_a_tower_that_was_trained_ships_in_place_of_the_stock_one(has_tower, stock, tmp_path, out):
    value = 7.0 if has_tower else 1.0
    tower = {"proj.weight": torch.full((2, 3), value), "norm.weight": torch.full((2,), value)}
    text = {"lm.text.weight": torch.zeros(2, 2)}
    whole = text | {f"lm.visual.{name}": tensor for name, tensor in tower.items()}
    source = saved(whole if has_tower else text, tmp_path / "last.pt")
    flags = ["--bundle", f"visual={stock}", "--bundle-into", "visual:model.visual.=lm.visual."]
    assert cli("export", source, out, *flags).code == 0
    assert_same_weights(tensors_in(out), whole)
    export(source, out, bundle={"tower": stock}, overwrite=True)
    assert_same_weights(tensors_in(out / "tower"), {f"model.visual.{name}": tensor for name, tensor in tower.items()})
    assert provenance(out)["bundles"]["tower"]["trained"] is has_tower


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_cosmos_example_makes_its_layouts(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "export_cosmos3_edge.py"))
    example["main"]([str(tmp_path)])
    with_tower, without, merged = (tmp_path / name for name in ("with-tower", "without-tower", "merged-tower"))
    weights = tensors_in(with_tower)
    assert all(name.startswith("model.net.") for name in weights)
    assert provenance(with_tower)["source"]["ema"]
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}
    key = "vision_encoder/model.safetensors"
    assert read_files(with_tower)[key] == read_files(tmp_path / "base")[key]
    config = read_json(with_tower / "vision_encoder" / "config.json")
    assert config.keys() == {*example["TOWER_KEYS"]}
    assert config["vision_start_token_id"] == 0

    def sees(folder):
        return read_json(folder / "config.json")["model"]["config"]["vlm_config"]["model_instance"]["config"]

    assert sees(with_tower)["include_visual"] is True
    assert sees(without)["include_visual"] is False
    assert not (without / "vision_encoder").exists()
    assert not provenance(without)["bundles"]["vision_encoder"]["bundled"]
    assert tensors_in(merged).keys() - weights.keys() == {"model.net.language_model.visual.patch_embed.weight"}
    assert all((folder / "tokenizer.json").exists() for folder in (with_tower, without, merged))


def test_provenance_has_each_files_sha256_and_nothing_private(weights_file, base, stock, tmp_path, out, said):
    leaky = shutil.copytree(base, tmp_path / "leaky")
    token = "hf_" + "x" * 30
    config = read_json(leaky / "config.json") | {
        "_name_or_path": str(tmp_path),
        "hub_token": token,
        "data": "/data/set",
    }
    (leaky / "config.json").write_text(json.dumps(config))
    (leaky / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_file": f"{tmp_path}/t", "name_or_path": "org/name"})
    )
    nested = {"paths": [{"train": "/data/other"}], "model": "org/name", "api_key": "abc"}
    export(weights_file, out, base=leaky, bundle={"tower": stock}, set={"notes": nested})
    files = read_json(out / "restpoint.json")["contents"]["files"]
    assert {file["name"]: file["sha256"] for file in files} == {
        key: hashlib.sha256((out / key).read_bytes()).hexdigest() for key in read_files(out) if key != "restpoint.json"
    }
    for key in read_files(out):
        assert not any(word.encode() in (out / key).read_bytes() for word in (str(tmp_path), token)), key
    manifest = (out / "restpoint.json").read_text()
    assert "/data" not in manifest
    assert f'"{getpass.getuser()}"' not in manifest
    notes = provenance(out)["options"]["set"]["notes"]
    assert notes == {"paths": [{"train": "<local path>"}], "model": "org/name", "api_key": "<secret>"}
    assert read_json(out / "tokenizer_config.json") == {"name_or_path": "org/name"}
    assert "still holds what looks like a local path or a secret, in data, notes.paths.0.train" in said()


@pytest.mark.parametrize(
    "text", ["/home/a", "~/x", "./x", "../x", "a/b/c", "--data=/mnt/d/x", "C:\\x", "https://u:p@h/x"]
)
def test_paths_and_secrets_are_told_from_other_text(text):
    assert redacted(text).startswith("<")
    assert redacted(["org/name", "</s>", "model.net.", "gelu"]) == ["org/name", "</s>", "model.net.", "gelu"]


def test_the_commit_is_the_training_codes_not_the_exporters(tmp_path, out):
    from support import processes

    repository = tmp_path / "code"
    commit = make_repository(repository)
    assert processes.run(run_script, repository / "train.py", tmp_path / "checkpoint") == 0
    export(tmp_path / "checkpoint", out)
    assert provenance(out)["code"] == {"commit": commit, "dirty": False}
    assert provenance(out)["restpoint"] == restpoint.__version__


@pytest.mark.parametrize("state", ["alone", "tied", "in a wrapper", "beside a critic", "beside the teacher"])
def test_a_bundle_is_never_replaced_by_the_model_itself(state, base, tmp_path, out):
    student, teacher = models.gpt2(seed=1), models.gpt2()
    source = {
        "alone": {"model": student},
        "tied": {"model": {name: tensor.clone() for name, tensor in student.state_dict().items()}},
        "in a wrapper": {"model": torch.nn.ModuleDict({"net": student})},
        "beside a critic": {"model": student, "critic": models.gpt2(seed=2)},
        "beside the teacher": {"model": torch.nn.ModuleDict({"student": student, "frozen": teacher})},
    }[state]
    restpoint.save(tmp_path / "checkpoint", source)
    export(tmp_path / "checkpoint", out, bundle={"teacher": base}, no_processor=True)
    assert read_files(out)["teacher/model.safetensors"] == read_files(base)["model.safetensors"]


def test_a_model_that_has_the_bundles_name_is_that_bundle(base, tmp_path, out):
    restpoint.save(tmp_path / "checkpoint", {"model": models.gpt2(seed=1), "teacher": models.gpt2(seed=2)})
    export(tmp_path / "checkpoint", out, bundle={"teacher": base}, no_processor=True)
    assert_same_weights(models.loaded(out / "teacher"), models.gpt2(seed=2))


def test_buckets_and_credentials_in_a_config_are_reported(weights_file, base, out, said):
    buckets = {"vae": "s3://team/vae.pth", "data": ["gs://team/set"], "url": "https://team.s3.amazonaws.com/x"}
    private = {"credential_path": "credentials/s3", "login": "conf/gcs.secret", "api_key": "abc"}
    harmless = {"name": "org/name", "eos_token": "</s>", "secret_key": "", "paper": "https://arxiv.org/abs/1"}
    export(weights_file, out, base=base, set={"notes": buckets | private | harmless})
    assert "names a bucket, in notes.vae, notes.data.0, notes.url." in said()
    assert "a secret, in notes.credential_path, notes.login, notes.api_key." in said()
    assert not any(word in json.dumps(provenance(out)) for word in ("team", "credentials/", "gcs", "abc"))

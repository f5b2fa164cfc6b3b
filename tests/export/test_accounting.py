"""Each tensor, set of weights, file and folder of the checkpoint and the base ships, or is named with the reason."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import restpoint
from restpoint._export.left_out import Reason
from support import models
from support.cli import cli
from support.comparing import assert_same_weights
from support.exports import export, provenance
from support.files import read_files, read_json, tensors_in
from support.models import loaded, saved

TOKEN = "hf_" + "a1" * 17


def left_out(folder, place):
    """Each name that the provenance lists for a place, with its reason."""
    reasons = {reason.text: reason for reason in Reason}
    rows = [row for row in provenance(folder)["left_out"] if row["from"] == place]
    return {name: reasons[row["reason"]] for row in rows for name in row["names"]}


def fill(folder, files):
    for key, content in files.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / key).write_text(content)
        elif key.endswith(".safetensors"):
            save_file(content, folder / key)
        else:
            saved(content, folder / key)
    return folder


def with_tensors(folder, extra):
    save_file(tensors_in(folder) | extra, folder / "model.safetensors", {"format": "pt"})
    return folder


def llama(seed=0, head="LlamaForCausalLM", **settings):
    torch.manual_seed(seed)
    return getattr(transformers, head)(transformers.LlamaConfig(**models.text_sizes() | settings))


def test_a_base_as_the_hub_has_it(weights_file, base, tmp_path, out, said):
    state = models.gpt2().state_dict()
    ships = {
        "LICENSE": "MIT",
        "spk_dict.pt": {"voice": torch.ones(2)},
        "presets/fast/settings.yaml": "steps: 4",
        "codec/config.json": "{}",
        "presets/slow_config.json": "[1, 2]",
        "codec/model.safetensors": {"w": torch.ones(2, 2)},
    }
    stays = {
        "README.md": ("The base", Reason.MODEL_CARD),
        ".gitattributes": ("", Reason.HIDDEN),
        "pytorch_model.bin": (state, Reason.OTHER_FORMAT),
        "tf_model.h5": ("", Reason.OTHER_FORMAT),
        "gpt2-small.pth": (state, Reason.LIKELY_COPY),
        "onnx/model.onnx": ("", Reason.OTHER_FORMAT),
        "fp16/model.safetensors": (tensors_in(base), Reason.OTHER_VERSION),
        "adapter_config.json": ("{}", Reason.ADAPTER_FILES),
    }
    stock = fill(shutil.copytree(base, tmp_path / "stock"), ships | {key: what for key, (what, _) in stays.items()})
    fill(stock, {"codec/pytorch_model.bin": {"w": torch.ones(2, 2)}})
    export(weights_file, out, base=stock)
    assert read_files(out).keys() == {*read_files(base), *ships, "restpoint.json"}
    assert all(read_files(out)[key] == read_files(stock)[key] for key in ships)
    wanted = {"".join(key.partition("/")[:2]): reason for key, (_, reason) in stays.items()}
    wanted |= {"model.safetensors": Reason.REPLACED, "codec/pytorch_model.bin": Reason.OTHER_FORMAT}
    assert left_out(out, "the base") == wanted
    assert left_out(out, "the checkpoint") == {"lm_head.weight": Reason.TIED}
    assert all(name in said() for name in [*wanted, *ships])
    assert cli("verify", out).code == 0
    unwanted = ["codec/", "presets/fast/settings.yaml"]
    export(weights_file, out, base=stock, without=unwanted, overwrite=True)
    assert read_files(out).keys() & ships.keys() == {"LICENSE", "spk_dict.pt", "presets/slow_config.json"}
    assert [name for name, reason in left_out(out, "the base").items() if reason == Reason.ASKED] == unwanted
    assert "no such module" in cli("export", weights_file, tmp_path / "x", "--base", stock, "--without", "codec/x").err


def test_an_output_folder_ships_what_is_not_training_state_or_private(base, tmp_path, out, said):
    ships = {"README.md": "Mine", "labels.txt": "a\nb", "value_head.bin": {"w": torch.ones(1, 2)}, "hooks.py": ""}
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)]).state_dict()
    stays = {
        "training_args.bin": ({}, Reason.TRAINING_STATE),
        "all_results.json": ("{}", Reason.TRAINING_STATE),
        "adam.pt": (optimizer, Reason.TRAINING_STATE),
        "wandb/debug.txt": ("", Reason.TRAINING_STATE),
        "upload.sh": (f"hf upload --token {TOKEN}", Reason.PRIVATE),
        "s3.secret": ("", Reason.PRIVATE),
        ".env": ("", Reason.HIDDEN),
    }
    source = fill(shutil.copytree(base, tmp_path / "source"), ships | {key: what for key, (what, _) in stays.items()})
    fill(source, {"events.out.tfevents.1.my-laptop": "", "data.yaml": "path: s3://mine/data"})
    export(source, out)
    assert read_files(out).keys() == {*read_files(base), *ships, "data.yaml", "restpoint.json"}
    wanted = {"".join(key.partition("/")[:2]): reason for key, (_, reason) in stays.items()}
    assert left_out(out, "the checkpoint") == wanted | {"events.out.tfevents.*": Reason.TRAINING_STATE}
    assert "data.yaml holds what looks like" in said()

    fill(source, {"README.md": f"base_model: {tmp_path}/base"})
    export(source, out, without=["labels.txt"], overwrite=True)
    assert left_out(out, "the checkpoint").items() > {"README.md": Reason.PRIVATE, "labels.txt": Reason.ASKED}.items()
    assert not {"README.md", "labels.txt"} & read_files(out).keys()
    assert cli("export", source, tmp_path / "broken", "--without", "config.json").code == 2


def test_the_checkpoints_files_win_over_the_bases(base, tmp_path, out):
    files = {"sampling_config.json": '{"from": "%s"}', "voices/a.txt": "%s"}
    source = fill(shutil.copytree(base, tmp_path / "source"), {key: text % "source" for key, text in files.items()})
    stock = fill(shutil.copytree(base, tmp_path / "stock"), {key: text % "base" for key, text in files.items()})
    fill(stock, {"voices/b.txt": "", "chat_template.jinja": "Of another tokenizer"})
    export(source, out, base=stock)
    assert read_files(out).keys() == {*read_files(source), "restpoint.json"}
    assert all(read_files(out)[key] == read_files(source)[key] for key in files)
    assert left_out(out, "the base").keys() >= {"voices/", "sampling_config.json", "chat_template.jinja"}


def test_each_entry_of_a_run_is_named(base, tmp_path, out, said):
    model, critic, scale = loaded(base), torch.nn.Linear(2, 2), torch.nn.Parameter(torch.ones(()))
    state = {"model": model, "critic": critic, "scale": scale, "epoch": 3, "means": {"x": torch.ones(2)}}
    state |= {"ema": torch.optim.swa_utils.AveragedModel(model)}
    state |= {"optimizer": torch.optim.Adam([*model.parameters(), scale])}
    restpoint.save(tmp_path / "checkpoint", state)
    export(tmp_path / "checkpoint", out)
    assert read_files(out).keys() == {*read_files(base), "restpoint.json"}
    assert left_out(out, "the checkpoint").items() >= {
        ("model", Reason.OTHER_VERSION),
        ("critic", Reason.OTHER_WEIGHTS),
        ("critic/", Reason.OTHER_WEIGHTS),
        ("scale", Reason.TRAINED_APART),
        *((name, Reason.TRAINING_STATE) for name in ("optimizer", "epoch", "means", "state/")),
    }
    assert "(trained, but not part of the exported module): scale." in said()


def test_a_merge_ships_no_file_of_its_adapter(base, tmp_path, out):
    model = peft.get_peft_model(loaded(base), peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False))
    model.save_pretrained(tmp_path / "stock")
    restpoint.save(tmp_path / "ours", {"model": model})
    for source in ("stock", "ours"):
        export(fill(tmp_path / source, {"labels.txt": ""}), out, merge=True, overwrite=True)
        assert read_files(out).keys() == {*read_files(base), "labels.txt", "restpoint.json"}


def test_a_pipelines_other_files(inpainting, tmp_path, out):
    stock = shutil.copytree(inpainting, tmp_path / "stock")
    unet = tensors_in(stock / "unet")
    fill(stock, {"LICENSE.md": "", "painter.safetensors": unet, "vae/diffusion_pytorch_model.fp16.safetensors": unet})
    export(saved(models.unet(9, seed=1), tmp_path / "last.pt"), out, base=stock)
    assert read_files(out).keys() == {*read_files(inpainting), "LICENSE.md", "restpoint.json"}
    assert left_out(out, "the base") == {
        "painter.safetensors": Reason.LIKELY_COPY,
        "unet/diffusion_pytorch_model.safetensors": Reason.REPLACED,
        "vae/diffusion_pytorch_model.fp16.safetensors": Reason.OTHER_FORMAT,
    }
    export(out, tmp_path / "again", no_processor=True)
    assert left_out(tmp_path / "again", "the checkpoint") == {"tokenizer/": Reason.ASKED}
    assert read_files(tmp_path / "again").keys() == {key for key in read_files(out) if "tokenizer/" not in key}


@pytest.mark.parametrize("config", [{"architecture": "resnet18", "pretrained_cfg": {}}, {"width": 2}])
def test_a_config_of_another_library_ships(config, tmp_path, out):
    source = fill(
        tmp_path / "source", {"model.safetensors": {"w": torch.ones(2, 2)}, "config.json": json.dumps(config)}
    )
    export(source, out, set={"num_classes": 3})
    assert read_json(out / "config.json") == config | {"num_classes": 3}


def test_what_lies_beside_a_lone_file_is_named(base, tmp_path, out):
    source = fill(shutil.copytree(base, tmp_path / "source"), {"modules.json": "[]"})
    export(shutil.move(source / "model.safetensors", source / "best.safetensors"), out)
    assert left_out(out, "the checkpoint") == {"modules.json": Reason.BESIDE}


@pytest.mark.parametrize("merge", [False, True])
def test_a_bases_draft_head_ships_with_the_same_model(merge, tmp_path, out):
    extra = {"mtp.fc.weight": torch.randn(16, 32), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    stock = with_tensors(models.publish(llama(), tmp_path / "base"), extra)
    model = transformers.AutoModelForCausalLM.from_pretrained(stock)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)) if merge else model
    restpoint.save(tmp_path / "checkpoint", {"model": model})
    export(tmp_path / "checkpoint", out, merge=merge, set={"use_cache": True})
    assert tensors_in(out).keys() == {*llama().state_dict(), "mtp.fc.weight"}
    assert torch.equal(tensors_in(out)["mtp.fc.weight"], extra["mtp.fc.weight"])
    assert left_out(out, "the base")["model.layers.0.self_attn.rotary_emb.inv_freq"] == Reason.RECOMPUTED
    export(out, tmp_path / "again", set={"use_cache": False})
    assert_same_weights(tensors_in(tmp_path / "again"), tensors_in(out))
    export(tmp_path / "checkpoint", out, merge=merge, without=["mtp"], overwrite=True)
    assert tensors_in(out).keys() == llama().state_dict().keys()
    assert left_out(out, "the base" if merge else "the checkpoint")["mtp.*"] == Reason.ASKED


@pytest.mark.parametrize("settings", [{"num_hidden_layers": 1}, {"vocab_size": 70}])
def test_a_bases_tensors_do_not_ship_with_another_model(settings, tmp_path, out, said):
    stock = with_tensors(models.publish(llama(num_hidden_layers=2), tmp_path / "base"), {"mtp.w": torch.ones(2, 2)})
    model = llama(**{"num_hidden_layers": 2} | settings)
    model.config.name_or_path = str(stock)
    restpoint.save(tmp_path / "checkpoint", {"model": model})
    export(tmp_path / "checkpoint", out)
    assert_same_weights(loaded(out), model)
    lost = {name for name, reason in left_out(out, "the base").items() if reason == Reason.NO_PLACE}
    assert lost == tensors_in(stock).keys() - model.state_dict().keys()
    assert "mtp.w" in said()


def test_a_bases_part_that_was_trained_ships_as_trained(base, tmp_path, out):
    tower = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 3))
    parts = {
        "tower/model.safetensors": tower.state_dict(),
        "2_Dense/model.safetensors": {"linear.weight": torch.ones(16, 64)},
    }
    stock = fill(shutil.copytree(base, tmp_path / "stock"), parts)
    tower[0].weight.data += 1
    restpoint.save(tmp_path / "checkpoint", {"model": loaded(stock), "vision": tower})
    export(tmp_path / "checkpoint", out)
    assert_same_weights(tensors_in(out / "tower"), tower)
    assert read_files(out / "2_Dense") == read_files(stock / "2_Dense")
    assert "vision" not in left_out(out, "the checkpoint")
    export(out, tmp_path / "again")
    assert read_files(tmp_path / "again").keys() == read_files(out).keys()
    assert not left_out(tmp_path / "again", "the checkpoint")

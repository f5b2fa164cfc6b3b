"""`--verify`. Most cases run the child's code in this process, since a fresh one spends seconds on imports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from PIL import Image
from safetensors.torch import save_file

from restpoint._export.smoke_child import try_folder
from restpoint._export.smoke_child.findings import SmokeRequest
from restpoint._export.smoke_child.images import image_fault
from restpoint._export.smoke_test import environment
from support import models
from support.cli import cli
from support.comparing import assert_same_weights
from support.exports import export, provenance
from support.files import read_files, read_json, tensors_in
from support.models import saved
from support.versions import pil_processor


@pytest.fixture(autouse=True)
def samples_stay_in_the_test(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("samples")))


@pytest.fixture
def attempt(tmp_path):
    def run(folder, **options):
        found = try_folder(SmokeRequest(str(folder), str(tmp_path), **{"device": "cpu"} | options))
        found.outcomes = {name: outcome for name, outcome, _ in found.checks}
        found.text = " ".join(detail for _, _, detail in found.checks)
        return found

    return run


def test_a_language_model_writes_text(base, attempt):
    found = attempt(base)
    assert found.outcomes == {"loads": "passed", "writes text": "passed"}
    assert " w" in found.sample
    assert Path(found.sample_path).read_text() == found.sample + "\n"


@pytest.mark.parametrize("kind", ["missing", "unexpected", "wrong shape"])
def test_every_tensor_is_accounted_for(kind, base, inpainting, tmp_path, attempt):
    files = {base: "model.safetensors", inpainting: "vae/diffusion_pytorch_model.safetensors"}
    for number, (stock, key) in enumerate(files.items()):
        file = shutil.copytree(stock, tmp_path / str(number)) / key
        tensors = tensors_in(file.parent)
        name = "stray.weight" if kind == "unexpected" else max(tensors)
        tensors.pop(name, None)
        save_file(tensors | ({} if kind == "missing" else {name: torch.ones(3)}), file, {"format": "pt"})
        found = attempt(tmp_path / str(number))
        assert found.outcomes["loads"] == "failed"
        assert name in found.text


def overflowing():
    model = models.gpt2()
    model.transformer.ln_f.weight.data.fill_(60_000)
    return model


def test_finite_weights_whose_activations_overflow_fail(base, tmp_path, out, attempt):
    export(saved(overflowing(), tmp_path / "last.pt"), out, base=base, dtype="fp16")
    found = attempt(out)
    assert found.outcomes["writes text"] == "failed"
    assert "NaN or Inf" in found.text


def test_blank_output_fails(out, attempt):
    model = models.gpt2()
    model.lm_head.weight.data.zero_()  # The first token, <unk>, is then always the likeliest.
    assert "blank" in attempt(models.publish(model, out)).text


def test_an_image_prompt_only_where_a_tower_shipped(out, attempt):
    found = attempt(models.publish(models.llava(), out, models.llava_processor))
    assert found.outcomes == {"loads": "passed", "writes text": "passed", "reads an image": "passed"}


def test_models_that_write_no_text_run_forward(tmp_path, attempt):
    classifier = models.publish(models.gpt2(head="GPT2ForSequenceClassification"), tmp_path / "text")
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=16)
    processor = pil_processor("ViTImageProcessor")(size={"height": 16, "width": 16})
    viewer = models.publish(transformers.ViTForImageClassification(config), tmp_path / "image", lambda: processor)
    for folder in (classifier, viewer):
        assert attempt(folder).outcomes == {"loads": "passed", "finite": "passed"}


@pytest.mark.filterwarnings("ignore:.*while loading the checkpoint")
def test_an_adapter_runs_on_its_base(base, out, attempt):
    import peft

    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    peft.get_peft_model(models.gpt2(), config).save_pretrained(out)
    assert attempt(out, base=str(base)).outcomes == {"loads": "passed", "writes text": "passed"}
    save_file(dict(list(tensors_in(out).items())[1:]), out / "adapter_model.safetensors")
    assert attempt(out, base=str(base)).outcomes == {"loads": "failed"}


@pytest.mark.parametrize("channels", [4, 9])
def test_a_pipeline_paints_unless_it_is_broken(channels, tmp_path, attempt):
    pipeline = models.pipeline(channels)
    found = attempt(models.publish(pipeline, tmp_path / "good", None))
    assert found.outcomes == {"loads": "passed", "paints": "passed"}
    assert ("inpainting" in found.text) == (channels == 9)
    assert Image.open(found.sample_path).size == (16, 16)
    pipeline.vae.decoder.conv_out.weight.data.zero_()
    assert "one colour" in attempt(models.publish(pipeline, tmp_path / "flat", None)).text
    pipeline.unet.conv_out.bias.data.fill_(float("nan"))
    assert "NaN" in attempt(models.publish(pipeline, tmp_path / "nan", None)).text


def test_which_images_fail():
    noise = np.random.default_rng(0).random((8, 8, 3))
    assert all(
        image_fault(np.broadcast_to(pixel, (8, 8, 3))) for pixel in ([0, 0, 0], [255, 0, 0], [1, 0, 0], [np.nan] * 3)
    )
    assert not any(map(image_fault, (noise, (noise * 255).astype(np.uint8), noise * [1, 0, 0])))


def test_what_we_cannot_run_is_not_checked(base, inpainting, weights_file, tmp_path, attempt):
    unknown = shutil.copytree(base, tmp_path / "unknown")
    (unknown / "config.json").write_text('{"model_type": "unheard_of"}')
    bare = export(weights_file, tmp_path / "bare").location
    mute = export(weights_file, tmp_path / "mute", base=base, no_processor=True).location
    for found in (*map(attempt, (unknown, bare, mute, inpainting / "unet")), attempt(base, device="nonsense")):
        assert "not checked" in found.outcomes.values()
        assert "failed" not in found.outcomes.values()


def test_the_child_sees_no_ranks_tokens_or_caches(monkeypatch):
    hidden = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "HF_TOKEN", "HF_HUB_CACHE"]
    for name in (*hidden, "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "1")
    found = environment("/empty")
    assert not found.keys() & hidden
    assert "CUDA_VISIBLE_DEVICES" in found
    assert (found["HF_HOME"], found["HF_HUB_OFFLINE"]) == ("/empty", "1")


def test_not_checked_exits_with_3_and_keeps_the_export(weights_file, out):
    done = cli("export", weights_file, out, "--verify")
    assert done.code == 3
    assert "not checked" in done.out
    assert "passed" not in done.out
    assert cli("verify", out, "--run").code == 3


@pytest.mark.slow
def test_a_failed_check_leaves_the_earlier_export(weights_file, base, tmp_path, out):
    export(weights_file, out, base=base)
    before = read_files(out)
    source = saved(overflowing(), tmp_path / "last.pt")
    done = cli("export", source, out, "--base", base, "--dtype", "fp16", "--overwrite", "--verify")
    assert done.code == 1
    assert "failed" in done.out
    assert "left as it was" in done.err
    assert read_files(out) == before


REMOTE = """
import pathlib, transformers
pathlib.Path({flag!r}).touch()
class OwnConfig(transformers.GPT2Config):
    model_type = "own"
class OwnModel(transformers.GPT2LMHeadModel):
    config_class = OwnConfig
"""


@pytest.mark.slow
def test_remote_code_ships_and_runs_only_when_trusted(weights_file, base, tmp_path, out, attempt):
    stock = shutil.copytree(base, tmp_path / "stock")
    (stock / "own.py").write_text(REMOTE.format(flag=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    (stock / "config.json").write_text(json.dumps(read_json(stock / "config.json") | config))
    export(weights_file, out, base=stock)
    assert "trust_remote_code=True" in attempt(out).text
    assert "--trust-remote-code" in cli("verify", out, "--run").out
    assert not (tmp_path / "ran").exists()
    assert cli("verify", out, "--run", "--trust-remote-code").code == 0
    assert (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_dcp_checkpoint_with_ema_becomes_a_transformers_folder(base, tmp_path, out, monkeypatch):
    state = {"model": models.gpt2(seed=1).state_dict(), "ema": models.gpt2(seed=2).state_dict()}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    done = cli("export", tmp_path / "dcp", out, "--base", base, "--verify")
    assert done.code == 0
    assert "EMA" in done.out
    assert "writes text" in done.out
    assert "sample.txt" in done.out
    assert_same_weights(tensors_in(out) | {"lm_head.weight": state["ema"]["lm_head.weight"]}, state["ema"])


@pytest.mark.slow
def test_an_accelerate_checkpoint_becomes_a_pipeline_that_paints(inpainting, tmp_path, out):
    from accelerate import Accelerator

    accelerator, unet = Accelerator(cpu=True), models.unet(9, seed=1)
    accelerator.prepare(unet, torch.optim.Adam(unet.parameters()))
    accelerator.save_state(tmp_path / "checkpoint-500")
    shown = cli("export", tmp_path / "checkpoint-500", out, "--base", inpainting, "--verify", "--json").json
    assert [check["outcome"] for check in shown["checks"]] == ["passed"] * 3
    assert np.ptp(np.array(Image.open(shown["sample_path"]))) > 20
    assert shown["provenance"]["source"]["step"] == 500


@pytest.mark.slow
def test_a_lora_of_distilgpt2_becomes_a_model_that_writes_text(tmp_path, out):
    import peft

    import restpoint

    stock = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(stock, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    restpoint.save(tmp_path / "checkpoint", {"model": model})
    done = cli("export", tmp_path / "checkpoint", out, "--merge", "--verify")
    assert done.code == 0
    assert "The capital of France is " in done.out
    torch.testing.assert_close(models.logits(models.loaded(out)), models.logits(model), atol=1e-3, rtol=0)
    recorded = provenance(out)["base"]
    assert (recorded["repository"], len(recorded["commit"]), recorded["fingerprint"]) == (
        "distilbert/distilgpt2",
        40,
        "passed",
    )


@pytest.mark.gpu
def test_on_a_gpu(base, inpainting, attempt):
    for folder in (base, inpainting):
        found = attempt(folder, device=None)
        assert set(found.outcomes.values()) == {"passed"}
        assert "cuda" in found.text

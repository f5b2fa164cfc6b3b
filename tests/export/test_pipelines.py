"""Diffusers models, and pipelines with a part replaced."""

import shutil

import pytest
import torch
from diffusers import DiffusionPipeline, UNet2DConditionModel

import restpoint
from support import models
from support.cli import cli
from support.comparing import assert_same_weights
from support.exports import export, provenance
from support.files import read_files, read_json, tensors_in
from support.models import saved


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    return saved(models.unet(9, seed=1), tmp_path_factory.mktemp("painter") / "last.pt")


def test_the_part_is_found_by_its_names_and_the_rest_is_copied(painter, inpainting, out):
    assert cli("export", painter, out, "--base", inpainting).code == 0
    assert_same_weights(DiffusionPipeline.from_pretrained(out).unet, models.unet(9, seed=1))
    ours, stock = read_files(out), read_files(inpainting)
    assert {key for key in ours if ours[key] != stock.get(key)} <= {
        "restpoint.json",
        "model_index.json",
        "unet/config.json",
        "unet/diffusion_pytorch_model.safetensors",
    }
    assert stock.keys() < ours.keys()
    assert provenance(out)["components"] == {"unet": "model"}
    assert set(restpoint.open(out).weights("vae")) == set(tensors_in(inpainting / "vae"))
    assert cli("verify", out).code == 0


def test_a_model_folder_alone(painter, inpainting, out):
    export(painter, out, base=inpainting / "unet", max_shard_size="50kB")
    assert_same_weights(models.loaded(out, UNet2DConditionModel), models.unet(9, seed=1))


@pytest.mark.parametrize("writer", ["torch", "restpoint"])
def test_four_channels_do_not_fit_nine(writer, inpainting, tmp_path, out):
    if writer == "torch":
        saved(models.unet(4), tmp_path / "source")
    else:
        restpoint.save(tmp_path / "source", {"model": models.unet(4)})
    done = cli("export", tmp_path / "source", out, "--base", inpainting)
    assert done.code == 1
    assert "conv_in.weight" in done.err
    assert "4 input channels in the checkpoint, against 9" in done.err
    assert not out.exists()


def test_a_prefix_or_a_wrong_part_is_explained(painter, weights_file, inpainting, tmp_path, out):
    prefixed = saved({f"unet.{name}": t for name, t in models.unet(9).state_dict().items()}, tmp_path / "prefixed.pt")
    assert "--rename unet.=" in cli("export", prefixed, out, "--base", inpainting).err
    assert "fit no part" in cli("export", weights_file, out, "--base", inpainting).err
    assert "text_encoder, unet, vae" in cli("export", painter, out, "--base", inpainting, "--component", "net").err
    assert "does not fit" in cli("export", painter, out, "--base", inpainting, "--component", "vae").err
    assert not out.exists()


def test_every_trained_part_ships(inpainting, tmp_path, out):
    state = {"model": models.unet(9, seed=1), "ema": models.unet(9, seed=2), "words": models.text_encoder(seed=3)}
    restpoint.save(tmp_path / "checkpoint", state)
    export(tmp_path / "checkpoint", out, base=inpainting)
    pipeline = DiffusionPipeline.from_pretrained(out)
    assert_same_weights(pipeline.unet, state["ema"])
    assert_same_weights(pipeline.text_encoder, state["words"])


def test_variants_and_pickles_in_the_base_become_plain_safetensors(painter, inpainting, tmp_path, out):
    stock = shutil.copytree(inpainting, tmp_path / "stock")
    vae = stock / "vae" / "diffusion_pytorch_model.safetensors"
    vae.rename(vae.with_suffix(".fp16.safetensors"))
    saved(tensors_in(stock / "text_encoder"), stock / "text_encoder" / "pytorch_model.bin")
    (stock / "text_encoder" / "model.safetensors").unlink()
    (stock / "all-in-one.ckpt").write_text("not needed")
    export(painter, out, base=stock)
    assert read_files(out).keys() == read_files(inpainting).keys() | {"restpoint.json"}
    assert_same_weights(DiffusionPipeline.from_pretrained(out).text_encoder, models.text_encoder())
    shutil.rmtree(stock / "scheduler")
    with pytest.raises(restpoint.MismatchError, match="lacks the files of scheduler"):
        export(painter, tmp_path / "other", base=stock)


def test_a_pipeline_is_cast_whole_and_a_part_can_be_left_out(inpainting, out):
    export(inpainting, out, dtype="fp16", without=["vae"])
    assert {t.dtype for part in ("unet", "text_encoder") for t in tensors_in(out / part).values()} == {torch.half}
    assert read_json(out / "model_index.json")["vae"] == [None, None]
    assert not (out / "vae").exists()


def test_a_bundle_takes_a_parts_place(painter, inpainting, tmp_path, out):
    better = models.publish(models.text_encoder(seed=4), tmp_path / "better", None)
    export(painter, out, base=inpainting, bundle={"text_encoder": better})
    assert_same_weights(DiffusionPipeline.from_pretrained(out).text_encoder, models.text_encoder(seed=4))


def test_a_lora_merges_into_each_part_that_it_adapts(inpainting, tmp_path, out):
    from peft import LoraConfig
    from peft.utils import get_peft_model_state_dict

    pipeline = DiffusionPipeline.from_pretrained(inpainting)
    settings = {"r": 2, "lora_alpha": 5, "init_lora_weights": False}
    pipeline.unet.add_adapter(unet := LoraConfig(target_modules=["to_q", "conv1"], **settings))
    pipeline.text_encoder.add_adapter(text := LoraConfig(target_modules=["q_proj"], **settings))
    pipeline.save_lora_weights(
        tmp_path / "lora",
        unet_lora_layers=get_peft_model_state_dict(pipeline.unet),
        text_encoder_lora_layers=get_peft_model_state_dict(pipeline.text_encoder),
        unet_lora_adapter_metadata=unet.to_dict(),
        text_encoder_lora_adapter_metadata=text.to_dict(),
    )
    export(tmp_path / "lora", out, base=inpainting, merge=True)

    def behaviour(parts):
        torch.manual_seed(0)
        words = parts.text_encoder(torch.tensor([[0, 5, 1]]))[0]
        return words, parts.unet(torch.randn(1, 9, 8, 8), 10, words).sample

    torch.testing.assert_close(
        behaviour(DiffusionPipeline.from_pretrained(out)), behaviour(pipeline), atol=1e-3, rtol=0
    )

"""Adapters and heads, as their real libraries write them."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from restpoint._foreign.locate import open_reader
from support import foreign as made
from support.checks import assert_every_file_opens_it, failures, opened, roles, verify
from support.comparing import assert_holds


@pytest.mark.parametrize("safe", [True, False])
def test_peft_adapter_keeps_its_names(tmp_path, safe):
    from peft import get_peft_model_state_dict

    model = made.lora_net()
    model.save_pretrained(tmp_path, safe_serialization=safe)
    reader = opened(tmp_path, "peft")
    assert_holds(reader.weight_set(), get_peft_model_state_dict(model))
    assert reader.weight_set().details["config"]["r"] == 2
    assert_every_file_opens_it(reader, tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    assert "config is missing" in failures(verify(open_reader(tmp_path)))


def test_an_untrained_adapter_fails(tmp_path):
    made.lora_net(trained=False).save_pretrained(tmp_path)
    assert "no effect" in failures(verify(open_reader(tmp_path)))


def test_diffusers_lora(tmp_path):
    from diffusers import StableDiffusionPipeline
    from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model

    unet = made.tiny_unet()
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False), unet)
    StableDiffusionPipeline.save_lora_weights(tmp_path, unet_lora_layers=get_peft_model_state_dict(unet))
    expected = load_file(tmp_path / "pytorch_lora_weights.safetensors")
    assert_holds(opened(tmp_path, "diffusers-lora").weight_set(), expected)
    (tmp_path / "pytorch_lora_weights.safetensors").rename(tmp_path / "style.safetensors")
    assert_holds(opened(tmp_path / "style.safetensors", "diffusers-lora").weight_set(), expected)


def test_lokr_under_any_name(tmp_path):
    base, network = made.lokr_net()
    made.train_net(base, torch.optim.SGD(network.parameters(), lr=1))
    made.save_lokr(tmp_path, network)
    (tmp_path / "lokr_weights.safetensors").rename(tmp_path / "voice.v2.safetensors")
    weights = opened(tmp_path, "lycoris").weight_set()
    assert_holds(weights, network.state_dict())
    assert weights.details["config"]["factor"] == 2


@pytest.mark.parametrize("inner", ["", "adapter"])
def test_ace_step_run(tmp_path, inner):
    model, state = made.lora_net(), made.training_state()
    for epoch, loss in ((9, 0.25), (10, 0.5)):
        folder = tmp_path / "checkpoints" / f"epoch_{epoch}_loss_{loss:.4f}"
        model.save_pretrained(folder / inner)
        made.save_ace_state(folder, epoch, epoch * 7, state["optimizer"], state["scheduler"])
    model.save_pretrained(tmp_path / "final" / inner)
    reader = opened(tmp_path, "ace-step", step=70)
    assert (reader.epoch, roles(reader)["optimizer"]) == (10, "optimizer")
    assert_holds(reader.weight_set(), load_file(folder / inner / "adapter_model.safetensors"))
    assert open_reader(tmp_path, step="lowest:loss").step == 63
    assert open_reader(tmp_path / "final").step is None
    assert_every_file_opens_it(reader, folder)


def test_head_file(tmp_path):
    tensors = {"head.weight": torch.randn(2, 3)}
    save_file(tensors, tmp_path / "tone.safetensors", {"format": "pw-decide-head/1", "backbone": "org/encoder"})
    reader = opened(tmp_path / "tone.safetensors", "head")
    assert_holds(reader.weight_set(), tensors)
    assert reader.details["metadata"]["backbone"] == "org/encoder"

"""Adapters on several parts of a pipeline: as one file, and merged."""

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers import DiffusionPipeline
from safetensors.torch import save_file

import restpoint
from restpoint._adapters import merge
from restpoint._export import FailedSmokeTestError
from support import models
from support.cli import cli
from support.exports import export, provenance
from support.files import read_files
from support.merging import lora, perturb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return models.publish(models.pipeline(), tmp_path_factory.mktemp("pipeline"), None)


def with_loras(stock, **text_settings):
    pipeline = DiffusionPipeline.from_pretrained(stock)
    pipeline.unet.requires_grad_(False).add_adapter(lora(target_modules=["to_q", "to_v", "conv1"]))
    text = lora(**{"target_modules": ["q_proj", "fc1"], "r": 3, "lora_alpha": 2} | text_settings)
    pipeline.text_encoder.requires_grad_(False).add_adapter(text)
    perturb(pipeline.unet)
    perturb(pipeline.text_encoder)
    return pipeline


@torch.no_grad()
def behaviour(pipeline):
    torch.manual_seed(0)
    words = pipeline.text_encoder.eval()(torch.tensor([[0, 5, 1]]))[0]
    return words, pipeline.unet.eval()(torch.randn(1, 4, 8, 8), 10, words).sample


def assert_same_behaviour(found, expected):
    torch.testing.assert_close(behaviour(found), behaviour(expected), atol=1e-3, rtol=0)


def with_file(stock, folder):
    pipeline = DiffusionPipeline.from_pretrained(stock)
    pipeline.load_lora_weights(folder, weight_name="pytorch_lora_weights.safetensors")
    return pipeline


@pytest.mark.parametrize("names", [("model", "text_encoder"), ("unet", "clip")])
def test_two_loras_make_one_file_and_that_merges_into_both(names, stock, verified, tmp_path, out):
    live = with_loras(stock)
    restpoint.save(tmp_path / "checkpoint", dict(zip(names, (live.unet, live.text_encoder), strict=True)))
    check = verified(tmp_path / "checkpoint", out)
    assert check.outcome == "passed", check
    assert "text_encoder: the largest" in check.detail
    assert read_files(out).keys() == {"pytorch_lora_weights.safetensors", "restpoint.json"}
    assert provenance(out)["components"] == dict(zip(("unet", "text_encoder"), names, strict=True))
    assert_same_behaviour(with_file(stock, out), live)
    assert cli("verify", out).code == 0
    export(out, tmp_path / "merged", base=stock, merge=True)
    assert_same_behaviour(DiffusionPipeline.from_pretrained(tmp_path / "merged"), live)


def test_each_lora_merges_into_its_part_of_the_recorded_pipeline(stock, verified, tmp_path, out, monkeypatch):
    live = with_loras(stock, use_dora=True)
    restpoint.save(tmp_path / "checkpoint", {"unet": live.unet, "words": live.text_encoder})
    assert verified(tmp_path / "checkpoint", out, merge=True).outcome == "passed"
    assert_same_behaviour(DiffusionPipeline.from_pretrained(out), live)
    right = merge._merged_weight
    monkeypatch.setattr(merge, "_merged_weight", lambda u, weight: weight if "fc1" in u.module else right(u, weight))
    with pytest.raises(FailedSmokeTestError, match="text_encoder: the largest"):
        verified(tmp_path / "checkpoint", tmp_path / "wrong", merge=True)


def test_a_part_that_the_file_cannot_hold_gets_a_folder_and_can_be_left_out(stock, tmp_path, out, caplog):
    live = with_loras(stock, modules_to_save=["final_layer_norm"])
    restpoint.save(tmp_path / "checkpoint", {"model": live.unet, "text_encoder": live.text_encoder})
    export(tmp_path / "checkpoint", out)
    assert "exported to the folder text_encoder" in caplog.text
    pipeline = with_file(stock, out)
    peft.PeftModel.from_pretrained(pipeline.text_encoder, out / "text_encoder")
    assert_same_behaviour(pipeline, live)
    export(tmp_path / "checkpoint", tmp_path / "fewer", without=["text_encoder"])
    assert not (tmp_path / "fewer" / "text_encoder").exists()


@pytest.mark.slow
def test_new_tokens_ship_with_their_tokenizer_and_peft_merges_into_the_unet(stock, verified, tmp_path, out, caplog):
    live = DiffusionPipeline.from_pretrained(stock)
    unet = perturb(peft.get_peft_model(live.unet, peft.IA3Config(target_modules=["to_v"], feedforward_modules=[])))
    live.tokenizer.add_tokens(["<dog>"])
    live.text_encoder.requires_grad_(False).resize_token_embeddings(65, mean_resizing=False).requires_grad_()
    state = {"unet": unet, "text_encoder": restpoint.trainable(perturb(live.text_encoder)), "tokenizer": live.tokenizer}
    restpoint.save(tmp_path / "checkpoint", state)
    check = verified(tmp_path / "checkpoint", out, merge=True)
    assert check.outcome == "passed", check
    merged = DiffusionPipeline.from_pretrained(out)
    assert_same_behaviour(merged, live)
    assert "<dog>" in merged.tokenizer.get_vocab()
    assert "from elsewhere" not in caplog.text


@pytest.mark.slow
def test_two_text_encoders_of_sdxl_are_told_apart_by_class(verified, tmp_path, out):
    parts = models.pipeline().components
    config = parts["text_encoder"].config.to_dict() | {"projection_dim": 8}
    second = transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**config))
    extras = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2, "cross_attention_dim": 32}
    config = {key: value for key, value in parts["unet"].config.items() if not key.startswith("_")}
    unet = diffusers.UNet2DConditionModel(**config | extras | {"projection_class_embeddings_input_dim": 20})
    tokenizers = [parts["tokenizer"]] * 2
    encoders = [parts["text_encoder"], second]
    pipeline = diffusers.StableDiffusionXLPipeline(parts["vae"], *encoders, *tokenizers, unet, parts["scheduler"])
    stock = models.publish(pipeline, tmp_path / "sdxl", None)
    state = {"model": type(unet).from_pretrained(stock, subfolder="unet")}
    state["large"] = type(second).from_pretrained(stock, subfolder="text_encoder_2")
    state["small"] = type(encoders[0]).from_pretrained(stock, subfolder="text_encoder")
    for model in state.values():
        model.requires_grad_(False).add_adapter(lora(target_modules=["to_q", "q_proj"]))
        perturb(model)
    restpoint.save(tmp_path / "checkpoint", state)
    for folder, merged in ((out, False), (tmp_path / "merged", True)):
        check = verified(tmp_path / "checkpoint", folder, merge=merged)
        assert check.outcome == "passed", check
        assert provenance(folder)["components"] == {"unet": "model", "text_encoder": "small", "text_encoder_2": "large"}


def test_a_text_encoder_of_another_pipeline_is_refused(stock, tmp_path, out):
    other = models.pipeline()
    other.text_encoder = models.text_encoder(seed=7)
    live = with_loras(models.publish(other, tmp_path / "other", None))
    restpoint.save(tmp_path / "checkpoint", {"model": live.unet, "text_encoder": live.text_encoder})
    with pytest.raises(restpoint.MismatchError, match="text_encoder does not fit this base"):
        export(tmp_path / "checkpoint", out, base=stock, merge=True)
    assert not out.exists()


def kohya_file(path, modules):
    """Write factors for each of these modules, under the name that kohya's trainer gives it."""
    torch.manual_seed(0)
    tensors = {}
    for name, module in modules.items():
        outputs, *inputs = module.weight.shape
        tensors[f"{name}.lora_down.weight"] = 0.3 * torch.randn(2, *inputs)
        tensors[f"{name}.lora_up.weight"] = 0.3 * torch.randn(outputs, 2, *[1] * (len(inputs) - 1))
        tensors[f"{name}.alpha"] = torch.tensor(1.0)
    save_file(tensors, path)
    return path


STABILITY_NAMES = {
    "input_blocks_1_1_transformer_blocks_0_attn1_to_q": "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q",
    "input_blocks_2_0_op": "down_blocks.0.downsamplers.0.conv",
    "input_blocks_3_0_in_layers_2": "down_blocks.1.resnets.0.conv1",
    "middle_block_1_proj_in": "mid_block.attentions.0.proj_in",
    "middle_block_2_emb_layers_1": "mid_block.resnets.1.time_emb_proj",
    "output_blocks_0_0_skip_connection": "up_blocks.0.resnets.0.conv_shortcut",
    "output_blocks_1_1_conv": "up_blocks.0.upsamplers.0.conv",
    "output_blocks_3_1_transformer_blocks_0_ff_net_2": "up_blocks.1.attentions.1.transformer_blocks.0.ff.net.2",
}


@pytest.mark.slow
@pytest.mark.parametrize("numbering", ["diffusers", "stability"])
def test_a_kohya_file_merges_into_the_unet_and_the_text_encoder(numbering, stock, verified, tmp_path, out):
    control = DiffusionPipeline.from_pretrained(stock)
    layer = control.text_encoder.encoder.layers[0]
    words = {f"self_attn_{name}": module for name, module in layer.self_attn.named_children()}
    words["mlp_fc1"] = layer.mlp.fc1
    files = {}
    for kind in ("diffusers", "stability"):
        modules = {f"lora_te_text_model_encoder_layers_0_{name}": module for name, module in words.items()}
        for name, path in STABILITY_NAMES.items():
            modules[f"lora_unet_{name if kind == 'stability' else path.replace('.', '_')}"] = (
                control.unet.get_submodule(path)
            )
        files[kind] = kohya_file(tmp_path / f"{kind}.safetensors", modules)
    control.load_lora_weights(tmp_path, weight_name="diffusers.safetensors")
    check = verified(files[numbering], out, base=stock, merge=True)
    assert_same_behaviour(DiffusionPipeline.from_pretrained(out), control)
    assert check.outcome == "passed" or numbering == "stability", check  # Only SDXL's pipeline reads those numbers.
    export(files["diffusers"], tmp_path / "alone")
    assert_same_behaviour(with_file(stock, tmp_path / "alone"), control)


def test_diffusers_translates_a_kohya_file_for_flux(tmp_path, out):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(in_channels=4, num_layers=1, num_single_layers=0, **sizes)
    control = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), None, None, None, None, None, model)
    control.save_pretrained(tmp_path / "flux")
    fused = {"img_attn_qkv": torch.nn.Linear(16, 48), "img_attn_proj": torch.nn.Linear(16, 16)}
    file = kohya_file(tmp_path / "style.safetensors", {f"lora_unet_double_blocks_0_{n}": m for n, m in fused.items()})
    before = model.transformer_blocks[0].attn.to_k.weight.clone()
    control.load_lora_weights(tmp_path, weight_name=file.name)
    control.fuse_lora()
    control.unload_lora_weights()
    export(file, out, base=tmp_path / "flux", merge=True)
    merged = diffusers.FluxTransformer2DModel.from_pretrained(out / "transformer")
    torch.testing.assert_close(merged.state_dict(), model.state_dict())
    assert not torch.allclose(merged.transformer_blocks[0].attn.to_k.weight, before)


@pytest.mark.slow
@pytest.mark.parametrize("merged", [False, True])
def test_a_dreambooth_with_its_text_encoder_takes_one_command(merged, stock, tmp_path, out):
    unet = diffusers.UNet2DConditionModel.from_pretrained(stock, subfolder="unet").requires_grad_(False)
    text = type(models.text_encoder()).from_pretrained(stock, subfolder="text_encoder").requires_grad_(False)
    unet.add_adapter(lora(target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    text.add_adapter(lora(target_modules=["q_proj", "k_proj", "v_proj", "out_proj"]))
    optimizer = torch.optim.AdamW([p for model in (unet, text) for p in model.parameters() if p.requires_grad], 0.02)
    state = {"unet": unet, "text_encoder": text, "optimizer": optimizer}
    with restpoint.Run(tmp_path / "run", state, progress=False) as run:
        for _ in run.steps(4):
            noise = torch.randn(2, 4, 8, 8)
            (unet(noise, 5, text(torch.tensor([[0, 5, 1]] * 2))[0]).sample - noise).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    done = cli("export", tmp_path / "run", out, "--verify", "--json", *["--merge"] * merged)
    assert done.code == 0
    assert [check["outcome"] for check in done.json["checks"]] == ["passed"] * 3
    live = DiffusionPipeline.from_pretrained(stock, unet=unet, text_encoder=text)
    assert_same_behaviour(DiffusionPipeline.from_pretrained(out) if merged else with_file(stock, out), live)
    assert not torch.allclose(behaviour(live)[0], behaviour(DiffusionPipeline.from_pretrained(stock))[0], atol=0.01)

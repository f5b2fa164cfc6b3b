import json

import peft
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import restpoint
from restpoint import CheckpointError, MismatchError
from support.adapters import (
    adam,
    after_steps,
    behaviour,
    finetune,
    gpt2,
    lora,
    lora_config,
    same,
    tensors_of,
    unet,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def finetune_peft(location, model, steps, **options):
    return finetune(location, model.train(), steps, optimizer=adam(model), **options)


def restored(location, model):
    restpoint.open(location).restore({"model": model})
    return model


CONFIGS = {
    "lora": lambda: lora_config(lora_dropout=0.1),
    "dora": lambda: lora_config(use_dora=True),
    "modules to save": lambda: lora_config(modules_to_save=["lm_head", "ln_f"]),
    "biases": lambda: lora_config(bias="all", lora_bias=True),
    "embedding": lambda: lora_config(target_modules=["wpe", "c_fc"], use_rslora=True, rank_pattern={"wpe": 3}),
    "tokens": lambda: lora_config(trainable_token_indices=[1, 2, 3]),
    "ia3": lambda: peft.IA3Config(target_modules=["c_attn"], feedforward_modules=[], fan_in_fan_out=True),
    "adalora": lambda: peft.AdaLoraConfig(target_modules=["c_attn"], init_r=2, total_step=9, fan_in_fan_out=True),
    "vera": lambda: peft.VeraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True),
    "prompt": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_it_resumes_exactly_and_peft_loads_it(tmp_path, kind):
    def build():
        return peft.get_peft_model(gpt2(), CONFIGS[kind]())

    unbroken = finetune_peft(tmp_path / "a", build(), 4)
    finetune_peft(tmp_path / "run.v2", build(), 2)
    assert same(tensors_of(finetune_peft(tmp_path / "run.v2", build(), 4)), tensors_of(unbroken))
    checkpoint = tmp_path / "run.v2/checkpoint-4"
    assert torch.equal(behaviour(PeftModel.from_pretrained(gpt2(), checkpoint)), behaviour(unbroken))
    unbroken.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    theirs, ours = (load_file(folder / "adapter_model.safetensors") for folder in (tmp_path / "theirs", checkpoint))
    assert ours.keys() == theirs.keys()
    assert not (checkpoint / "model.safetensors").exists()


def test_wrappers_leave_no_trace(tmp_path):
    model = after_steps(lora(modules_to_save=["ln_f"]))
    expected = behaviour(model)
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == "GPT2Block")
    restpoint.save(tmp_path / "c", {"model": torch.nn.DataParallel(torch.compile(model, backend="eager"))})
    assert torch.equal(behaviour(PeftModel.from_pretrained(gpt2(), tmp_path / "c")), expected)
    assert torch.equal(behaviour(restored(tmp_path / "c", lora(modules_to_save=["ln_f"]))), expected)


@pytest.mark.parametrize("name", ["lora", "weight_tuner", "attn"])
def test_an_adapter_of_any_name_lies_flat_and_loads_under_any_other(tmp_path, name):
    model = after_steps(lora(name=name))
    restpoint.save(tmp_path / "c", {"model": model})
    for other in (PeftModel.from_pretrained(gpt2(), tmp_path / "c"), restored(tmp_path / "c", lora())):
        assert torch.equal(behaviour(other), behaviour(model))


def test_several_adapters(tmp_path):
    def build():
        model = lora()
        model.add_adapter("french", lora_config(r=3, target_modules=["c_fc"], modules_to_save=["ln_f"]))
        return model

    model = finetune_peft(tmp_path / "first", build(), 1)
    model.set_adapter("french")
    finetune_peft(tmp_path / "run", model, 2)
    assert same(tensors_of(restored(tmp_path / "run", build())), tensors_of(model))
    for name, folder in (("default", ""), ("french", "french")):
        model.set_adapter(name)
        loaded = PeftModel.from_pretrained(gpt2(), tmp_path / "run/checkpoint-2" / folder)
        assert torch.equal(behaviour(loaded), behaviour(model))
    with pytest.raises(MismatchError, match="adapters default here, but default, french"):
        restored(tmp_path / "run", lora())


def test_a_new_classifier_is_no_part_of_the_base(tmp_path):
    def build(seed):
        base = gpt2(kind="GPT2ForSequenceClassification")
        torch.manual_seed(seed)
        base.score.reset_parameters()
        return lora(base, task_type="SEQ_CLS")

    model = finetune_peft(tmp_path, build(1), 2)
    assert torch.equal(behaviour(restored(tmp_path, build(2))), behaviour(model))


@pytest.mark.parametrize(
    ("setting", "value"),
    [("r", 3), ("lora_alpha", 8), ("target_modules", ["c_fc"]), ("use_rslora", True), ("alpha_pattern", {"c_attn": 1})],
)
def test_other_settings_are_refused_by_name(tmp_path, setting, value):
    restpoint.save(tmp_path / "c", {"model": after_steps(lora())})
    other = lora(**{setting: value})
    before = tensors_of(other)
    with pytest.raises(MismatchError, match=f"model: {setting} is .* in the checkpoint"):
        restored(tmp_path / "c", other)
    assert same(before, tensors_of(other))


def test_settings_that_change_nothing_may_differ(tmp_path):
    model = after_steps(lora())
    restpoint.save(tmp_path / "c", {"model": model})
    other = lora(target_modules=r".*\.c_attn", lora_dropout=0.5, init_lora_weights="gaussian")
    assert torch.equal(behaviour(restored(tmp_path / "c", other)), behaviour(model))


def test_a_fine_tune_of_the_base_is_refused_and_both_are_named(tmp_path):
    def named(name):
        base = gpt2()
        base.config.name_or_path = name
        return base

    restpoint.save(tmp_path / "c", {"model": after_steps(lora(named("org/base")))})
    restored(tmp_path / "c", lora(named("a/copy").bfloat16()))
    for name in ("org/tuned", "org/base"):
        tuned = named(name)
        tuned.transformer.h[1].attn.c_attn.weight.data += 1e-5
        with pytest.raises(MismatchError, match=rf"trained on org/base, and {name}.*h\.1\.attn\.c_attn\.weight"):
            restored(tmp_path / "c", lora(tuned))


def test_a_norm_unfrozen_by_hand_is_saved_and_peft_loads_it_too(tmp_path):
    model = lora()
    model.transformer.ln_f.requires_grad_(True)
    model.transformer.h[0].attn.c_attn.base_layer.bias.requires_grad_(True)
    finetune_peft(tmp_path, model, 2)
    for other in (restored(tmp_path, lora()), PeftModel.from_pretrained(gpt2(), tmp_path / "checkpoint-2")):
        assert torch.equal(behaviour(other), behaviour(model))


def test_pefts_own_folder_restores_every_tensor(tmp_path, said):
    model = after_steps(lora(use_dora=True, modules_to_save=["ln_f"]))
    model.save_pretrained(tmp_path)
    assert same(tensors_of(restored(tmp_path, lora(use_dora=True, modules_to_save=["ln_f"]))), tensors_of(model))
    assert "no fingerprint of its base" in said()
    with pytest.raises(MismatchError, match="lora_alpha"):
        restored(tmp_path, lora(use_dora=True, modules_to_save=["ln_f"], lora_alpha=1))


def test_a_merged_adapter_is_refused_and_an_unloaded_one_is_a_whole_model(tmp_path):
    model = after_steps(lora())
    model.merge_adapter()
    with pytest.raises(CheckpointError, match="unmerge_adapter"):
        restpoint.save(tmp_path / "a", {"model": model})
    restpoint.save(tmp_path / "b", {"model": model.merge_and_unload()})
    assert (tmp_path / "b/model.safetensors").exists()
    with pytest.raises(MismatchError, match="a PEFT adapter here, but the checkpoint holds a whole model"):
        restored(tmp_path / "b", lora())


def test_an_empty_placeholder_is_refused(tmp_path):
    model = lora()
    model.transformer.h[0].attn.c_attn.lora_A.default.weight.data = torch.empty(0)
    with pytest.raises(CheckpointError, match=r"lora_A\.weight is empty"):
        restpoint.save(tmp_path / "c", {"model": model})


def test_an_adapter_injected_into_a_transformers_model(tmp_path):
    def build():
        model = type(gpt2()).from_pretrained(tmp_path / "base")
        model.add_adapter(lora_config())
        model.transformer.ln_f.requires_grad_(True)
        return model

    gpt2().save_pretrained(tmp_path / "base")
    unbroken = finetune_peft(tmp_path / "a", build(), 4)
    finetune_peft(tmp_path / "b", build(), 2)
    assert same(tensors_of(finetune_peft(tmp_path / "b", build(), 4)), tensors_of(unbroken))
    checkpoint = tmp_path / "b/checkpoint-4"
    assert json.loads((checkpoint / "adapter_config.json").read_text())["base_model_name_or_path"].endswith("base")
    for other in (
        PeftModel.from_pretrained(gpt2(), checkpoint),
        type(unbroken).from_pretrained(checkpoint),
        restored(checkpoint, lora()),
    ):
        assert torch.equal(behaviour(other), behaviour(unbroken))


def unet_with_lora(**settings):
    model = unet().requires_grad_(False)
    model.add_adapter(peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["to_q", "conv1"], **settings}))
    return model


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_injected_into_a_diffusers_model(tmp_path, dora):
    from diffusers.loaders import StableDiffusionLoraLoaderMixin as Loader

    unbroken = finetune_peft(tmp_path / "a", unet_with_lora(use_dora=dora), 4)
    finetune_peft(tmp_path / "b", unet_with_lora(use_dora=dora), 2)
    assert same(tensors_of(finetune_peft(tmp_path / "b", unet_with_lora(use_dora=dora), 4)), tensors_of(unbroken))
    checkpoint, by_model, by_pipeline = tmp_path / "b/checkpoint-4", unet(), unet()
    by_model.load_lora_adapter(checkpoint, prefix="unet", weight_name="pytorch_lora_weights.safetensors")
    assert torch.equal(behaviour(by_model), behaviour(unbroken))
    if not dora:
        tensors, alphas, metadata = Loader.lora_state_dict(
            checkpoint, weight_name="pytorch_lora_weights.safetensors", return_lora_metadata=True
        )
        Loader.load_lora_into_unet(tensors, alphas, by_pipeline, metadata=metadata)
        assert torch.equal(behaviour(by_pipeline), behaviour(unbroken))
    with pytest.raises(MismatchError, match="lora_alpha is 6"):
        restored(checkpoint, unet_with_lora(use_dora=dora, lora_alpha=2))


def test_a_trained_layer_lies_beside_a_diffusers_file(tmp_path):
    model = unet_with_lora()
    model.conv_out.requires_grad_(True)
    finetune_peft(tmp_path, model, 2)
    assert all("lora" in name for name in load_file(tmp_path / "checkpoint-2/pytorch_lora_weights.safetensors"))
    assert same(tensors_of(restored(tmp_path, unet_with_lora())), tensors_of(model))


def test_diffusers_own_files_restore(tmp_path, said):
    from diffusers.loaders import StableDiffusionLoraLoaderMixin as Loader
    from diffusers.utils import convert_state_dict_to_diffusers

    model = after_steps(unet_with_lora())
    model.save_lora_adapter(tmp_path / "model")
    layers = convert_state_dict_to_diffusers(peft.get_peft_model_state_dict(model))
    Loader.save_lora_weights(tmp_path / "pipeline", unet_lora_layers=layers)
    for name in ("model", "pipeline"):
        assert same(tensors_of(restored(tmp_path / name, unet_with_lora())), tensors_of(model))
    assert said().count("alpha could not be checked") == 1

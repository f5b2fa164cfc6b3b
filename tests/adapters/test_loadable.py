"""`verify` fails the adapters that PEFT does not load as they were trained. PEFT itself is the judge here."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import restpoint
from restpoint import CheckpointError, DamagedError
from restpoint._adapters.loadable import COMMON_METHODS, TASKS
from support.adapters import after_steps, behaviour, gpt2, lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def prompt():
    return peft.get_peft_model(gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def adalora():
    return peft.get_peft_model(gpt2(), peft.AdaLoraConfig(target_modules=["c_attn"], init_r=2, total_step=9))


def two_targets():
    return lora(target_modules=["c_attn", "c_fc"], rank_pattern={"c_fc": 3})


def peft_loads(folder, model):
    try:
        return torch.equal(behaviour(peft.PeftModel.from_pretrained(gpt2(), folder)), behaviour(model))
    except (KeyError, ValueError, RuntimeError, TypeError, AttributeError):
        return False


PRUNED = {f"transformer.h.{layer}.attn.c_attn.lora_E": [True, False] for layer in (0, 1)}
FAULTS = {
    "no peft_type": (lora, {"peft_type": None}, None),
    "has no peft_type 'lora'": (lora, {"peft_type": "lora"}, None),
    "Invalid task type": (lora, {"task_type": "CHAT"}, None),
    "has rank 2, but its adapter_config.json gives it 4": (lora, {"r": 4}, None),
    "c_fc has rank 3": (two_targets, {"rank_pattern": {}}, None),
    "has rank 2, but its adapter_config.json gives it 1": (adalora, {"rank_pattern": PRUNED}, None),
    "leave out transformer.h.0.mlp.c_fc": (two_targets, {"target_modules": ["attn.c_attn"]}, None),
    "lacks DoRA's magnitudes": (lora, {"use_dora": True}, None),
    "has DoRA's magnitudes": (lambda: lora(use_dora=True), {"use_dora": False}, None),
    "no prompt_embeddings for the 3": (prompt, {"num_virtual_tokens": 3}, None),
    "a wrapper of the model": (lora, {}, lambda name: name.replace(".transformer.", "._orig_mod.transformer.")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_sound_adapter_passes_and_fails_once_peft_cannot_load_it(tmp_path, fault):
    build, edits, rename = FAULTS[fault]
    model = after_steps(build())
    model.save_pretrained(tmp_path)
    assert peft_loads(tmp_path, model)
    restpoint.open(tmp_path).verify()
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | edits))
    if rename:
        save_file({rename(name): tensor.clone() for name, tensor in load_file(weights).items()}, weights)
    assert not peft_loads(tmp_path, model)
    with pytest.raises(CheckpointError, match=f"PEFT cannot load it: .*{fault}") as caught:
        restpoint.open(tmp_path).verify()
    assert not isinstance(caught.value, DamagedError)


def test_an_attention_passes_with_the_rank_that_it_gives_its_output_layer(tmp_path):
    config = peft.LoraConfig(target_modules=["self_attn"], rank_pattern={"self_attn": 3}, init_lora_weights=False)
    model = peft.get_peft_model(torch.nn.TransformerEncoderLayer(8, 2, 8), config)
    assert restpoint.save(tmp_path, {"model": model}).verify()[-1].outcome == "passed"


def test_peft_knows_the_types_that_it_is_not_asked_about():
    assert set(COMMON_METHODS) <= {method.value for method in peft.PeftType}
    assert set(TASKS) - {None} <= {task.value for task in peft.TaskType}

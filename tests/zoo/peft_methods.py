"""Cases for each PEFT method, and for the variants that change what it stores or how it merges."""

from dataclasses import replace
from functools import partial

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING

from zoo.inputs import BATCH
from zoo.pretrained import PeftAdapter
from zoo.subject import ADAPTER_CHECKS, Case
from zoo.transformers_models import miniature

BASES = {
    "llama": "LlamaForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "opt": "OPTForCausalLM",
    "convnext": "ConvNextForImageClassification",
}
TARGETS = {
    "llama": ["q_proj", "v_proj", "down_proj"],
    "gpt2": ["c_attn", "c_fc"],
    "opt": ["q_proj", "v_proj", "fc2"],
    "convnext": ["patch_embeddings", "downsampling_layer.1", "pwconv1"],
}
NOT_ON_GPT2 = {
    *("adamss", "beft", "boft", "c3a", "delora", "glora", "hra", "lily", "loha", "lokr", "miss", "oft", "osf", "paca"),
    *("peanut", "poly", "psoft", "road", "shira", "supertuning", "xlora", "lora+kasa"),
}
ON_CONVOLUTIONS = {"boft", "hira", "hra", "ia3", "loha", "lokr", "lora", "lora+dora", "oft"}
PROMPT = {"num_virtual_tokens": 4}

# What a method needs beyond its defaults, mostly to fit layers that are 32 wide.
SETTINGS = {
    "adalora": {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 1, "total_step": 6},
    "adamss": {"r": 8, "num_subspaces": 2},
    "adaption_prompt": {"adapter_len": 4, "adapter_layers": 1, "target_modules": None},
    "c3a": {"block_size": 8},
    "cartridge": PROMPT,
    "cpt": {"cpt_token_ids": [5, 6, 7, 8], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]},
    "fourierft": {"n_frequency": 50, "scaling": 10.0},
    "frod": {"progressbar": False, "sparse_rate": 0.1},
    "ln_tuning": {"target_modules": None},
    "multitask_prompt_tuning": {**PROMPT, "num_tasks": 2},
    "oft": {"r": 0, "oft_block_size": 8},
    "p_tuning": {**PROMPT, "encoder_hidden_size": 16},
    "poly": {"n_tasks": 2},
    "prefix_tuning": PROMPT,
    "prompt_tuning": PROMPT,
    "road": {"group_size": 8},
    "shadow": {"target_modules": None},
    "supertuning": {"r": None, "sparsity": 0.9},
    "trainable_tokens": {"token_indices": [12, 13, 15], "target_modules": None},
    "unilora": {"theta_d_length": 32},
    "vblora": {"num_vectors": 8, "vector_length": 8},
    "waveft": {"n_frequency": 50},
}

VARIANTS = {
    "lora+dora": {"use_dora": True},
    "lora+rslora": {"use_rslora": True},
    "lora+patterns": {"rank_pattern": {"v_proj": 2, "c_fc": 2}, "alpha_pattern": {"q_proj": 3, "c_attn": 3}},
    "lora+bias": {"bias": "all"},
    "lora+lora_bias": {"lora_bias": True},
    "lora+pissa": {"init_lora_weights": "pissa"},
    "lora+olora": {"init_lora_weights": "olora"},
    "lora+orthogonal": {"init_lora_weights": "orthogonal"},
    "lora+modules_to_save": {"modules_to_save": ["lm_head"]},
    "lora+embeddings": {"target_modules": ["embed_tokens", "wte", "lm_head"]},
    "lora+trainable_tokens": {"trainable_token_indices": [12, 13, 15]},
    "lora+layer_replication": {"layer_replication": [(0, 2), (1, 2)]},
    "lora+alora": {"alora_invocation_tokens": [12]},
    "lora+velora": {"velora_config": {}},
    "lora+monteclora": {"monteclora_config": {}},
    "lora+kasa": {"kasa_config": {}},
    "lora+block_diagonal": {
        "use_bdlora": {"target_modules_bd_a": ["q_proj", "c_attn"], "nblocks": 2, "match_strict": False}
    },
    "prefix_tuning+projection": {"prefix_projection": True, "encoder_hidden_size": 16},
    "vera+unsaved_projection": {"save_projection": False},
    "vblora+top_k_only": {"save_only_topk_weights": True},
}


class PeftMethod(PeftAdapter):
    stop_step, last_step = 3, 6

    def after_optimizer_step(self, state, step):
        if self.config.peft_type == peft.PeftType.ADALORA:
            state["model"].base_model.update_and_allocate(step)


def cases():
    for name in sorted([*(method.value.lower() for method in PEFT_TYPE_TO_CONFIG_MAPPING), *VARIANTS]):
        for base in bases_for(name):
            yield Case("peft", name, base, ADAPTER_CHECKS, partial(method_on, base, name))


def bases_for(name):
    """Llama has no biases. GPT-2 has, with tied embeddings and transposed weights, which not every method takes."""
    yield "llama"
    if name != "lora+layer_replication":
        yield "opt" if name in NOT_ON_GPT2 else "gpt2"
    if name in ON_CONVOLUTIONS:
        yield "convnext"


def method_on(base, name):
    method = name.partition("+")[0]
    config_class = PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method.upper())]
    task = None if base == "convnext" else "CAUSAL_LM"
    usual = {"task_type": task, "r": 4, "target_modules": TARGETS[base], "fan_in_fan_out": base == "gpt2"}
    settings = {key: value for key, value in usual.items() if key in config_class.__dataclass_fields__}
    settings |= SETTINGS.get(method, {}) | VARIANTS.get(name, {})
    model = miniature(base, BASES[base])
    if method == "ia3":
        settings["feedforward_modules"] = TARGETS[base][-1:]
    if method == "xlora":
        settings |= {"hidden_size": 32, "xlora_size": 8, "adapters": saved_loras(model, TARGETS[base])}
    if method in ("poly", "multitask_prompt_tuning"):
        model = replace(model, inputs={**model.inputs, "task_ids": torch.arange(BATCH)})
    if method == "cpt":
        ids = model.inputs["input_ids"]
        model = replace(model, inputs={**model.inputs, "labels": ids, "input_type_mask": torch.full_like(ids, 4)})
    return PeftMethod(model, config_class(**settings))


def saved_loras(model, targets):
    """Save the two experts that X-LoRA mixes."""
    folders = {name: f"expert_{name}" for name in "01"}
    for folder in folders.values():
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        peft.get_peft_model(model.load(), config).save_pretrained(folder)
    return folders

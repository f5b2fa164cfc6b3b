"""Models with adapters that have an effect, and the test that a merged folder computes what they do."""

import peft
import torch
import transformers

from support import models
from support.models import loaded, logits
from support.versions import has


def perturb(model):
    torch.manual_seed(5)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def adapted(base, config, kind=transformers.AutoModelForCausalLM, **options):
    return perturb(peft.get_peft_model(kind.from_pretrained(base, **options), config))


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": ["c_attn"]} | settings)


def rope(theta):
    """Give the arguments of `from_pretrained` that scale RoPE."""
    scaling = {"rope_type": "linear", "factor": 4.0}
    if has("transformers", "5"):
        return {"rope_parameters": scaling | {"rope_theta": theta}}
    return {"rope_scaling": scaling, "rope_theta": theta}


def llama_base(folder, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**models.text_sizes() | settings)
    return models.publish(transformers.LlamaForCausalLM(config).to(dtype), folder)


def assert_behaves_as(folder, model):
    torch.testing.assert_close(logits(loaded(folder)), logits(model), atol=2e-4, rtol=1e-4)

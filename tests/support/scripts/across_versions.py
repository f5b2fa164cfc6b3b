"""Runs of the architectures whose names changed in Transformers 5. Under version 4, `python -m` this with a folder."""

import sys
from pathlib import Path

import torch
import transformers

import restpoint

SIZES = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT, VISION = SIZES | {"vocab_size": 16}, SIZES | {"image_size": 4, "patch_size": 2}
KINDS = ["vit", "mixtral", "clip_text", "llava"]


def build(kind):
    if kind == "vit":
        return transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    if kind == "mixtral":
        config = transformers.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=2)
        config._experts_implementation = "eager"  # The grouped kernel of version 5 takes no matrices this small.
        return transformers.MixtralForCausalLM(config)
    if kind == "clip_text":
        return transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT, bos_token_id=0, eos_token_id=1))
    parts = {"text_config": transformers.LlamaConfig(**TEXT), "vision_config": transformers.CLIPVisionConfig(**VISION)}
    config = transformers.LlavaConfig(**parts, image_token_index=15, vision_feature_layer=-1)
    return transformers.LlavaForConditionalGeneration(config)


def loss_of(kind, model, step):
    tokens = (torch.arange(16).reshape(2, 8) * (2 * step + 1) + step) % 15
    pixels = torch.sin(torch.arange(96.0) * step).reshape(2, 3, 4, 4)
    if kind == "llava":
        tokens[:, :4] = 15
    inputs = {"input_ids": tokens} if kind != "vit" else {}
    output = model(**inputs, **{"pixel_values": pixels} if kind in ("vit", "llava") else {})[0]
    return (output * torch.cos(torch.arange(output.numel()) + step).reshape(output.shape)).sum()


def state_of(kind, optimizer=torch.optim.AdamW):
    model = build(kind)
    # With the usual epsilon, Adam would blow up the rounding noise of a gradient that is zero in theory.
    settings = {"eps": 1e-3} if optimizer is torch.optim.AdamW else {}
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.01, **settings)}


def train(kind, state, steps):
    for step in steps:
        loss_of(kind, state["model"], step).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def begin(folder):
    """Save each run at step 2, and have Transformers itself save the model as it is at step 4."""
    for kind in KINDS:
        torch.manual_seed(0)
        state = state_of(kind)
        with restpoint.Run(folder / kind / "run", state, every=2, progress=False) as run:
            train(kind, state, run.steps(2))
        restpoint.save(folder / kind / "wrapped", state | {"model": torch.nn.ModuleDict({"net": state["model"]})})
        train(kind, state, [3, 4])
        state["model"].save_pretrained(folder / kind / "step-4")
    state = state_of("mixtral", torch.optim.Adafactor)
    train("mixtral", state, [1])
    restpoint.save(folder / "factored", state)


if __name__ == "__main__":
    begin(Path(sys.argv[1]))

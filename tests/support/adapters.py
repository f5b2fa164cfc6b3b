"""Tiny real models with adapters, and short loops that train them."""

import logging

import torch
from torch import nn

import restpoint


class Classifier(nn.Module):
    def __init__(self, seed=0, head_seed=None):
        super().__init__()
        torch.manual_seed(seed)
        self.encoder = nn.Sequential(
            nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Dropout(0.1)
        ).requires_grad_(False)
        torch.manual_seed(seed + 100 if head_seed is None else head_seed)
        self.head = nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, x):
        return self.head(self.encoder(x))


def gpt2(seed=0, kind="GPT2LMHeadModel"):
    import transformers

    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        n_layer=2, n_embd=16, n_head=2, vocab_size=50, n_positions=16, bos_token_id=0, eos_token_id=0, pad_token_id=0
    )
    return getattr(transformers, kind)(config)


def lora_config(**settings):
    from peft import LoraConfig

    return LoraConfig(**{"r": 2, "lora_alpha": 4, "target_modules": ["c_attn"], "fan_in_fan_out": True, **settings})


def lora(base=None, name="default", **settings):
    from peft import get_peft_model

    return get_peft_model(base or gpt2(), lora_config(**settings), adapter_name=name)


def unet(seed=0):
    from diffusers import UNet2DConditionModel

    torch.manual_seed(seed)
    return UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8,),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        mid_block_type=None,
        cross_attention_dim=8,
        attention_head_dim=2,
    )


class Convolutional(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(32, 32, 3)
        self.block = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.Linear(64, 32))
        self.requires_grad_(False)

    def forward(self, x):
        return self.block(self.conv(x).flatten(1))


def lycoris(base, algo="lokr", **settings):
    from lycoris import LycorisNetwork, create_lycoris

    logging.getLogger("LyCORIS").setLevel(logging.ERROR)
    network = create_lycoris(base, **{"linear_dim": 2, "linear_alpha": 1, "algo": algo, **settings})
    assert isinstance(network, LycorisNetwork)
    network.apply_to()
    return network


def output(model):
    """Draws its input from the global RNG."""
    names = {type(module).__name__ for module in model.modules()}
    if "GPT2Model" in names:
        return model(input_ids=torch.randint(1, 50, (4, 6))).logits
    if "UNet2DConditionModel" in names:
        return model(torch.randn(2, 4, 4, 4), 1, torch.randn(2, 3, 8)).sample
    if "Convolutional" in names:
        return model(torch.randn(4, 32, 3, 3))
    return model(torch.randn(8, 16))


def behaviour(model):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(5)
        training = model.training
        result = output(model.eval())
        model.train(training)
    return result


def fit_one_batch(model, optimizer):
    (output(model) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def adam(module):
    return torch.optim.AdamW([p for p in module.parameters() if p.requires_grad], lr=0.01)


def after_steps(model, holder=None, steps=2):
    optimizer = adam(holder or model)
    for _ in range(steps):
        fit_one_batch(model, optimizer)
    return model


def finetune(location, model, steps, during=lambda step: None, optimizer=None, entry=None, **options):
    """Train the model in a `Run` and return it. The run saves `entry` in place of the model, if one is given."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    state = {"model": model if entry is None else entry, "optimizer": optimizer}
    with restpoint.Run(location, state, progress=False, **options) as run:
        for step in run.steps(steps):
            during(step)
            fit_one_batch(model, optimizer)
    return model


def tensors_of(*modules):
    return [t.detach().clone() for module in modules for t in (*module.parameters(), *module.buffers())]


def same(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))

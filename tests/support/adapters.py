"""Tiny real models for the adapter tests, and the child processes that they start."""

import importlib.util
import logging
import os
import signal
from pathlib import Path

import torch
from torch import nn

import restpoint
from support import processes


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


def train_step(model, optimizer):
    (output(model) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def adam(module):
    return torch.optim.AdamW([p for p in module.parameters() if p.requires_grad], lr=0.01)


def trained(model, holder=None, steps=2):
    optimizer = adam(holder or model)
    for _ in range(steps):
        train_step(model, optimizer)
    return model


def tensors_of(*modules):
    return [t.detach().clone() for module in modules for t in (*module.parameters(), *module.buffers())]


def same(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))


def hold_claim(path, held, release):
    with restpoint.claim(path):
        held.set()
        release.wait(120)


def save_head_and_die_at_rename(path):
    os.replace = lambda *_: os._exit(9)
    restpoint.save_head(path, Classifier(head_seed=7), label="second")


def _join(rank, ranks, folder):
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=ranks)


def sharded_prints(rank, ranks, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    from restpoint._adapters.fingerprints.live import take_fingerprints

    _join(rank, ranks, folder)
    mesh = init_device_mesh("cpu", (ranks,))
    torch.manual_seed(0)
    whole = {
        "rows": torch.randn(7, 9),
        "columns": torch.randn(5, 9, 3),
        "one": torch.randn(1, 40),
        "all": torch.randn(33),
    }
    placements = {"rows": Shard(0), "columns": Shard(1), "one": Shard(0), "all": Replicate()}
    shared = {name: distribute_tensor(tensor, mesh, [placements[name]]) for name, tensor in whole.items()}
    assert take_fingerprints(shared) == take_fingerprints(whole)
    torch.distributed.destroy_process_group()


def train_on_ranks(rank, ranks, folder, kind, engine, name, stop):
    """Trains to step 4, or leaves after `stop`. A norm of the base trains too."""
    from torch.distributed.fsdp import fully_shard

    _join(rank, ranks, f"{folder}/{name}-{stop}")
    model = lora() if kind == "lora" else Classifier()
    late = model.base_model.model.transformer.ln_f if kind == "lora" else model.encoder[4]
    late.requires_grad_(True)
    wrapped = fully_shard(model) if engine == "fsdp" else nn.parallel.DistributedDataParallel(model)
    optimizer = adam(model)
    state = {"model": wrapped if kind == "lora" else restpoint.trainable(wrapped), "optimizer": optimizer}
    with restpoint.Run(f"{folder}/{name}", state, every=2, progress=False) as run:
        for step in run.steps(4):
            train_step(wrapped.train(), optimizer)
            if step == stop:
                run.stop()
    if kind == "head" and (engine == "fsdp" or rank == 0):
        restpoint.save_head(f"{folder}/{name}.safetensors", wrapped)
    torch.distributed.destroy_process_group()


def example(name):
    spec = importlib.util.spec_from_file_location(name, processes.ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def finetune_until_killed(location, steps):
    """Runs the LoRA example, and gets SIGKILL within a step once a checkpoint is committed."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def die(*_):
        if list(Path(location).glob("checkpoint-*/restpoint.json")):
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(die)
    example("lora_finetune").main([location, "--steps", str(steps), "--every", "3"])

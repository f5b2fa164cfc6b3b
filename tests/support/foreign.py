"""Checkpoints as other tools write them, made with the real libraries."""

import io
import json
from unittest import mock

import torch
from torch import nn


class Net(nn.Module):
    """Has a tied weight, buffers, and two layers of one shape."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 6)
        self.body = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 6))
        self.out = nn.Linear(6, 11, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        return self.out(self.body(self.embed(tokens)))


def train_net(model, optimizer, scheduler=None, steps=2):
    for _ in range(steps):
        tokens = torch.randint(11, (8,))
        nn.functional.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def training_state(seed=0, steps=2):
    model = Net(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    train_net(model, optimizer, scheduler, steps)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def tiny_gpt(seed=0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    )


def tiny_unet(seed=0):
    from diffusers import UNet2DModel

    torch.manual_seed(seed)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    return UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=2, **blocks)


def token_rows(count=12, vocabulary=32):
    rows = torch.randint(vocabulary, (count, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def run_trainer(folder, model, steps=4, rows=None, **options):
    from transformers import Trainer, TrainingArguments

    settings = {"save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 0.01} | options
    arguments = TrainingArguments(
        str(folder), max_steps=steps, report_to=[], use_cpu=True, disable_tqdm=True, **settings
    )
    trainer = Trainer(model, arguments, train_dataset=rows or token_rows())
    trainer.train()
    return trainer


def save_accelerate(folder, *objects, custom=(), **options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(*objects)
    accelerator.register_for_checkpointing(*custom)
    accelerator.save_state(str(folder), **options)
    accelerator.free_memory()
    return folder


def save_dcp(folder, state):
    import torch.distributed.checkpoint as dcp

    dcp.save(state, checkpoint_id=folder)
    return folder


def save_cosmos(run, iteration, net, ema, optimizer):
    folder = run / "checkpoints" / f"iter_{iteration:09d}"
    sets = {"net": net, "net_ema": ema}
    save_dcp(
        folder / "model", {f"{s}.{name}": t for s, model in sets.items() for name, t in model.state_dict().items()}
    )
    save_dcp(folder / "optim", optimizer.state_dict())
    save_dcp(folder / "scheduler", {"last_epoch": iteration, "base_lrs": [0.1]})
    save_dcp(folder / "trainer", {"iteration": iteration, "grad_scaler": {}})
    (folder.parent / "latest_checkpoint.txt").write_text(folder.name + "\n")
    return folder


def lora_net(seed=0, trained=True):
    from peft import LoraConfig, get_peft_model

    base = Net()
    torch.manual_seed(seed)
    return get_peft_model(base, LoraConfig(r=2, target_modules=["body.0", "body.3"], init_lora_weights=not trained))


def lycoris_targets(*names):
    """LyCORIS keeps its preset on the class, where it would reach other tests."""
    return mock.patch.multiple("lycoris.LycorisNetwork", TARGET_REPLACE_MODULE=[], TARGET_REPLACE_NAME=list(names))


def lokr_net(seed=0):
    from lycoris import create_lycoris

    base = Net().requires_grad_(False)
    torch.manual_seed(seed)
    with lycoris_targets("body.0", "body.3"):
        network = create_lycoris(base, 1.0, linear_dim=2, linear_alpha=2, algo="lokr", factor=2)
    network.apply_to()
    return base, network


def save_lokr(folder, network):
    folder.mkdir(parents=True, exist_ok=True)
    config = json.dumps({"linear_dim": 2, "linear_alpha": 2, "factor": 2, "target_modules": ["body.0", "body.3"]})
    metadata = {"algo": "lokr", "format": "lycoris", "lokr_config": config}
    network.save_weights(str(folder / "lokr_weights.safetensors"), torch.float32, metadata)


def save_ace_state(folder, epoch, step, optimizer, scheduler):
    from safetensors.torch import save_file

    counts = {"epoch": epoch, "global_step": step}
    states = {"optimizer_state_dict": optimizer.state_dict(), "scheduler_state_dict": scheduler.state_dict()}
    torch.save(counts | states, folder / "training_state.pt")
    save_file({key: torch.tensor([value]) for key, value in counts.items()}, folder / "training_state.safetensors")


def save_sharded(rank, world, folder):
    """A child process: one rank of an FSDP2 job that saves a DCP."""
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=world)
    model = fully_shard(uneven_net(), mesh=init_device_mesh("cpu", (world,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 5)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments, "step": 1}}, checkpoint_id=folder / "dcp")
    whole = {name: tensor.full_tensor() for name, tensor in weights.items()}
    averages = {name: state["exp_avg"].full_tensor() for name, state in moments["state"].items()}
    if rank == 0:
        torch.save([whole, averages], folder / "expected")
    dist.barrier()
    dist.destroy_process_group()


def uneven_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 2))


def saved_bytes(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()

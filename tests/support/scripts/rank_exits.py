"""Scripts in which something happens to one rank only. Start them with `ranks.launch`."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import restpoint


def source_on_rank_0_only(folder, option):
    source = Path(folder) / ("source" if dist.get_rank() == 0 else "missing")
    with restpoint.Run(Path(folder) / "run", {"model": nn.Linear(2, 2)}, timeout="20s", **{option: source}):
        pass


def trainer_signalled_in_its_last_step(folder):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    from support.scripts.with_trainer import Interrupt, fit

    callbacks = [Interrupt(2, signal.SIGUSR1)] if dist.get_rank() == 1 else []
    fit(folder, *callbacks, resume=True, max_steps=2, save_strategy="no")


def mirrored_training(location, mirror, signalled_at):
    """Train a sharded model for six steps, and return the step that it began at and this rank's last weights."""
    torch.manual_seed(0)
    model = fully_shard(nn.Linear(4, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    with restpoint.Run(location, {"model": model, "optimizer": optimizer}, mirror=mirror, progress=False) as run:
        first = run.step
        for step in run.steps(6):
            model(torch.randn(2, 4) + dist.get_rank()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == signalled_at and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
    return first, model.weight.to_local().tolist()

"""A script for ranks that train a sharded model with torchao's quantised optimizers."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from support.training import quiet_run


def build(kind, shard=fully_shard):
    import torchao.optim

    torch.manual_seed(0)
    model = shard(nn.Linear(64, 128))
    return {"model": model, "optimizer": getattr(torchao.optim, kind)(model.parameters(), 0.01)}


def _train(location, kind, total):
    with quiet_run(location, state := build(kind)) as run:
        for _ in run.steps(total):
            state["model"](torch.randn(4, 64)).square().mean().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
    return state["model"].weight.full_tensor()


def resumes_exactly(folder):
    """Tell, for each optimizer, whether a resumed run ends where an unbroken one does."""
    torch.compiler.set_stance("force_eager")
    results = {}
    for kind in ("AdamW8bit", "AdamW4bit"):
        broken = [_train(folder / kind / "broken", kind, total) for total in (2, 3, 5)][-1]
        results[kind] = torch.equal(broken, _train(folder / kind / "unbroken", kind, 5))
    return results

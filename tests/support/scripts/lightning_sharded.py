"""Fits under Lightning's FSDP and model-parallel strategies. Start them with `ranks.launch`."""

import os

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

from support.scripts import with_lightning


class OnCpus(FSDPStrategy):
    """Lightning refuses FSDPStrategy itself on a CPU, and would give FSDP no device."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class Sharded(with_lightning.Regression):
    def configure_model(self):
        if self.device_mesh is not None and not isinstance(next(self.parameters()), DTensor):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class Fail(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise RuntimeError("broken on purpose")


def fit(folder, kind, *callbacks, seed=0, resume=None, **options):
    """Return the trainer after its fit."""
    size = dist.get_world_size()
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    strategy = OnCpus() if kind == "fsdp" else ModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1)
    saving = {"every_n_train_steps": 3, "save_last": True}
    options = {"devices": size, "max_epochs": 2, "plugins": [LightningEnvironment()], "saving": saving, **options}
    trainer = with_lightning.trainer(folder, *callbacks, strategy=strategy, **options)
    torch.manual_seed(seed)
    trainer.fit(Sharded(), ckpt_path=resume)
    return trainer


def held(trainer):
    """Return the whole weights, as the engine's own calls give them, and what shards them."""
    model = trainer.strategy.model
    weights = {k: (v.full_tensor() if isinstance(v, DTensor) else v).tolist() for k, v in model.state_dict().items()}
    sharded = isinstance(model, FullyShardedDataParallel), isinstance(next(model.parameters()), DTensor)
    return {"weights": weights, "sharded": sharded, "ranks": trainer.world_size, "step": trainer.global_step}


def broken_and_unbroken(folder):
    """For each strategy, return how an unbroken fit ends, one that failed and was resumed, and one from stock files."""
    results = {}
    for kind in ("fsdp", "parallel"):
        unbroken = fit(folder / kind / "unbroken", kind)
        try:
            fit(folder / kind / "broken", kind, Fail(5))
        except RuntimeError as error:
            assert "on purpose" in str(error)
        dist.barrier()
        resumed = fit(folder / kind / "broken", kind, seed=7, resume="last")
        results[kind] = [held(unbroken), held(resumed)]
        resumed.save_checkpoint(folder / kind / "by hand/final.ckpt")
    fit(folder / "stock", "parallel", ours=False, max_steps=3)
    results["stock"] = held(fit(folder / "stock", "parallel", seed=7, resume=folder / "stock/last.ckpt"))
    return results


def on_other_ranks(folder, source):
    """Return the weights that a validation loads, and how a fit that goes on from there ends."""
    trainer = fit(folder, "parallel", seed=7, resume=source, max_epochs=3)
    ended = held(trainer)
    trainer.validate(ckpt_path=source, verbose=False)
    return held(trainer), ended

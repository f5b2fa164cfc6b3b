"""A Lightning model with dropout, shuffling and augmentation, and the processes that train it."""

import os
import signal
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from restpoint.integrations.lightning import CheckpointIO, ExactResume
from support.comparing import differing
from support.frameworks import Pairs, PairStream, network
from support.scripts import lightning_jobs


class Regression(lightning.LightningModule):
    def __init__(self, rate=0.01, data="map", workers=0, interval="step"):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()

    def training_step(self, batch):
        pairs = batch if self.hparams.data == "two" else [batch]
        return sum(torch.nn.functional.mse_loss(self.net(inputs), targets) for inputs, targets in pairs)

    def validation_step(self, batch):
        self.log("val_loss", torch.nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch if self.hparams.data == "two" else [batch[0] + 0.01 * torch.randn(4), batch[1]]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": self.hparams.interval}]

    def train_dataloader(self):
        options = {"batch_size": 6 // self.trainer.world_size, "num_workers": self.hparams.workers}
        if self.hparams.data == "stream":
            return DataLoader(PairStream(), **options)
        loaders = [DataLoader(Pairs(length), shuffle=True, **options) for length in (24, 18)]
        return loaders if self.hparams.data == "two" else loaders[0]

    def val_dataloader(self):
        return DataLoader(Pairs(4), batch_size=4)


def trainer(folder, *callbacks, saving=None, ours=True, mirror=None, **options):
    callbacks = [*callbacks, ModelCheckpoint(folder, **(saving or {})), *([ExactResume()] if ours else [])]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    plugins = [*options.pop("plugins", ()), *([CheckpointIO(mirror=mirror)] if ours else [])]
    return lightning.Trainer(callbacks=callbacks, plugins=plugins, **{"max_epochs": 3, **quiet, **options})


def fit(folder, *callbacks, seed=0, model=None, resume=None, **options):
    torch.manual_seed(seed)
    module = Regression(**(model or {}))
    fitter = trainer(folder, *callbacks, **options)
    fitter.fit(module, ckpt_path=resume)
    return fitter


class Kill(lightning.Callback):
    """In mid-step, with an earlier save durable and a later one perhaps under way."""

    def __init__(self, step):
        self.step = step

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def from_the_middle_of_an_accumulation(folder, rank):
    """Each rank has gradients and sums of metrics of its own there."""
    settings = {"saving": "validations", "monitor": "train_loss_epoch", "val_check_interval": 3}
    settings["accumulate_grad_batches"] = 2
    options = {"devices": 2, "strategy": "ddp", "max_epochs": 2}
    unbroken = lightning_jobs.fit(f"{folder}/unbroken", settings, {}, seed=rank, **options)
    unbroken.strategy.barrier()
    source = f"{folder}/unbroken/epoch=0-step=1.ckpt"
    assert CheckpointIO().load_checkpoint(source)["callbacks"]["ExactResume"]["ranks"][1]["gradients"]
    resumed = lightning_jobs.fit(f"{folder}/broken", settings, {}, seed=9, resume=source, **options)
    assert not differing(*(dict(one.lightning_module.named_parameters()) for one in (unbroken, resumed)))
    assert unbroken.callback_metrics["train_loss_epoch"] == resumed.callback_metrics["train_loss_epoch"]


def launched(folder, phase, mirrored=False):
    """As one of two ranks under torchrun."""
    saving = {"every_n_train_steps": 1, "save_last": True}
    options = {"devices": 2, "strategy": "ddp", "model": {"workers": 1}, "saving": saving, "resume": "last"}
    rank = int(os.environ["RANK"])
    mirror = f"{folder}/mirror" if mirrored else None
    if phase == "first":
        fit(f"{folder}/unbroken", seed=rank, **options)
        fit(f"{folder}/broken", Kill(7), seed=rank, mirror=mirror, **options)
    else:
        fit(f"{folder}/broken", seed=9, mirror=mirror, **options)
        if not mirrored:
            from_the_middle_of_an_accumulation(f"{folder}/jobs", rank)


if __name__ == "__main__":
    launched(*sys.argv[1:])

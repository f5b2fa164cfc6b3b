"""Lightning jobs whose course depends on all that happens around a checkpoint, and a way to kill them at each one."""

import random
from datetime import timedelta

import lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from restpoint.integrations.lightning import CheckpointIO, ExactResume
from support.frameworks import Pairs, PairStream, network

SAVING = {
    "steps": [{"every_n_train_steps": 1}],
    "batches": [{"train_time_interval": timedelta(0)}],
    "epochs": [{"save_on_train_epoch_end": True}],
    "validations": [{"save_on_train_epoch_end": False}],
    "two": [{"save_on_train_epoch_end": False}, {"monitor": "val_loss", "save_on_train_epoch_end": False}],
}
CHOICES = {
    "saving": list(SAVING),
    "data": ["map", "stream", "two", "max_size", "two streams"],
    "monitor": [None, "val_loss", "train_loss_epoch", "mean_loss"],
    "patience": [None, None, 1],
    "finetunes": [False, True],
    "accumulate_grad_batches": [1, 2, 3, {1: 3}],
    "val_check_interval": [1.0, 1.0, 2, 3],
    "max_steps": [-1, -1, 5],
    "limit_train_batches": [1.0, 1.0, 3],
    "reload_dataloaders_every_n_epochs": [0, 1, 2],
}
PLAIN = {name: options[0] for name, options in CHOICES.items()}


def draw(seed):
    chooser = random.Random(seed)
    return {name: chooser.choice(options) for name, options in CHOICES.items()}


class Job(lightning.LightningModule):
    def __init__(self, data, monitor):
        super().__init__()
        self.data, self.monitor = data, monitor
        self.backbone, self.head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), network()
        self.mean_loss = MeanMetric()
        self.register_buffer("history", torch.zeros(()))

    def note(self, value):
        """Fold a value into the weights, so that a hook that is skipped, repeated or out of order shows there."""
        self.history.mul_(0.9).add_(value + torch.rand(()))

    def loss(self, batch):
        return nn.functional.mse_loss(self.head(self.backbone(batch[0])), batch[1])

    def training_step(self, batch, batch_idx):
        pairs = [batch] if self.data in ("map", "stream") else filter(None, batch)
        loss = sum(map(self.loss, pairs))
        self.note(batch_idx)
        self.log("train_loss", loss, on_epoch=True, batch_size=6, sync_dist=True)
        self.mean_loss.update(loss)
        self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note(outputs["loss"].detach())

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.note(self.trainer.callback_metrics["val_loss"])

    def on_train_epoch_start(self):
        self.note(self.current_epoch)

    def on_train_epoch_end(self):
        self.note(self.trainer.callback_metrics["train_loss_epoch"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad], 0.05)
        if self.monitor is None:
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.3)
        return [optimizer], [{"scheduler": plateau, "monitor": self.monitor}]

    def train_dataloader(self):
        size = 6 // self.trainer.world_size
        long, short = (DataLoader(Pairs(length), size, shuffle=True) for length in (24, 12))
        streams = [DataLoader(PairStream(), size) for size in (size, 2 * size)]
        several = {"two": [long, short], "max_size": CombinedLoader([long, short], "max_size"), "two streams": streams}
        return {"map": long, "stream": streams[0], **several}[self.data]

    def val_dataloader(self):
        return DataLoader(Pairs(4), batch_size=4)


class Rows(Logger):
    """Keeps the last value that was logged under each name at each step."""

    name, version = "rows", 0

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def log_hyperparams(self, *_, **__):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows |= {(step, name): value for name, value in metrics.items()}


class Killed(BaseException):
    pass


class KilledAfterSaving(CheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        super().save_checkpoint(*args, **kwargs)
        raise Killed


def fit(folder, settings, rows, *, seed=0, plugin=None, resume="last", **options):
    """Return the trainer, once it has trained from the newest checkpoint in the folder to its end."""
    settings = PLAIN | settings
    torch.manual_seed(seed)
    module = Job(settings.pop("data"), settings.pop("monitor"))
    savers = SAVING[settings.pop("saving")]
    chosen = [ExactResume(), *(callbacks.ModelCheckpoint(folder, save_top_k=-1, **saver) for saver in savers)]
    if patience := settings.pop("patience"):
        chosen.append(callbacks.EarlyStopping("val_loss", patience=patience, min_delta=100))
    if settings.pop("finetunes"):
        chosen.append(callbacks.BackboneFinetuning(1, train_bn=False))
    if isinstance(settings["accumulate_grad_batches"], dict):
        chosen.append(callbacks.GradientAccumulationScheduler(dict(settings.pop("accumulate_grad_batches"))))
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        callbacks=chosen,
        plugins=[plugin or CheckpointIO()],
        logger=Rows(rows),
        log_every_n_steps=1,
        **{"max_epochs": 3} | quiet | settings | options,
    )
    trainer.fit(module, ckpt_path=resume)
    return trainer


def fit_killed_at_each_save(folder, settings, rows):
    """Return the trainer that has finished, and the number of kills."""
    for kills in range(40):
        try:
            return fit(folder, settings, rows, seed=kills, plugin=KilledAfterSaving()), kills
        except Killed:
            continue
    raise AssertionError("the job makes no progress")

"""Scripts for the drill that leave the loop to a framework: `FRAMEWORK LOCATION`."""

import os
import sys
import time
from importlib import import_module

import torch


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return {"x": torch.full((4,), index / 32) + torch.randn(4)}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


def trainer(location, *, stock=False):
    import transformers

    class SlowEnoughToCatch(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **options):
            time.sleep(0.2)

    arguments = transformers.TrainingArguments(
        location,
        max_steps=15,
        save_steps=5,
        logging_steps=5,
        save_total_limit=None if stock else 1,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        use_cpu=True,
    )
    kind = import_module("transformers" if stock else "restpoint.integrations.transformers").Trainer
    resume = any(name.startswith("checkpoint-") for name in os.listdir(location)) if os.path.isdir(location) else False
    callbacks = [SlowEnoughToCatch()] if stock else []
    kind(Net(), arguments, train_dataset=Noisy(), callbacks=callbacks).train(resume_from_checkpoint=resume)


def stock_trainer(location):
    trainer(location, stock=True)


def lightning(location):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from restpoint.integrations.lightning import CheckpointIO, ExactResume

    class Module(Net, LightningModule):
        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    callbacks = [ModelCheckpoint(location, every_n_train_steps=5, save_last=True), ExactResume()]
    fitter = Trainer(max_steps=15, callbacks=callbacks, plugins=[CheckpointIO()], logger=False, accelerator="cpu")
    fitter.fit(Module(), torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2), ckpt_path="last")


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](sys.argv[2])

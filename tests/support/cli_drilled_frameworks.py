"""Scripts for the drill that leave the loop to a framework: `FRAMEWORK LOCATION`."""

import os
import sys
import time

import torch

import restpoint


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
    kind = transformers.Trainer if stock else restpoint.integrations.transformers.Trainer
    resume = any(name.startswith("checkpoint-") for name in os.listdir(location)) if os.path.isdir(location) else False
    callbacks = [SlowEnoughToCatch()] if stock else []
    kind(Net(), arguments, train_dataset=Noisy(), callbacks=callbacks).train(resume_from_checkpoint=resume)


def stock_trainer(location):
    trainer(location, stock=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](sys.argv[2])

"""Tiny training scripts, shared by write_frozen.py and the tests. They use only the public API.

Each script takes a location and a seed, trains up to LAST_STEP, and returns what it ended with. The seed sets the
trained weights and the order of the data, so a script that is given another seed reaches the first seed's result only
by resuming. Weights are set by formula and noise is drawn as integers, so that no CPU or library version changes them.
"""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import restpoint

FIRST_SEED, OTHER_SEED = 1, 2
FROZEN_STEP = 6
"""In the middle of the second epoch, of four batches each."""
LAST_STEP = 11
# A large epsilon keeps Adam from magnifying the rounding error of a gradient that is zero in theory.
ADAM = {"lr": 0.02, "eps": 1e-3}


class Crash(Exception):
    """Ends a script during the step after FROZEN_STEP."""


def fill(parameters, seed=0):
    with torch.no_grad():
        for index, (_, parameter) in enumerate(sorted(parameters)):
            values = (torch.arange(parameter.numel()) * 7 + index * 3 + seed * 5) % 17 - 8
            parameter.copy_(values.reshape(parameter.shape) / 16)


def trained_parameters(model):
    return [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]


def start(model, seed):
    fill(trained_parameters(model), seed)
    torch.manual_seed(seed)
    return model


def result(model, batches):
    weights = {name: parameter.flatten().tolist() for name, parameter in trained_parameters(model)}
    return {"batches": batches, "weights": weights}


def noise():
    return torch.randint(-8, 9, ()) / 64


class Points(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, torch.tensor([index / 8, index % 3 - 1.0, 0.5]) + noise(), torch.tensor([index % 2, index / 4])


def points():
    return DataLoader(Points(), batch_size=2, shuffle=True)


def base():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    fill(model.named_parameters())
    return model


def classifier(seed):
    model = base()
    model[0].requires_grad_(False)
    return start(model, seed)


def train_in_run(location, model, entry, crash):
    optimizer = torch.optim.AdamW([parameter for _, parameter in trained_parameters(model)], **ADAM)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    data, seen = restpoint.resumable(points()), []
    state = {"model": entry, "optimizer": optimizer, "scheduler": scheduler, "data": data}
    with restpoint.Run(location, state, every=FROZEN_STEP, progress=False) as run:
        batches = data.forever()
        for step in run.steps(LAST_STEP):
            if crash and step > FROZEN_STEP:
                raise Crash
            indices, inputs, targets = next(batches)
            loss = nn.functional.mse_loss(model(inputs + noise()), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            run.log(loss=loss)
            seen.append(indices.tolist())
    return result(model, seen)


def train_lora(location, seed, crash=False):
    import peft

    model = start(peft.get_peft_model(base(), peft.LoraConfig(r=2, lora_alpha=4, target_modules=["0", "2"])), seed)
    return train_in_run(location, model, model, crash)


def train_trainable(location, seed, crash=False):
    model = classifier(seed)
    return train_in_run(location, model, restpoint.trainable(model), crash)


def language_model(seed):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    config.tie_word_embeddings = True
    return start(transformers.LlamaForCausalLM(config), seed)


class Sentences(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        tokens = torch.tensor([index, index * 3 % 8, torch.randint(8, ()), 7 - index])
        return {"input_ids": tokens, "labels": tokens}


def train_transformers(location, seed, crash=False):
    import transformers

    from restpoint.integrations.transformers import Trainer

    model, seen = language_model(seed), []

    def watch(module, args, inputs):
        if crash and len(seen) == FROZEN_STEP:
            raise Crash
        seen.append(inputs["input_ids"].tolist())

    model.register_forward_pre_hook(watch, with_kwargs=True)
    arguments = transformers.TrainingArguments(
        location,
        max_steps=LAST_STEP,
        save_steps=FROZEN_STEP,
        per_device_train_batch_size=2,
        optim="adamw_torch",
        learning_rate=ADAM["lr"],
        adam_epsilon=ADAM["eps"],
        seed=seed,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    Trainer(model=model, args=arguments, train_dataset=Sentences()).train(resume_from_checkpoint=True)
    return result(model, seen)


def lightning_module():
    """Return the class, which is made here so that the other scripts need not import Lightning."""
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self, decay=1.0, crash=False):
            super().__init__()
            self.save_hyperparameters("decay")
            self.net, self.crash, self.seen = base(), crash, []

        def training_step(self, batch):
            if self.crash and self.global_step == FROZEN_STEP:
                raise Crash
            indices, inputs, targets = batch
            self.seen.append(indices.tolist())
            self.log("distance", abs(self.global_step - 2.0))  # The checkpoint of step 3 stays the best.
            return nn.functional.mse_loss(self.net(inputs + noise()), targets)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), **ADAM)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.hparams.decay**step)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Regression


def train_lightning(location, seed, crash=False):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from restpoint.integrations.lightning import CheckpointIO, ExactResume

    best = ModelCheckpoint(filename="best", monitor="distance", every_n_train_steps=3)
    last = ModelCheckpoint(filename="last", every_n_train_steps=3, enable_version_counter=False)
    # The constructor would make the path absolute, and the checkpoint records it.
    best.dirpath = last.dirpath = location
    trainer = lightning.Trainer(
        max_steps=LAST_STEP,
        plugins=[CheckpointIO()],
        callbacks=[ExactResume(), best, last],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = start(lightning_module()(decay=0.9, crash=crash), seed)
    trainer.fit(module, points(), ckpt_path="last")
    return result(module, module.seen)


SCRIPTS = {
    "lora": train_lora,
    "trainable": train_trainable,
    "transformers": train_transformers,
    "lightning": train_lightning,
}


def export_language_model(scratch, destination, seed, **options):
    checkpoint = restpoint.save(scratch, {"model": language_model(seed)})
    return checkpoint.export(destination, no_processor=True, **options)


def draws(index):
    """Spell a sample as its index and one digit from each global generator: Python's, NumPy's and torch's."""
    return f"{index}:{random.randrange(10)}{np.random.randint(10)}{torch.randint(10, ()).item()}"


class Draws(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return draws(index)


class DrawStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return map(draws, range(worker.id, 7, worker.num_workers) if worker else range(7))


def loader(kind, workers, seed):
    torch.manual_seed(seed)
    dataset = {"map": Draws, "iterable": DrawStream}[kind]()
    return restpoint.resumable(
        DataLoader(dataset, batch_size=2, shuffle=kind == "map", num_workers=workers, collate_fn=" ".join)
    )

"""The stall of a save in each framework, with its own checkpointing and with restpoint's, beside a plain Run.

The model is GPT-2 with AdamW, at a third of the usual depth and vocabulary so that seven of them fit in memory.
Each framework saves with its defaults: no fsync is added to its own checkpointing.
"""

import logging
import queue
import shutil
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lightning
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import restpoint
from benchmarks.harness import ROUNDS, Figures, interleave, ratio, scratch, table, timed
from restpoint.integrations.lightning import CheckpointIO, ExactResume
from restpoint.integrations.transformers import Trainer

STEPS = ROUNDS + 2
SAMPLES = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (64, 4))]
Report = Callable[[float], None]


def gpt2() -> torch.nn.Module:
    config = transformers.GPT2Config(n_layer=4, vocab_size=16_384, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def own_loop(folder: Path, report: Report, *, accelerated: bool, ours: bool) -> None:
    model, loader = gpt2(), DataLoader(SAMPLES, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if accelerated:
        accelerator = Accelerator(cpu=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    data = restpoint.resumable(loader)
    batches = data.forever()
    with restpoint.Run(folder, {"model": model, "optimizer": optimizer, "data": data}, keep=1, progress=False) as run:
        for _ in range(STEPS):
            model(**next(batches)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if ours:
                run.advance()
                stall = timed(run.save)
                run.wait()
            else:
                stall = timed(partial(accelerator.save_state, str(folder / "state")))
                shutil.rmtree(folder / "state")
            report(stall)


def with_trainer(folder: Path, report: Report, *, ours: bool) -> None:
    class Timed(Trainer if ours else transformers.Trainer):
        def _save_checkpoint(self, *args) -> None:
            stall = timed(partial(super()._save_checkpoint, *args))
            if ours:
                self._TrainerMixin__checkpoints.wait()
            report(stall)

    quiet = {"disable_tqdm": True, "report_to": "none", "use_cpu": True}
    args = transformers.TrainingArguments(str(folder), max_steps=STEPS, save_steps=1, save_total_limit=1, **quiet)
    trainer = Timed(gpt2(), args, train_dataset=SAMPLES)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def with_lightning(folder: Path, report: Report, *, ours: bool) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = gpt2()

        def training_step(self, batch):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    class Timed(ModelCheckpoint):
        def on_train_batch_end(self, trainer, *args) -> None:
            start = time.perf_counter()
            super().on_train_batch_end(trainer, *args)
            stall = time.perf_counter() - start
            if ours:
                trainer.strategy.checkpoint_io._saves.wait()
            report(stall)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    callbacks = [Timed(folder, every_n_train_steps=1), *([ExactResume()] if ours else [])]
    trainer = lightning.Trainer(max_steps=STEPS, callbacks=callbacks, plugins=[CheckpointIO()] * ours, **quiet)
    trainer.fit(Module(), DataLoader(SAMPLES, shuffle=True))


class InTurn:
    """The frameworks own their loops, so each runs on a thread, one step and one save at a call."""

    def __init__(self, loop: Callable[[Report], None]) -> None:
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stalls: queue.SimpleQueue[float | BaseException] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(loop,), daemon=True)
        self._thread.start()

    def _run(self, loop: Callable[[Report], None]) -> None:
        def report(stall: float) -> None:
            self._stalls.put(stall)
            self._turns.get()

        self._turns.get()
        try:
            loop(report)
        except BaseException as error:
            self._stalls.put(error)

    def __call__(self) -> Figures:
        self._turns.put(None)
        stall = self._stalls.get()
        if isinstance(stall, BaseException):
            raise stall
        return {"stall, s": stall}

    def finish(self) -> None:
        self._turns.put(None)
        self._thread.join()


LOOPS = {
    "plain Run": partial(own_loop, accelerated=False, ours=True),
    "Accelerate, Run": partial(own_loop, accelerated=True, ours=True),
    "Accelerate, save_state": partial(own_loop, accelerated=True, ours=False),
    "Trainer, restpoint": partial(with_trainer, ours=True),
    "Trainer, stock": partial(with_trainer, ours=False),
    "Lightning, restpoint": partial(with_lightning, ours=True),
    "Lightning, stock": partial(with_lightning, ours=False),
}


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("restpoint", "accelerate", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with scratch() as folder:
        cases = {name: InTurn(partial(loop, folder / str(number))) for number, (name, loop) in enumerate(LOOPS.items())}
        rows = interleave(cases, warmup=STEPS - ROUNDS)
        for case in cases.values():
            case.finish()
    table("The stall of a save in each framework", rows)
    print()
    for name in ("Accelerate, Run", "Trainer, restpoint", "Lightning, restpoint"):
        ratio(f"{name} against a plain Run", rows[name]["stall, s"], rows["plain Run"]["stall, s"], 1.2)


if __name__ == "__main__":
    main()

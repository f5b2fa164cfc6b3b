"""The stall of a save in each framework, with its own checkpointing and with restpoint's, beside a plain Run.

The model is GPT-2 with AdamW, at a third of the usual depth and vocabulary so that all of them fit in memory.
restpoint is measured on 2 DDP ranks as well, at half the width.
Each framework saves with its defaults: no fsync is added to its own checkpointing.
"""

import queue
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import restpoint
from benchmarks.harness import MANY_ROUNDS, Figures, interleave, quiet, ratio, scratch, table, timed
from benchmarks.ranks import slowest
from restpoint.integrations.lightning import CheckpointIO, ExactResume
from restpoint.integrations.transformers import TrainerMixin

STEPS = MANY_ROUNDS + 2
SAMPLES = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (64, 4))]
NARROW = {"n_embd": 384} if dist.is_torchelastic_launched() else {}
Report = Callable[[float], None]


def gpt2() -> torch.nn.Module:
    config = transformers.GPT2Config(n_layer=4, vocab_size=16_384, bos_token_id=0, eos_token_id=0, **NARROW)
    return transformers.GPT2LMHeadModel(config)


def own_loop(folder: Path, report: Report, *, accelerated: bool, ours: bool) -> None:
    model, loader = gpt2(), DataLoader(SAMPLES, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if accelerated:
        accelerator = Accelerator(cpu=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    elif dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    data = restpoint.resumable(loader)
    batches = data.forever()
    with restpoint.Run(folder, {"model": model, "optimizer": optimizer, "data": data}, keep=1, progress=False) as run:
        for _ in range(STEPS):
            model(**next(batches)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if ours:
                run.advance()
                line_up()
                stall = timed(run.save)
                run.wait()
            else:
                stall = timed(partial(accelerator.save_state, str(folder / "state")))
                shutil.rmtree(folder / "state")
            report(stall)


class WithFile(transformers.Trainer):
    """A subclass that adds a file to each checkpoint, as TRL's GRPOTrainer does."""

    def _save_checkpoint(self, model, trial) -> None:
        super()._save_checkpoint(model, trial)
        if self.args.should_save:
            Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "more.json").write_text("{}")


def with_trainer(folder: Path, report: Report, *, ours: bool, stock: type = transformers.Trainer) -> None:
    commits = threading.Semaphore(0)

    class Timed(*[TrainerMixin] * ours, stock):
        def _maybe_log_save_evaluate(self, *args, **kwargs) -> None:
            saves = self.control.should_save
            line_up()
            stall = timed(partial(super()._maybe_log_save_evaluate, *args, **kwargs))
            if saves:
                if ours and self.is_world_process_zero():
                    commits.acquire()
                report(stall)

    silent = {"disable_tqdm": True, "report_to": "none", "logging_strategy": "no", "use_cpu": True}
    args = transformers.TrainingArguments(str(folder), max_steps=STEPS, save_steps=1, save_total_limit=1, **silent)
    options = {"run_options": {"on_commit": lambda _: commits.release(), "signals": False}} if ours else {}
    trainer = Timed(gpt2(), args, train_dataset=SAMPLES, **options)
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
            line_up()
            start = time.perf_counter()
            super().on_train_batch_end(trainer, *args)
            stall = time.perf_counter() - start
            if ours:
                trainer.strategy.checkpoint_io._saves.wait()
            report(stall)

    silent = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    if dist.is_initialized():
        silent |= {"strategy": "ddp", "devices": dist.get_world_size()}
    callbacks = [Timed(folder, every_n_train_steps=1), *([ExactResume()] if ours else [])]
    trainer = lightning.Trainer(max_steps=STEPS, callbacks=callbacks, plugins=[CheckpointIO()] * ours, **silent)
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
        return slowest({"stall, s": stall}) if dist.is_initialized() else {"stall, s": stall}

    def finish(self) -> None:
        self._turns.put(None)
        self._thread.join()


def line_up() -> None:
    """Start a save on all ranks at once, so that its stall does not include the wait for a slower step."""
    if dist.is_initialized():
        dist.barrier()


OURS = {
    "plain Run": partial(own_loop, accelerated=False, ours=True),
    "Trainer, restpoint": partial(with_trainer, ours=True),
    "Trainer subclass, restpoint": partial(with_trainer, ours=True, stock=WithFile),
    "Lightning, restpoint": partial(with_lightning, ours=True),
    "Accelerate, restpoint": partial(own_loop, accelerated=True, ours=True),
}
THEIRS = {
    "Accelerate, save_state": partial(own_loop, accelerated=True, ours=False),
    "Trainer, stock": partial(with_trainer, ours=False),
    "Lightning, stock": partial(with_lightning, ours=False),
}


def compare(title: str, loops: Mapping[str, Callable[..., None]], folder: Path) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    quiet()
    cases = {name: InTurn(partial(loop, folder / str(number))) for number, (name, loop) in enumerate(loops.items())}
    rows = interleave(cases, MANY_ROUNDS, warmup=STEPS - MANY_ROUNDS)
    for case in cases.values():
        case.finish()
    if not dist.is_initialized() or dist.get_rank() == 0:
        table(title, rows)
        print()
        for name in list(OURS)[1:]:
            ratio(f"{name} against a plain Run", rows[name]["stall, s"], rows["plain Run"]["stall, s"], 1.2)


def main() -> None:
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        compare("The stall of a save on the slower of 2 DDP ranks", OURS, Path(sys.argv[1]))
        return
    with scratch() as folder:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        subprocess.run([*launch, "--nproc-per-node=2", "-m", "benchmarks.frameworks", folder], check=True)
    with scratch() as folder:
        compare("The stall of a save in each framework", OURS | THEIRS, folder)


if __name__ == "__main__":
    main()

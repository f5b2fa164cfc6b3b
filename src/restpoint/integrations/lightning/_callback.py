"""The callback that adds what a Lightning checkpoint lacks for an exact resume: data position and random numbers."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from restpoint._data import Resumable, resumable, stop_reading
from restpoint._data.seeds import derive, seed_globals
from restpoint._log import log
from restpoint.integrations.lightning._loader import FitLoader
from restpoint.integrations.lightning._plugin import CheckpointIO, attach
from restpoint.integrations.lightning._saves import PluginSaves


class ExactResume(Callback):  # type: ignore[misc]
    """Makes the training loaders resumable, and lets `CheckpointIO` save asynchronously.

    Lightning does not run the validation or the epoch hooks that were due just after a checkpoint, and those draw
    random numbers. So the global generators are seeded for every batch and epoch, rather than saved.
    """

    __module__ = "restpoint.integrations.lightning"

    def __init__(self) -> None:
        self._seed: int | None = None
        self._started = self._first_step = 0
        self._loaders: list[FitLoader] = []
        self._saved: list[dict[str, Any]] | None = None
        self._trainer: Any = None
        self._saves: PluginSaves | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._trainer = trainer
        if self._seed is None:
            self._seed = torch.initial_seed()
        # By here Lightning has put in its DistributedSampler.
        trainer.strategy.process_dataloader = partial(self._wrap, trainer.strategy.process_dataloader)
        if isinstance(trainer.strategy.checkpoint_io, CheckpointIO):
            self._saves = attach(trainer.strategy.checkpoint_io, trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        vars(trainer.strategy).pop("process_dataloader", None)
        for loader in self._loaders:
            stop_reading(loader.data)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaders": [], "_trainer": None, "_saves": None}

    def state_dict(self) -> dict[str, Any]:
        if self._trainer is None:
            return {}
        own = {"seed": self._seed, "loaders": [loader.position() for loader in self._loaders]}
        ranks: list[Any] = [own] * self._trainer.world_size
        if len(ranks) > 1:
            dist.all_gather_object(ranks, own)
        return {
            "ranks": ranks,
            "started": self._started,
            "accumulating": bool(self._started and self._trainer.training and self._is_accumulating()),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trainer = self._trainer
        if trainer is None or trainer.state.fn != "fit":
            return
        ranks = state_dict["ranks"]
        own = ranks[trainer.global_rank if len(ranks) == trainer.world_size else 0]
        if len(ranks) == trainer.world_size:
            self._seed = own["seed"]
        else:
            log.info("The checkpoint is from %d ranks, so random numbers start anew on these.", len(ranks))
        if state_dict["accumulating"]:
            log.warning("The checkpoint was made while gradients were being accumulated. Those are lost.")
        self._started = state_dict["started"]
        self._saved = own["loaders"]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Lightning miscounts after the last batch of a loader without a length. Let it find the end again.
        ranks = checkpoint.get("callbacks", {}).get(self.state_key, {}).get("ranks")
        if ranks:
            loop = checkpoint["loops"]["fit_loop"]
            epoch = loop["epoch_progress"]["current"]["processed"]
            if any(position["ended_in"] == epoch for position in ranks[0]["loaders"]):
                loop["epoch_loop.batch_progress"]["is_last_batch"] = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._first_step = trainer.global_step
        if trainer.ckpt_path is None:
            return
        # Else ModelCheckpoint saves this step again after the next batch, in the middle of an accumulation.
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "_last_global_step_saved", None) == 0:
                callback._last_global_step_saved = trainer.global_step

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._reseed("epoch", trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._started += 1
        self._saved = None
        if self._saves is not None:
            self._saves.pause_for_drill(self._first_step)

    def _is_accumulating(self) -> bool:
        trainer = self._trainer
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        return bool(done % trainer.accumulate_grad_batches) and not trainer.is_last_batch

    def _reseed(self, what: str, number: int) -> None:
        seed = derive(self._seed or 0, what, number)
        seed_globals(seed)
        device = self._trainer.strategy.root_device
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def _wrap(self, process: Any, loader: Any) -> Any:
        loader, trainer = process(loader), self._trainer
        if not trainer.training:
            return loader
        if not isinstance(loader, DataLoader | Resumable):
            raise TypeError(
                f"ExactResume keeps the position of DataLoaders, and the training data is a {type(loader).__name__}."
            )
        if isinstance(loader, Resumable) and trainer.world_size > 1:
            log.warning("Lightning adds no DistributedSampler to a resumable loader. Give it the plain DataLoader.")
        if any(known.was_iterated for known in self._loaders):  # They are being reloaded.
            self._loaders = []
        number = len(self._loaders)
        self._reseed("loader", number)
        wrapped = FitLoader(resumable(loader), trainer, lambda: self._reseed("batch", self._started))
        self._loaders.append(wrapped)
        self._place(wrapped, number)
        return wrapped

    def _place(self, loader: FitLoader, number: int) -> None:
        trainer, saved = self._trainer, self._saved
        epoch = trainer.current_epoch
        if saved is not None and not (trainer.reload_dataloaders_every_n_epochs and self._is_past(saved, number)):
            loader.go_to(saved[number])
            return
        loader.data.set_epoch(epoch)
        if saved is None and trainer.fit_loop.restarting and not self._started:
            batches = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            if batches and not trainer.is_last_batch:
                log.warning("The checkpoint has no data position, so epoch %d may repeat or skip samples.", epoch)
                loader.go_to({"data": loader.data.state_at(epoch, batches), "read_in": epoch})

    def _is_past(self, saved: list[dict[str, Any]], number: int) -> bool:
        return number >= len(saved) or saved[number]["read_in"] != self._trainer.current_epoch

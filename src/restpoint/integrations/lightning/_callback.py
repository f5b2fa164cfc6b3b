"""The callback that adds what a Lightning checkpoint lacks for an exact resume."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import msgspec
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from restpoint._data import Resumable, resumable, stop_reading
from restpoint._data.seeds import derive, seed_globals
from restpoint._device import device_at
from restpoint._log import log
from restpoint.integrations.lightning import _carried as carried
from restpoint.integrations.lightning._edits import FitEdits
from restpoint.integrations.lightning._fit_loop import FitLoop, FitPosition, FitStage
from restpoint.integrations.lightning._loader import FitLoader
from restpoint.integrations.lightning._plugin import CheckpointIO, attach
from restpoint.integrations.lightning._saves import PluginSaves
from restpoint.integrations.lightning._sharded import is_sharding
from restpoint.integrations.lightning._versions import callbacks, move_data_to_device

_GATHERED_GRADIENTS = 4 << 30
"""How many bytes of gradients rank 0 takes from all ranks together, for a save in the middle of an accumulation."""


class ExactResume(callbacks.Callback):  # type: ignore[misc, name-defined]
    """Makes a fit go on exactly where its checkpoint was taken, and lets `CheckpointIO` save asynchronously.

    It seeds the global generators for every batch and epoch, so that these draw the same numbers even after a
    checkpoint that does not hold the generators' states.

    apply_edits: let the optimizer and scheduler settings that were edited since the checkpoint take effect.
    """

    __module__ = "restpoint.integrations.lightning"

    def __init__(self, *, apply_edits: bool = False) -> None:
        self._apply_edits = apply_edits
        self._edits: FitEdits | None = None
        self._seed: int | None = None
        self._started = self._first_step = 0
        self._loaders: list[FitLoader] = []
        self._saved: list[dict[str, Any]] | None = None
        self._trainer: Any = None
        self._saves: PluginSaves | None = None
        self._loop: FitLoop | None = None
        self._hooks = ExitStack()
        self._flags: carried.Flags | None = None
        """The flags of the model as the script has set them up."""
        self._loaded: dict[str, Any] = {}
        """What the checkpoint holds for this rank, until training has begun."""
        self._position: FitPosition | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._trainer = trainer
        if self._seed is None:
            self._seed = torch.initial_seed()
        self._hooks.close()
        if isinstance(trainer.strategy.checkpoint_io, CheckpointIO):
            self._saves = attach(trainer.strategy.checkpoint_io, trainer)
        self._loop, self._edits = FitLoop(trainer, self._hooks), FitEdits(apply=self._apply_edits)
        # By `process_dataloader`, Lightning has put in its DistributedSampler.
        for owner, name, method in (
            (trainer.strategy, "process_dataloader", self._wrap),
            (trainer.strategy, "setup_optimizers", self._set_up_optimizers),
            (trainer.fit_loop, "run", self._run),
        ):
            self._hooks.enter_context(patch.object(owner, name, partial(method, getattr(owner, name))))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._hooks.close()
        for loader in self._loaders:
            stop_reading(loader.data)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def __getstate__(self) -> dict[str, Any]:
        of_one_fit = dict.fromkeys(("_trainer", "_saves", "_loop", "_edits"))
        return vars(self) | of_one_fit | {"_loaders": [], "_hooks": ExitStack()}

    def state_dict(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._loop
        if trainer is None or loop is None:
            return {}
        position, device = loop.position(), trainer.strategy.root_device
        own: dict[str, Any] = {"seed": self._seed, "loaders": [loader.position() for loader in self._loaders]}
        loses_gradients = loop.is_accumulating
        if position is not None:
            own["rngs"] = carried.rng_states(device)
            own["logged"] = carried.logged_state(trainer, only_training=position.stage is FitStage.VALIDATING)
            if loses_gradients and self._gradients_fit():
                own["gradients"], loses_gradients = carried.gradients_of(trainer.lightning_module), False
        ranks: list[Any] = [own] * trainer.world_size
        if len(ranks) > 1:
            own = move_data_to_device(own, torch.device("cpu"))
            dist.gather_object(own, ranks if trainer.is_global_zero else None, dst=0)
        return {
            "ranks": ranks,
            "started": self._started,
            "accumulating": loses_gradients,
            "in_batch": loop.is_in_batch,
            "position": msgspec.to_builtins(position),
            "flags": carried.changed_flags(self._flags, carried.flags_of(trainer)) if self._flags else None,
            "settings": self._edits and self._edits.digests,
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
        self._position = self._position_in(state_dict)
        if state_dict.get("in_batch"):
            log.warning("The checkpoint was made in the middle of a batch, so this resume is not exact.")
        elif state_dict["accumulating"] or ("gradients" in own and self._position is None):
            log.warning("The checkpoint was made while gradients were being accumulated. Those are lost.")
        if self._edits is not None:
            self._edits.earlier = state_dict.get("settings")
        self._started = state_dict["started"]
        self._saved = own["loaders"]
        self._loaded = own | {"flags": state_dict.get("flags")}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Lightning's own restart miscounts at the end of a loader without a length. Let it find the end again.
        saved = checkpoint.get("callbacks", {}).get(self.state_key, {})
        if saved.get("ranks") and self._trainer is not None and self._position_in(saved) is None:
            loop = checkpoint["loops"]["fit_loop"]
            epoch = loop["epoch_progress"]["current"]["processed"]
            if any(position["ended_in"] == epoch for position in saved["ranks"][0]["loaders"]):
                loop["epoch_loop.batch_progress"]["is_last_batch"] = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._first_step = trainer.global_step
        if trainer.ckpt_path is None or self._position is not None:
            return
        # Else ModelCheckpoint saves this step again after the next batch, in the middle of an accumulation.
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "_last_global_step_saved", None) == 0:
                callback._last_global_step_saved = trainer.global_step
        if flags := self._loaded.pop("flags", None):
            carried.set_flags(pl_module, flags)
        elif any(isinstance(callback, callbacks.BaseFinetuning) for callback in trainer.callbacks):
            # The callback has frozen again what it had thawed. Only a thawed parameter has an optimizer's state.
            for parameter in (parameter for optimizer in trainer.optimizers for parameter in optimizer.state):
                parameter.requires_grad = True

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._reseed("epoch", trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._started += 1
        self._saved = None
        if self._loop is not None:
            self._loop.repair_counters()
        if self._saves is not None:
            self._saves.pause_for_drill(self._first_step)

    def _position_in(self, saved: dict[str, Any]) -> FitPosition | None:
        """Read where a checkpoint was taken. On another number of ranks, its batches no longer count alike."""
        if saved.get("position") is None or len(saved["ranks"]) != self._trainer.world_size:
            return None
        return msgspec.convert(saved["position"], FitPosition)

    def _gradients_fit(self) -> bool:
        if is_sharding(self._trainer.strategy):
            return False
        ranks, parameters = self._trainer.world_size, self._trainer.lightning_module.parameters()
        return bool(ranks == 1 or ranks * sum(p.nbytes for p in parameters if p.requires_grad) <= _GATHERED_GRADIENTS)

    def _set_up_optimizers(self, set_up: Callable[[Any], None], trainer: Any) -> None:
        set_up(trainer)
        assert self._edits is not None
        self._edits.note_script(trainer)

    def _run(self, run: Callable[[], None]) -> None:
        """Stand in for the fit loop's `run`."""
        if self not in self._trainer.callbacks:  # A tuner runs the loop for its search, with callbacks of its own.
            return run()
        assert self._loop is not None
        assert self._edits is not None
        self._edits.after_restore(self._trainer)
        self._flags = self._flags or carried.flags_of(self._trainer)
        return run() if self._position is None else self._loop.run_from(self._position, run, self._put_back)

    def _put_back(self) -> None:
        trainer, loaded = self._trainer, self._loaded
        assert self._loop is not None
        if self._loop.is_out_of_batches:  # Lightning has just tried to read ahead, in an epoch that is over.
            for loader, position in zip(self._loaders, loaded["loaders"], strict=True):
                loader.go_to(position)
        carried.set_flags(trainer.lightning_module, loaded["flags"] or {})
        carried.set_gradients(trainer.lightning_module, loaded.get("gradients", {}))
        carried.set_logged_state(trainer, loaded["logged"], self._hooks)
        carried.set_rng_states(loaded["rngs"], trainer.strategy.root_device)
        self._position, self._saved, self._loaded = None, None, {}

    def _reseed(self, what: str, number: int) -> None:
        seed = derive(self._seed or 0, what, number)
        seed_globals(seed)
        device = self._trainer.strategy.root_device
        if device.type != "cpu":
            device_at(device).seed_rng(seed)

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
        may_be_new = trainer.reload_dataloaders_every_n_epochs and self._position is None
        if saved is not None and not (may_be_new and self._is_past(saved, number)):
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

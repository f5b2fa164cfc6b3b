"""Takes up Lightning's fit loop at the very point at which a checkpoint was saved.

Lightning's own restart skips what was due right after a checkpoint, such as a validation or a scheduler's step. So the
rest of the interrupted epoch is run from here, out of the loop's own parts, and Lightning never knows of a restart.
This file and `_carried.py` hold every use of the insides of Lightning's loops.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum
from functools import partial
from typing import Any
from unittest.mock import patch

import msgspec
import torch

from restpoint._log import log
from restpoint.integrations.lightning._versions import (
    EarlyStops,
    ModelCheckpoint,
    call,
    is_overridden,
    is_save_deferred,
    set_sampler_epoch,
)
from restpoint.integrations.lightning._versions import callbacks as stock

_BATCH_END, _VALIDATION_END, _EPOCH_END = _SAVING_HOOKS = (
    "on_train_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
)


class FitStage(Enum):
    """The points of an epoch from which it can go on, in their order. The values are stored in checkpoints."""

    BATCH_END = "batch end"
    VALIDATING = "validating"
    VALIDATION_END = "validation end"
    BETWEEN_BATCHES = "between batches"
    EPOCH_END = "epoch end"
    AFTER_EPOCH = "after epoch"


class FitPosition(msgspec.Struct):
    """Where the fit loop stands, beyond the counters that Lightning saves itself."""

    stage: FitStage
    epoch: int
    pending: list[str]
    """The state keys of the checkpoint and early-stopping callbacks that have yet to run in this stage's hook."""
    last_saved: dict[str, tuple[int, bool]]
    """For each ModelCheckpoint, the step that it saved last, and whether a save is waiting for a validation."""
    stopped_by: list[str]
    loaded_in: int
    """The epoch in which the training loaders were last made."""
    used_up: list[bool] | None
    """Which of several loaders have come to their end in this epoch."""
    cut_short: bool = False
    """Whether the epoch has ended only because training has, so that a longer fit goes on inside it."""


class FitLoop:
    """Watches one trainer's fit loop until `hooks` is closed, to tell its position and to go back there."""

    def __init__(self, trainer: Any, hooks: ExitStack) -> None:
        self._trainer, self._loop, self._batches = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._saving: Any = None
        """The checkpoint callback whose hook is running."""
        self._early_stops = EarlyStops(trainer, hooks)
        self._put_off: list[Callable[[], None]] = []
        # Lightning calls the module's hook after the checkpoint callbacks, and a resume has no batch to call it with.
        self._module_goes_first = is_overridden(_BATCH_END, trainer.lightning_module)
        for callback in trainer.checkpoint_callbacks:
            for name in _SAVING_HOOKS:
                hook = partial(self._in_hook, callback, name, getattr(callback, name))
                hooks.enter_context(patch.object(callback, name, hook))
        logs = trainer._logger_connector
        hooks.enter_context(patch.object(logs, "on_batch_end", partial(self._after_batch, logs.on_batch_end)))

    @property
    def is_in_batch(self) -> bool:
        """Whether a training batch has begun, and has not been trained on to its end."""
        done = self._batches.batch_progress.current
        return bool(done.ready > done.processed)

    @property
    def is_accumulating(self) -> bool:
        """Whether the parameters hold gradients that wait for the next optimizer step."""
        has_begun = self._batches.batch_progress.current.ready > 0
        return bool(
            has_begun and self._trainer.lightning_module.automatic_optimization and self._loop._should_accumulate()
        )

    @property
    def is_out_of_batches(self) -> bool:
        return bool(self._batches._num_ready_batches_reached())

    def position(self) -> FitPosition | None:
        """Tell where the loop stands, or return None if it cannot go on from there."""
        trainer, stage = self._trainer, self._stage()
        if stage is None:
            return None
        pending = [one for one in trainer.callbacks if isinstance(one, stock.EarlyStopping | ModelCheckpoint)]
        if self._saving is not None:
            pending = [one for one in trainer.callbacks[trainer.callbacks.index(self._saving) + 1 :] if one in pending]
        elif stage is not FitStage.EPOCH_END:
            pending = [one for one in pending if isinstance(one, ModelCheckpoint)]
        savers = [one for one in trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint)]
        last_saved = {one.state_key: (one._last_global_step_saved, is_save_deferred(one)) for one in savers}
        if self._saving in savers:
            last_saved[self._saving.state_key] = trainer.global_step, False
        stoppers = trainer.early_stopping_callbacks if trainer.should_stop else []
        return FitPosition(
            stage,
            self._loop.epoch_progress.current.started - 1,
            [one.state_key for one in pending],
            last_saved,
            [one.state_key for one in stoppers if self._early_stops.has_asked(one)],
            self._loop._last_train_dl_reload_epoch,
            getattr(self._loop._combined_loader._iterator, "_consumed", None),
            stage in (FitStage.EPOCH_END, FitStage.AFTER_EPOCH) and self._is_cut_short(),
        )

    def run_from(self, position: FitPosition, run: Callable[[], None], put_back: Callable[[], None]) -> None:
        """Finish the epoch that a checkpoint interrupted, and then let `run`, which is Lightning's, do the others.

        `put_back` restores what the hooks at the start of training may have disturbed.
        """
        trainer, loop, batches = self._trainer, self._loop, self._batches
        for part in (loop, batches, batches.val_loop):
            part.on_iteration_done()
        self._count_epochs(ready=position.epoch + 1, done=position.epoch)
        loop.setup_data()
        if loop.max_batches == 0 or trainer.limit_train_batches == 0:
            return
        loop._last_train_dl_reload_epoch = position.loaded_in
        if position.used_up and hasattr(loop._combined_loader._iterator, "_consumed"):
            loop._combined_loader._iterator._consumed = list(position.used_up)
        for loader in loop._combined_loader.flattened:
            set_sampler_epoch(loader, position.epoch)
        torch.set_grad_enabled(True)
        loop.on_run_start()
        self._restore_callbacks(position)
        put_back()
        self._finish_epoch(position)
        if loop.done:
            for callback in trainer.checkpoint_callbacks:  # Else each restart of a finished fit saves its last again.
                if getattr(callback, "_last_global_step_saved", None) == trainer.global_step:
                    callback._last_checkpoint_saved = callback._last_checkpoint_saved or callback.last_model_path
            loop.on_run_end()
            return
        with patch.object(loop, "on_run_start", lambda: None):
            run()

    def repair_counters(self) -> None:
        """At the start of a batch, undo the miscount of epochs that Lightning's own restart leaves."""
        epoch = self._loop.epoch_progress.current.processed
        if self._loop.epoch_progress.current.started != epoch + 1:
            self._count_epochs(ready=epoch + 1, done=epoch)

    def _stage(self) -> FitStage | None:
        trainer, epochs, batches = (
            self._trainer,
            self._loop.epoch_progress.current,
            self._batches.batch_progress.current,
        )
        hook = trainer.lightning_module._current_fx_name
        if self._loop._combined_loader is None or self._loop.restarting or self.is_in_batch or trainer.sanity_checking:
            return None
        if not epochs.started or epochs.ready != epochs.started:
            return None
        if epochs.processed == epochs.started:  # Lightning counts an epoch before the hooks at its end.
            return FitStage.EPOCH_END if epochs.completed < epochs.processed else FitStage.AFTER_EPOCH
        if batches.completed < batches.processed:
            return FitStage.BATCH_END
        if trainer.validating:
            return FitStage.VALIDATION_END if hook == _VALIDATION_END else FitStage.VALIDATING
        return FitStage.BETWEEN_BATCHES

    def _is_cut_short(self) -> bool:
        trainer = self._trainer
        return not self.is_out_of_batches and (trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step)

    def _count_epochs(self, *, ready: int, done: int) -> None:
        for counter in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
            counter.ready = counter.started = ready
            counter.processed = counter.completed = done

    def _restore_callbacks(self, position: FitPosition) -> None:
        trainer = self._trainer
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                saved = position.last_saved.get(callback.state_key, (trainer.global_step, False))
                callback._last_global_step_saved, callback._defer_save_until_validation = saved
        self._early_stops.seen.update(position.stopped_by)
        if any(callback.state_key in position.stopped_by for callback in trainer.early_stopping_callbacks):
            trainer.should_stop = True
            log.info("Early stopping ended this run at step %d. To go on, take out that callback.", trainer.global_step)
        for callback in trainer.callbacks:  # These keep nothing from the start of the epoch in their state.
            if isinstance(callback, stock.ProgressBar | stock.GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def _finish_epoch(self, position: FitPosition) -> None:
        trainer, loop, batches, stage = self._trainer, self._loop, self._batches, position.stage
        logs, fetcher = trainer._logger_connector, loop._data_fetcher
        pending = [callback for callback in trainer.callbacks if callback.state_key in position.pending]
        if position.cut_short and not batches.done:
            stage = FitStage.BETWEEN_BATCHES
        if stage is FitStage.AFTER_EPOCH:
            self._count_epochs(ready=position.epoch + 1, done=position.epoch + 1)
            return
        if stage is FitStage.EPOCH_END:
            loop.epoch_progress.increment_processed()
            self._end_epoch(pending)
            return
        fetcher.fetched += batches.batch_progress.current.ready
        fetcher._start_profiler, fetcher._stop_profiler = batches._on_before_fetch, batches._on_after_fetch
        logs._first_loop_iter = False
        if stage is FitStage.BATCH_END:
            self._call(pending, _BATCH_END, None, None, batches.batch_idx)
            logs.on_batch_end()
            batches.batch_progress.increment_completed()
            logs.update_train_step_metrics()
        elif stage is FitStage.VALIDATION_END:
            trainer.validating = True
            self._call(pending, _VALIDATION_END)
            self._call_without_batches(partial(call._call_lightning_module_hook, trainer, _VALIDATION_END))
            trainer.training, batches._skip_next_val = True, True
        if stage is not FitStage.BETWEEN_BATCHES:
            batches.on_advance_end(fetcher)
        if batches.done:
            logs.epoch_end_reached()
            loop.epoch_progress.increment_processed()
            others = partial(call._call_callback_hooks, trainer, _EPOCH_END, monitoring_callbacks=False)
            self._call_without_batches(others)
            self._call_without_batches(partial(call._call_lightning_module_hook, trainer, _EPOCH_END))
            self._end_epoch(None)
            return
        with suppress(StopIteration):
            while not batches.done:
                batches.advance(fetcher)
                batches.on_advance_end(fetcher)
        loop.on_advance_end()

    def _end_epoch(self, pending: list[Any] | None) -> None:
        """Do the last part of Lightning's `on_advance_end`, with these callbacks, or else with all that monitor."""
        trainer, batches, logs = self._trainer, self._batches, self._trainer._logger_connector
        logs.epoch_end_reached()
        if pending is None:
            call._call_callback_hooks(trainer, _EPOCH_END, monitoring_callbacks=True)
        else:
            self._call(pending, _EPOCH_END)
        logs.on_epoch_end()
        if self.is_out_of_batches:
            batches.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        with patch.object(batches, "_batches_that_stepped", batches._batches_that_stepped - 1):
            logs.update_train_epoch_metrics()
        self._loop.epoch_progress.increment_completed()

    def _call(self, callbacks: list[Any], hook: str, *arguments: Any) -> None:
        module = self._trainer.lightning_module
        with patch.object(module, "_current_fx_name", hook):
            for callback in callbacks:
                getattr(callback, hook)(self._trainer, module, *arguments)

    def _call_without_batches(self, hook: Callable[[], object]) -> None:
        """Call a hook that sums up batches, though this process has seen none. Lightning's own restart skips it."""
        try:
            hook()
        except (RuntimeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            self._trainer.lightning_module._current_fx_name = None
            log.warning(
                "A hook that was due right after the checkpoint has failed, and is passed over (%s: %s). If it uses "
                "values that it collects over an epoch, save those in on_save_checkpoint.",
                type(error).__name__,
                error,
            )

    def _in_hook(self, callback: Any, name: str, hook: Callable[..., None], *arguments: Any, **named: Any) -> None:
        def run() -> None:
            self._saving = callback
            try:
                hook(*arguments, **named)
            finally:
                self._saving = None

        if name == _BATCH_END and self._module_goes_first:
            self._put_off.append(run)
        else:
            run()

    def _after_batch(self, then: Callable[[], None]) -> None:
        while self._put_off:
            self._put_off.pop(0)()
        then()

"""The Trainer mixin. Every use of the Trainer's private methods is in this file."""

import inspect
import math
import numbers
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import transformers

from restpoint import _api
from restpoint._data import Resumable, adopt, resumable, stop_reading
from restpoint._data.seeds import ForkedRng
from restpoint._errors import CheckpointError
from restpoint._log import listed, log
from restpoint.integrations.transformers._checkpoints import TrainerCheckpoints, listed_in

TESTED = "5.27"

# Each method that is overridden or called, with the parameters that it must have.
_HOOKS = {
    "_inner_training_loop": ("resume_from_checkpoint", "trial"),
    "set_initial_training_values": ("args", "dataloader"),
    "_init_training_state": ("max_steps", "num_update_steps_per_epoch", "num_train_epochs", "trial"),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_run_epoch": ("epoch", "epochs_trained", "steps_trained_in_current_epoch", "resume_from_checkpoint"),
    "get_resumed_dataloader": ("dataloader", "num_batches"),
    "_maybe_log_save_evaluate": ("tr_loss", "grad_norm", "model", "trial", "epoch"),
    "_save_checkpoint": ("model", "trial"),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_finalize_training": (),
    "_get_output_dir": ("trial",),
    "_load_best_model": (),
    "_load_callback_state": (),
    "_load_rng_state": ("checkpoint",),
}

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


def _require_hooks() -> None:
    def is_there(name: str) -> bool:
        method = getattr(transformers.Trainer, name, None)
        return method is not None and set(_HOOKS[name]) <= inspect.signature(method).parameters.keys()

    if gone := [name for name in _HOOKS if not is_there(name)]:
        raise CheckpointError(
            f"In Transformers {transformers.__version__}, the Trainer has lost or changed {listed(gone, 20)}, which "
            f"restpoint builds on. It is tested with {TESTED}: install that, or a newer restpoint."
        )


class TrainerMixin(_Base):  # type: ignore[misc]
    """Gives a Trainer subclass asynchronous saves and exact resumes.

    Put it first among the bases: `class Mine(TrainerMixin, Seq2SeqTrainer)`.
    """

    __module__ = "restpoint.integrations.transformers"

    __checkpoints: TrainerCheckpoints | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"{cls.__name__} must name TrainerMixin before the Trainer class, or it has no effect.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _require_hooks()
        super().__init__(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as the Trainer does, but `resume_from_checkpoint=True` also starts a run that has no checkpoint yet."""
        if self.is_deepspeed_enabled:
            raise CheckpointError("restpoint cannot save DeepSpeed's state. Use transformers.Trainer with it.")
        self.__request = resume_from_checkpoint
        self.__started = False
        return super().train(None, trial, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with ExitStack() as self.__stack:
                return super()._inner_training_loop(*args, **kwargs)
        finally:
            self.__checkpoints = None

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self.__data: Resumable = resumable(dataloader)
        self.__stack.callback(stop_reading, self.__data)
        # A prepared loader now iterates its Resumable; a plain one is replaced by it.
        self.__loader = self.__data if adopt(dataloader) is None else dataloader
        values = super().set_initial_training_values(args, dataloader)
        self.__batches_in_epoch = values[5]
        return values

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, num_train_epochs: int, _: None, trial: Any
    ) -> tuple[int, int]:
        """Resume, and return the position in the data. The restore needs the optimizer, so that is prepared early."""
        super()._init_training_state(max_steps, num_update_steps_per_epoch, num_train_epochs, None, trial)
        self.__prepared = super()._prepare_for_training(max_steps, self.__loader, None)
        self.__until_first_epoch: ExitStack | None = None
        self.__step_seen = 0
        if (checkpoints := self.__open(self._get_output_dir(trial))) is None or checkpoints.resumed_from is None:
            return 0, 0
        self.state = checkpoints.saved_state()
        self.state.compute_steps(self.args, max_steps)
        self.state.init_training_references(self, max_steps, num_train_epochs, trial)
        self._load_callback_state()
        self.control.should_save = False
        self.__step_seen = checkpoints.step
        # What callbacks and eval_on_start draw before the first epoch, the unbroken run did not draw here.
        device = self.args.device
        self.__until_first_epoch = self.__stack.enter_context(ExitStack())
        self.__until_first_epoch.enter_context(ForkedRng())
        if device.type != "cpu":
            self.__until_first_epoch.enter_context(torch.random.fork_rng([device], device_type=device.type))
        if self.state.global_step >= max_steps:
            log.info("Step %d is already reached. There is nothing to train.", max_steps)
            return num_train_epochs, 0
        return self.__position()

    def _prepare_for_training(self, *_: Any, **__: Any) -> Any:
        return self.__prepared

    def _run_epoch(self, **arguments: Any) -> Any:
        if self.__until_first_epoch is not None:
            self.__until_first_epoch.close()
            self.__until_first_epoch = None
            arguments["resume_from_checkpoint"] = "restored"
        return super()._run_epoch(**arguments)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        pass

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, epoch: int, *args: Any, **kwargs: Any
    ) -> None:
        # It is called after each step, and once more when an epoch ends.
        if self.state.global_step == self.__step_seen and not self.control.should_training_stop:
            self.__data.set_epoch(epoch + 1)
        self.__step_seen = self.state.global_step
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, *args, **kwargs)
        self.__end_step()

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().log(logs, *args, **kwargs)
        if self.__checkpoints is not None:
            metrics = {name: x for name, x in logs.items() if isinstance(x, numbers.Real) and name != "step"}
            self.__checkpoints.record(metrics)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.__checkpoints is None:
            raise CheckpointError("A checkpoint was asked for outside train(), or with save_strategy='no'.")
        self.store_flos()
        self.__end_step()
        self.__checkpoints.save()
        callbacks = self.callback_handler.callbacks
        if self.args.push_to_hub or any(type(c).on_save is not transformers.TrainerCallback.on_save for c in callbacks):
            self.__checkpoints.wait()  # They count on finding the files.
        if self.args.push_to_hub:
            self._push_from_checkpoint(_api.open(self._get_output_dir(trial)).location)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        checkpoints, self.__checkpoints = self.__checkpoints, None
        self.__stack.close()
        if checkpoints is not None:
            self.state.best_model_checkpoint = checkpoints.find_best(self.state.best_model_checkpoint)
        # With a limit of 1, the Trainer would remove every folder with a checkpoint's name but the best.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            return super()._finalize_training(*args, **kwargs)
        finally:
            self.args.save_total_limit = limit

    def _load_best_model(self) -> None:
        _api.open(self.state.best_model_checkpoint).restore({"model": self.model})

    def __open(self, folder: str) -> TrainerCheckpoints | None:
        # auto_find_batch_size comes here again after running out of memory, and then goes on from what is saved.
        again, self.__started = self.__started, True
        request = True if again and listed_in(folder) else self.__request
        if not request and self.args.save_strategy == "no":
            return None
        if not request and (found := listed_in(folder)):
            raise CheckpointError(
                f"{folder} already holds checkpoints, the newest at step {found[-1].step}; nothing was changed. To go "
                "on from it, call train(resume_from_checkpoint=True). To start from zero, use another output_dir."
            )
        named = None if isinstance(request, bool | None) else os.fspath(request)
        self.__checkpoints = self.__stack.enter_context(TrainerCheckpoints(self, self.__data, folder, named))
        return self.__checkpoints

    def __end_step(self) -> None:
        if self.__checkpoints is not None:
            self.__checkpoints.end_step()

    def __position(self) -> tuple[int, int]:
        """Return the epoch, and the batches of it that the Trainer is to count as done."""
        data, total = self.__data, self.__batches_in_epoch
        if self.args.ignore_data_skip:
            data.load_state_dict(data.state_at(int(self.state.epoch), 0))
            return data.epoch, 0
        # As a share of the epoch, this holds on another number of ranks too.
        done = max(0, math.floor((self.state.epoch - data.epoch) * total + 1e-3))
        return data.epoch, total if done >= total else done - done % self.args.gradient_accumulation_steps

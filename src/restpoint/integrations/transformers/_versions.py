"""What differs between the Trainers of the Transformers versions that restpoint knows.

Transformers 5.3 split the training loop into methods. In 4.57 it is one method, which is steered through the few calls
that it makes. `VersionedLoop` is the class that fits the installed version, and both call the same four methods of the
mixin.
"""

import inspect
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import transformers

from restpoint._data import adopt
from restpoint._errors import CheckpointError
from restpoint._hf.versions import transformers_version
from restpoint._log import listed
from restpoint._tested import TESTED, is_tested, tested_versions, warn_if_untested

# Each method that is overridden or called, with the parameters that it must have.
_HOOKS = {
    "_inner_training_loop": ("resume_from_checkpoint", "trial"),
    "set_initial_training_values": ("args", "dataloader"),
    "_maybe_log_save_evaluate": ("tr_loss", "grad_norm", "model", "trial", "epoch"),
    "_evaluate": (),
    "_save_checkpoint": ("model", "trial"),
    "_save": ("output_dir", "state_dict"),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_save_scaler": ("output_dir",),
    "_save_rng_state": ("output_dir",),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_get_output_dir": ("trial",),
    "_load_best_model": (),
    "_load_callback_state": (),
    "_load_from_checkpoint": (),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_scaler": ("checkpoint",),
    "_load_rng_state": ("checkpoint",),
}
_HOOKS_OF_4 = {"compare_trainer_and_checkpoint_args": (), "num_tokens": (), "_sorted_checkpoints": ()}
_HOOKS_OF_5 = {
    "_init_training_state": ("max_steps", "num_update_steps_per_epoch", "num_train_epochs", "trial"),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_run_epoch": ("epoch", "epochs_trained", "steps_trained_in_current_epoch", "resume_from_checkpoint"),
    "_finalize_training": (),
}
_HOOKS_SINCE_5_25 = {"get_resumed_dataloader": ("dataloader", "num_batches")}

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


def require_known_trainer() -> None:
    """Raise unless the installed Trainer is one that restpoint can build on."""
    version, installed = transformers_version(), transformers.__version__
    advice = f"It works with {tested_versions('transformers')}. Install one of those"
    if not is_tested("transformers", installed) and version < TESTED["transformers"].newest:
        raise CheckpointError(f"restpoint does not know the Trainer of Transformers {installed}. {advice}.")
    hooks = (
        _HOOKS | (_HOOKS_OF_4 if version < (5, 0) else _HOOKS_OF_5) | (_HOOKS_SINCE_5_25 if version >= (5, 25) else {})
    )

    def is_there(name: str) -> bool:
        method = getattr(transformers.Trainer, name, None)
        return method is not None and set(hooks[name]) <= inspect.signature(method).parameters.keys()

    if gone := [name for name in hooks if not is_there(name)]:
        raise CheckpointError(
            f"In Transformers {installed}, the Trainer has lost or changed {listed(gone, 20)}, which "
            f"restpoint builds on. {advice}, or a newer restpoint."
        )
    warn_if_untested(
        "transformers",
        installed,
        "Its Trainer has the methods that restpoint builds on. `restpoint drill` shows whether your script resumes "
        "exactly with it.",
    )


class _LoopOf5(_Base):  # type: ignore[misc]
    """Drives the mixin from the methods of Transformers 5's loop."""

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self.__loader = self._restpoint_take_loader(dataloader)
        values = super().set_initial_training_values(args, dataloader)
        self.__batches_in_epoch = values[5]
        return values

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, num_train_epochs: int, _: Any, trial: Any
    ) -> Any:
        """Resume, and return the position in the data. The restore needs the optimizer, so that is prepared early."""
        super()._init_training_state(max_steps, num_update_steps_per_epoch, num_train_epochs, None, trial)
        self.__prepared = super()._prepare_for_training(max_steps, self.__loader, None)
        self.__is_first_epoch = True
        return self._restpoint_resume(max_steps, num_train_epochs, self.__batches_in_epoch, trial)

    def _prepare_for_training(self, *_: Any, **__: Any) -> Any:
        return self.__prepared

    def _run_epoch(self, **arguments: Any) -> Any:
        is_first, self.__is_first_epoch = self.__is_first_epoch, False
        if not is_first:
            return super()._run_epoch(**arguments)
        self._restpoint_begin_training()
        if self._restpoint_resumed is None:
            return super()._run_epoch(**arguments)
        if self._restpoint_resumed.ends_epoch:
            return self.__end_epoch(**arguments)
        loader = arguments["train_dataloader"]
        with patch.object(self, "_load_rng_state", _nothing), _skipping_by(self, "_run_epoch", loader, lambda: loader):
            return super()._run_epoch(**arguments | {"resume_from_checkpoint": "restored"})

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._restpoint_end_training()
        # With a limit of 1, the Trainer would remove every folder with a checkpoint's name but the best.
        with patch.object(self.args, "save_total_limit", None):
            return super()._finalize_training(*args, **kwargs)

    def __end_epoch(
        self, *, model: Any, epoch: int, trial: Any, ignore_keys_for_eval: Any, start_time: float, **_: Any
    ) -> None:
        """Do what followed the checkpoint in an epoch that has no step left to train."""
        self.control: Any = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
        self._maybe_log_save_evaluate(self._tr_loss, None, model, trial, epoch, ignore_keys_for_eval, start_time)


class _LoopOf4(_Base):  # type: ignore[misc]
    """Drives the mixin from the calls that Transformers 4.57's loop makes."""

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as patches:
            folder = patches.enter_context(tempfile.TemporaryDirectory(prefix="restpoint-"))
            patches.enter_context(patch.object(self, "_restpoint_position_folder", folder))
            _Steering(self, kwargs.get("trial"), folder, patches).begin()
            return super()._inner_training_loop(*args, **kwargs)

    def log(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_in_train:  # The loop's summary is no metric of the last step.
            self._restpoint_end_training()
        super().log(*args, **kwargs)


class _Steering:
    """Stands in for some methods of a Trainer during one call of 4.57's loop. They are in the order of their calls.

    The loop works out where to go on from the step in the `trainer_state.json` of the folder that it resumes from. It
    is therefore given a folder of its own, with a step that stands for the position of the data, and gets the real
    TrainerState back as soon as it has read that.
    """

    def __init__(self, trainer: Any, trial: Any, folder: str, patches: ExitStack) -> None:
        self._trainer, self._trial, self._folder, self._patches = trainer, trial, folder, patches
        self._until_resume = patches.enter_context(ExitStack())
        self._until_training = patches.enter_context(ExitStack())
        self._has_begun = False

    def begin(self) -> None:
        self._replace(
            self._until_resume,
            get_train_dataloader=self._get_loader,
            set_initial_training_values=self._count_steps,
            num_tokens=self._count_tokens,
            _load_from_checkpoint=_nothing,
            _load_optimizer_and_scheduler=_nothing,
            _load_scaler=self._resume,
        )
        self._replace(self._patches, _load_best_model=self._load_best, _sorted_checkpoints=self._list_for_removal)

    def _replace(self, stack: ExitStack, **methods: Callable[..., Any]) -> None:
        """Replace methods on the instance, ahead of every subclass's. Each new one is given the old one."""
        for name, method in methods.items():
            stack.enter_context(patch.object(self._trainer, name, partial(method, getattr(self._trainer, name))))

    def _get_loader(self, original: Any) -> Any:
        self._loader = self._trainer._restpoint_take_loader(original())
        return self._loader

    def _count_steps(self, original: Any, args: Any, *others: Any) -> Any:
        values = list(original(args, *others))
        self._epochs, updates, length, self._max_steps = values[0], values[1], values[5], values[6]
        self._batches = args.max_steps * args.gradient_accumulation_steps if length is None else length
        # The loop only divides the step by this. One more leaves a remainder for the position after the last batch.
        values[1] = self._steps_per_epoch = updates + 1
        return tuple(values)

    def _count_tokens(self, original: Any, *args: Any) -> Any:
        """Count for `include_tokens_per_second`, which reads the loader, and put the loader back at its start."""
        data = adopt(self._loader)
        assert data is not None
        start = data.state_dict()
        try:
            return original(*args)
        finally:
            data.load_state_dict(start)

    def _resume(self, _: Any, folder: str | None) -> None:
        trainer = self._trainer
        if folder != self._folder:
            raise CheckpointError(
                f"{type(trainer).__name__} has a training loop of its own, which restpoint cannot resume on "
                "Transformers 4. Its _inner_training_loop must call that of the Trainer."
            )
        self._until_resume.close()
        epoch, self._done = trainer._restpoint_resume(self._max_steps, self._epochs, self._batches, self._trial)
        self._replace(self._patches, _load_rng_state=self._begin_training)
        if trainer._restpoint_resumed is None:
            return
        updates = math.ceil(self._done / trainer.args.gradient_accumulation_steps)
        if trainer._restpoint_resumed.ends_epoch:
            # The loop skips to the end of the epoch. With nothing skipped, it would take the data for empty.
            updates, self._done = 1, self._batches
            self._until_training.enter_context(patch.object(trainer.args, "ignore_data_skip", False))
        self._state, trainer.state = trainer.state, transformers.TrainerState()
        position = transformers.TrainerState(global_step=epoch * self._steps_per_epoch + updates)
        position.save_to_json(os.path.join(folder, "trainer_state.json"))
        self._replace(
            self._until_training, compare_trainer_and_checkpoint_args=_nothing, _load_callback_state=self._expect_state
        )
        self._until_training.enter_context(_skipping_by(trainer, "_inner_training_loop", self._loader, self._rest))

    def _expect_state(self, _: Any) -> None:
        # This is the loop's first call after it has read the step.
        self._trainer.state.init_training_references = lambda *_: setattr(self._trainer, "state", self._state)

    def _rest(self) -> Iterator[Any]:
        self._begin_training()
        # A resumed loop asks for more batches than are left, which would end the data's epoch before the last step.
        return islice(self._loader, self._batches - self._done)

    def _begin_training(self, *_: Any) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._until_training.close()
            self._trainer._restpoint_begin_training()

    def _load_best(self, original: Any) -> None:
        self._trainer._restpoint_end_training()
        if self._trainer.state.best_model_checkpoint is not None:
            original()

    def _list_for_removal(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.is_in_train:
            return original(*args, **kwargs)
        # With a limit of 1, the Trainer would remove every folder with a checkpoint's name but the best.
        self._trainer._restpoint_end_training()
        return []


@contextmanager
def _skipping_by(trainer: Any, method: str, loader: Any, rest: Callable[[], Any]) -> Iterator[None]:
    """Give `rest()` to a loop that asks Accelerate to skip batches of this loader, which has its position already.

    Before 5.25 the Trainer has no method for that, so the function is replaced in each module that has such a loop.
    """
    name = "skip_first_batches"

    def skip(original: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        return rest() if dataloader is loader else original(dataloader, *args, **kwargs)

    with ExitStack() as stack:
        for kind in type(trainer).__mro__:
            names = getattr(inspect.unwrap(vars(kind).get(method, _nothing)), "__globals__", {})
            if name in names:
                stack.callback(names.__setitem__, name, names[name])
                names[name] = partial(skip, names[name])
        yield


def _nothing(*_: Any, **__: Any) -> None:
    """Stand in for a method whose work restpoint has done."""


VersionedLoop: Any = _LoopOf4 if transformers_version() < (5, 0) else _LoopOf5

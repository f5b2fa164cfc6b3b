"""The Trainer mixin. This file, `_subclass.py` and `_versions.py` hold every use of the Trainer's private methods."""

import math
import numbers
import os
from collections.abc import Mapping, MutableMapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import transformers

from restpoint import _api
from restpoint._data import DataTerms, Resumable, adopt, resumable, set_terms, stop_reading
from restpoint._errors import CheckpointError
from restpoint._log import listed, log
from restpoint._run.fetching import fetch_newest
from restpoint.integrations._options import RUN_KEYWORDS, RunOptions
from restpoint.integrations.transformers._checkpoints import TrainerCheckpoints, listed_in
from restpoint.integrations.transformers._draft import SubclassFiles
from restpoint.integrations.transformers._record import (
    LoopPosition,
    has_subclass_files,
    judges,
    read_position,
    restore_patience,
)
from restpoint.integrations.transformers._state import check_extra_state
from restpoint.integrations.transformers._subclass import (
    SubclassSaving,
    forked_rngs,
    load_subclass_state,
    loading_by_subclass,
    overrides,
    put_stand_in_beneath,
)
from restpoint.integrations.transformers._versions import VersionedLoop, require_known_trainer


class TrainerMixin(VersionedLoop):  # type: ignore[misc]
    """Gives a Trainer subclass asynchronous saves and exact resumes.

    Put it first among the bases: `class Mine(TrainerMixin, Seq2SeqTrainer)`.

    run_options: options of `restpoint.Run`, such as `mirror`, `keep` or `on_commit`.
    extra_state: more objects to save and restore, by name, as in the `state` of a `Run`.
    """

    __module__ = "restpoint.integrations.transformers"

    if TYPE_CHECKING:
        control: Any

    __checkpoints: TrainerCheckpoints | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"{cls.__name__} must name TrainerMixin before the Trainer class, or it has no effect.")
        put_stand_in_beneath(cls)

    def __init__(
        self,
        *args: Any,
        run_options: Mapping[str, Any] | None = None,
        extra_state: MutableMapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require_known_trainer()
        self.__options = RunOptions({} if run_options is None else run_options, "run_options", RUN_KEYWORDS)
        self.__extra_state = {} if extra_state is None else extra_state
        check_extra_state(self.__extra_state)
        super().__init__(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as the Trainer does, but `resume_from_checkpoint=True` also starts a run that has no checkpoint yet."""
        self._restpoint_request = resume_from_checkpoint
        mirror = self.__options.values.get("mirror")
        # In these two cases the folder is looked into before the Checkpointer has it.
        if mirror is not None and (not resume_from_checkpoint or overrides(self, "train", "_inner_training_loop")):
            fetch_newest(self._get_output_dir(trial), mirror, self.args.ddp_timeout)
        self._restpoint_shown = self.__expected_checkpoint(trial)
        self.__started = False
        return super().train(self._restpoint_shown, trial, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with ExitStack() as self.__stack:
                return super()._inner_training_loop(*args, **kwargs | {"resume_from_checkpoint": self._restpoint_shown})
        finally:
            self.__checkpoints = None

    def _restpoint_take_loader(self, dataloader: Any) -> Any:
        """Give the training loader a position, and return the loader for the loop to iterate."""
        self.__data: Resumable = resumable(dataloader)
        set_terms(self.__data, DataTerms(without_replay="set ignore_data_skip=True, which starts the epoch again"))
        self.__stack.callback(stop_reading, self.__data)
        # Without a length, the Trainer takes an epoch to be all of max_steps, which the next start may raise.
        self.__has_length = transformers.trainer_utils.has_length(dataloader)
        # A prepared loader now iterates its Resumable; a plain one is replaced by it.
        return self.__data if adopt(dataloader) is None else dataloader

    def _restpoint_resume(
        self, max_steps: int, num_train_epochs: int, batches_in_epoch: int, trial: Any
    ) -> tuple[int, int]:
        """Resume, once the model and the optimizer are prepared. Return the epoch, and its batches that are done."""
        self.__until_first_epoch = self.__stack.enter_context(ExitStack())
        self.__trial, self.__step_seen, self.__at_epoch_end = trial, 0, False
        self._restpoint_resumed: LoopPosition | None = None
        self.__stopped_by: dict[str, int | None] | None = None
        self.__reported: set[str] = set()
        checkpoints = self.__open(self._get_output_dir(trial))
        if checkpoints is None or (reader := checkpoints.resumed_from) is None:
            return 0, 0
        position = self._restpoint_resumed = read_position(reader) or LoopPosition()
        if position.stopped_by == judges(self):
            self.__stopped_by = position.stopped_by
        self.state = checkpoints.saved_state()
        self.__saved_max_steps = self.state.max_steps
        self.state.compute_steps(self.args, max_steps)
        self.state.init_training_references(self, max_steps, num_train_epochs, trial)
        self._load_callback_state()
        self.control.should_save = False
        self.__step_seen = self.state.global_step
        load_subclass_state(self, reader, checkpoints.state)
        if checkpoints.is_rank0:
            self.__warn_of_losses(checkpoints, reader.location, position)
        # What callbacks and eval_on_start draw before the first epoch, the unbroken run did not draw here.
        self.__until_first_epoch.enter_context(forked_rngs(self.args.device))
        if self.__stopped_by is not None:
            log.info(
                "Training was stopped early, at step %d. To go on, raise the patience, or take out the callback.",
                self.state.global_step,
            )
        elif self.state.global_step >= max_steps:
            log.info("Step %d is already reached. There is nothing to train.", max_steps)
        else:
            position.ends_epoch &= position.cuts_epoch_short
            return self.__position(batches_in_epoch)
        return (min(self.__data.epoch, num_train_epochs - 1) if position.ends_epoch else num_train_epochs), 0

    def _restpoint_begin_training(self) -> None:
        """Finish the resume, after the callbacks for the start of the first epoch and before its first batch."""
        self.__until_first_epoch.close()
        if self.__checkpoints is not None:
            self.__checkpoints.state.companions.begin_training()
        if self._restpoint_resumed is not None:
            restore_patience(self)  # Only now, since eval_on_start would count against it.
            if self._restpoint_resumed.ends_epoch:
                is_last = self.__stopped_by is not None or self.state.global_step >= self.state.max_steps
                self.control.should_training_stop = is_last

    def _restpoint_end_training(self) -> None:
        """Wait for the last save and let go of the run. A second call does nothing."""
        if (checkpoints := self.__checkpoints) is not None:
            self.__stack.close()
            self.__checkpoints = None
            self.state.best_model_checkpoint = checkpoints.find_best(self.state.best_model_checkpoint)
            self.accelerator.wait_for_everyone()  # A rank that went on to train again would find rank 0's lock.

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, epoch: int, *args: Any, **kwargs: Any
    ) -> None:
        # It is called after each step, and once more when an epoch ends.
        self.__at_epoch_end = self.state.global_step == self.__step_seen
        is_read_through = self.__has_length and self.state.epoch >= epoch + 1
        if self.__at_epoch_end and (is_read_through or not self.control.should_training_stop):
            self.__data.set_epoch(epoch + 1)
        self.__step_seen = self.state.global_step
        if (checkpoints := self.__checkpoints) is None:
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, *args, **kwargs)
            return
        self.__due = False
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, *args, **kwargs)
        self.__due |= checkpoints.end_step()
        # Without a checkpoint that records an early stop, the next start would train on.
        stop_is_unsaved = self.__stopped_by not in (None, checkpoints.saved_position.stopped_by)
        stop_is_unsaved &= (
            self._restpoint_resumed is None or self.__stopped_by is not self._restpoint_resumed.stopped_by
        )
        if (self.__due and not checkpoints.is_saved) or (stop_is_unsaved and self.args.save_strategy != "no"):
            self.__save(model, trial)
        checkpoints.stop_if_signalled()

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        was_stopping = self.control.should_training_stop
        metrics = super()._evaluate(*args, **kwargs)
        if self.control.should_training_stop and not was_stopping and self.is_in_train:
            self.__stopped_by = judges(self)
        return metrics

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().log(logs, *args, **kwargs)
        if self.__checkpoints is not None:
            metrics = {name: x for name, x in logs.items() if isinstance(x, numbers.Real) and name != "step"}
            self.__checkpoints.record(metrics)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.__checkpoints is None:
            raise CheckpointError("A checkpoint was asked for outside train(), or with save_strategy='no'.")
        self.__is_wanted = True
        super()._save_checkpoint(model, trial)

    def _load_best_model(self) -> None:
        model, skip = self.model, []
        if self.is_deepspeed_enabled:  # The engine has the weights, and would bring the training state with it.
            model = self.model_wrapped
            skip = ["optimizer"] if model.lr_scheduler is None else ["optimizer", "scheduler"]
        _api.open(self.state.best_model_checkpoint).restore({"model": model}, skip=skip)
        with loading_by_subclass(self):
            super()._load_best_model()

    def __expected_checkpoint(self, trial: Any) -> str | None:
        """Name the checkpoint to show a subclass that reads it in its own `train`, before anything is restored."""
        request = self._restpoint_request
        if not request or not overrides(self, "train", "_inner_training_loop"):
            return None
        found = listed_in(self._get_output_dir(trial) if request is True else os.fspath(request))
        usable = [reader for reader in map(_api.reader_of, found) if not (reader.stripped or reader.damage)]
        return usable[-1].location if usable and has_subclass_files(usable[-1]) else None

    def __open(self, folder: str) -> TrainerCheckpoints | None:
        # auto_find_batch_size comes here again after running out of memory, and then goes on from what is saved.
        again, self.__started = self.__started, True
        request = True if again and listed_in(folder) else self._restpoint_request
        if not request and self.args.save_strategy == "no" and not self.__options.values:
            return None
        if not request and (found := listed_in(folder)):
            raise CheckpointError(
                f"{folder} already holds checkpoints, the newest at step {found[-1].step}; nothing was changed. To go "
                "on from it, call train(resume_from_checkpoint=True). To start from zero, use another output_dir."
            )
        named = None if isinstance(request, bool | None) else os.fspath(request)
        checkpoints = TrainerCheckpoints(
            self, self.__data, folder, named, self.__options, self.__extra_state, self.__save_at_once
        )
        if overrides(self, "_load_from_checkpoint"):
            checkpoints.state.let_subclass_load_weights()
        # On the instance, this comes before the methods of every subclass, whichever side of the mixin it is on.
        self.__stack.enter_context(patch.object(self, "_save_checkpoint", self.__save))
        self.__checkpoints = self.__stack.enter_context(checkpoints)
        self.__subclass = SubclassSaving(self, checkpoints)
        return checkpoints

    def __save_at_once(self) -> None:
        self.__save(self.model_wrapped, self.__trial, insist=True)

    def __save(self, model: Any, trial: Any = None, *, insist: bool = False) -> None:
        checkpoints, control = self.__checkpoints, self.control
        assert checkpoints is not None
        self.__due = checkpoints.end_step()
        self.store_flos()
        checkpoints.note_best()
        files = SubclassFiles()
        if self.__subclass.is_needed:
            self.__is_wanted = insist
            files = self.__subclass.files(lambda: type(self)._save_checkpoint(self, model, trial))
            if not (self.__is_wanted or files.keys or files.parts):  # The subclass has passed over this step.
                return
        is_over = control.should_training_stop or control.should_epoch_stop
        position = LoopPosition(
            ends_epoch=is_over and not self.__at_epoch_end,
            cuts_epoch_short=control.should_epoch_stop,
            stopped_by=self.__stopped_by,
            not_saved=self.__subclass.state_not_saved(),
        )
        if checkpoints.is_rank0 and (new := [name for name in position.not_saved if name not in self.__reported]):
            self.__reported.update(new)
            log.warning("A resume from step %d will not be exact. It lacks %s.", self.state.global_step, listed(new))
        checkpoints.save(files, position, finished=control.should_training_stop)
        callbacks = self.callback_handler.callbacks
        if self.args.push_to_hub or any(type(c).on_save is not transformers.TrainerCallback.on_save for c in callbacks):
            checkpoints.wait()  # They count on finding the files.
        if self.args.push_to_hub:
            self._push_from_checkpoint(_api.open(checkpoints.folder).location)

    def __warn_of_losses(self, checkpoints: TrainerCheckpoints, location: str, position: LoopPosition) -> None:
        checkpoints.state.companions.warn_if_not_restored(location)
        if position.not_saved:
            log.warning("This resume is not exact: %s lacks %s.", location, listed(position.not_saved))
        if self._restpoint_shown not in (None, location):
            log.warning(
                "%s.train() was given %s, but training goes on from %s. If it has read files of its own from the "
                "first, stop this job and start it again.",
                type(self).__name__,
                self._restpoint_shown,
                location,
            )

    def __position(self, total: int) -> tuple[int, int]:
        """Return the epoch, and the batches of it that the Trainer is to count as done."""
        data = self.__data
        if self.args.ignore_data_skip:
            data.load_state_dict(data.state_at(int(self.state.epoch), 0))
            return data.epoch, 0
        # As a share of the epoch, this holds on another number of ranks too.
        whole = total if self.__has_length else self.__saved_max_steps * self.args.gradient_accumulation_steps
        done = max(0, math.floor((self.state.epoch - data.epoch) * whole + 1e-3))
        return data.epoch, total if done >= total else done - done % self.args.gradient_accumulation_steps

"""Runs a Trainer subclass's own saving and loading methods, with restpoint in the place of the stock ones.

`StockStandIn` goes between the subclass and `transformers.Trainer`, so it is what the subclass's `super()` reaches.
This file, `_hooks.py` and `_versions.py` hold every use of the Trainer's private methods.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate.utils import gather_object

from restpoint._data.seeds import ForkedRng
from restpoint._errors import CheckpointError, MismatchError
from restpoint._format.reader import Reader
from restpoint._log import log
from restpoint._torch.wrappers import unwrap
from restpoint.integrations.transformers._checkpoints import TrainerCheckpoints
from restpoint.integrations.transformers._companions import attributes_of, sample_digest
from restpoint.integrations.transformers._draft import Draft, SubclassFiles
from restpoint.integrations.transformers._record import has_subclass_files
from restpoint.integrations.transformers._state import TrainerAppState

_SAVING_STATE = ("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
_SAVING = ("_save_checkpoint", "save_model", "_save", *_SAVING_STATE)
_LOADING = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state")


class StockStandIn(transformers.Trainer):  # type: ignore[misc]
    """Leaves out the stock Trainer's saving and loading while a subclass's methods run. At other times it is stock."""

    _restpoint_draft: Draft | None = None
    _restpoint_loading = False
    _restpoint_request: Any = None
    _restpoint_shown: str | None = None
    _restpoint_position_folder: str | None = None
    """Where the loop of Transformers 4 reads its position."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint and resume_from_checkpoint != self._restpoint_shown:  # The subclass chose another.
            self._restpoint_request, self._restpoint_shown = resume_from_checkpoint, None
        return super().train(None, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        return super()._inner_training_loop(
            *args, **kwargs | {"resume_from_checkpoint": self._restpoint_position_folder}
        )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if (draft := self._restpoint_draft) is not None:
            self.save_model(draft.path, _internal_call=True)
            for name in _SAVING_STATE:
                getattr(self, name)(draft.path)
            if not draft.defers and self.args.should_save:
                self.state.save_to_json(os.path.join(draft.path, "trainer_state.json"))

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        draft = self._restpoint_draft
        if draft is None or overrides(self, "_save") or not draft.skips(output_dir):
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        draft = self._restpoint_draft
        if draft is None or not draft.skips(output_dir) or not _is_state_of(self.model, state_dict):
            super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._restpoint_draft is None or not self._restpoint_draft.defers:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if self._restpoint_draft is None or not self._restpoint_draft.defers:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self._restpoint_draft is None or not self._restpoint_draft.defers:
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if not self._restpoint_loading:
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._restpoint_loading:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if not self._restpoint_loading:
            super()._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._restpoint_loading:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if not self._restpoint_loading:
            super()._load_best_model()


def put_stand_in_beneath(kind: type) -> None:
    """Make `StockStandIn` come just before `transformers.Trainer` in a class's method resolution order."""
    bases = [base for base in kind.__bases__ if base is not StockStandIn]
    if trainers := [index for index, base in enumerate(bases) if issubclass(base, transformers.Trainer)]:
        bases.insert(trainers[-1] + 1, StockStandIn)
        kind.__bases__ = tuple(base for base in bases if base is not transformers.Trainer)


def overrides(trainer: Any, *names: str) -> bool:
    """Tell whether any class of a Trainer, other than restpoint's and the stock one, defines one of these methods."""
    theirs = (kind for kind in type(trainer).__mro__ if not kind.__module__.startswith("restpoint."))
    return any(name in vars(kind) for kind in theirs if kind is not transformers.Trainer for name in names)


@contextmanager
def forked_rngs(device: torch.device) -> Iterator[None]:
    """Undo, on leaving, what was drawn from the global generators and from those of the Trainer's device."""
    with ForkedRng(), torch.random.fork_rng([device], enabled=device.type != "cpu", device_type=device.type):
        yield


class SubclassSaving:
    """Collects what a subclass writes for each checkpoint."""

    def __init__(self, trainer: Any, checkpoints: TrainerCheckpoints) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self.is_needed = overrides(trainer, *_SAVING)
        self._defers = True

    def files(self, save: Callable[[], None]) -> SubclassFiles:
        """Call the Trainer's `_save_checkpoint` on a draft of the checkpoint, and return what it wrote there."""
        trainer, checkpoints = self._trainer, self._checkpoints
        checkpoints.wait()  # The save before may be about to take the draft's name.
        name, state = f"checkpoint-{trainer.state.global_step}", checkpoints.state
        draft = Draft(checkpoints.folder, name, state.model, is_rank0=checkpoints.is_rank0, defers=self._defers)
        missed = False
        with ExitStack() as stack:
            stack.push(lambda kind, error, traceback: draft.discard() if error else None)
            stack.enter_context(forked_rngs(trainer.args.device))
            stack.enter_context(draft.deferring(*state.written_anyway()))
            stack.enter_context(patch.object(trainer, "_restpoint_draft", draft))
            # A subclass that has copied the stock method must not rotate restpoint's checkpoints away.
            stack.enter_context(patch.object(trainer.args, "save_total_limit", None))
            if draft.home != checkpoints.folder:
                stack.enter_context(patch.object(trainer.args, "output_dir", draft.home))
                stack.enter_context(patch.object(trainer, "_get_output_dir", lambda trial: draft.home))
            try:
                save()
            except FileNotFoundError as error:
                if not (missed := draft.lacks(error)):
                    raise
        if not any(gather_object([missed])):
            return draft.collect()
        draft.discard()
        self._defers = False
        if checkpoints.is_rank0:
            log.warning(
                "%s reads the stock Trainer's files while it saves, so those are written too, and training waits for "
                "that. To use a whole checkpoint without the wait, pass run_options={'on_commit': function}.",
                type(trainer).__name__,
            )
        return self.files(save)

    def state_not_saved(self) -> list[str]:
        """Name the state that the Trainer has at this step, and that no checkpoint carries."""
        trainer = self._trainer
        names = []
        # TRL's GRPO and RLOO train on one batch of rollouts for several steps.
        if getattr(trainer, "_buffered_inputs", None) is not None:
            cycle = trainer.args.steps_per_generation * trainer.num_iterations
            if trainer._step % cycle:
                steps = cycle // math.gcd(cycle, trainer.args.gradient_accumulation_steps)
                names.append(f"the rollouts that later steps use again (make save_steps a multiple of {steps})")
        if not overrides(trainer, *_LOADING):
            saved = [unwrap(value) for value in self._checkpoints.state.state.values()]
            names += [
                f"the optimizer {name} (add it to extra_state, with its module)"
                for name, value in attributes_of(trainer)
                if isinstance(value, torch.optim.Optimizer) and not any(unwrap(value) is one for one in saved)
            ]
        return names


@contextmanager
def loading_by_subclass(trainer: Any) -> Iterator[None]:
    """Let a subclass's loading methods run after a restore, without the stock ones, and keep the generators."""
    with patch.object(trainer, "_restpoint_loading", True), forked_rngs(trainer.args.device):
        yield


def load_subclass_state(trainer: Any, reader: Reader, state: TrainerAppState) -> None:
    """Call the subclass's loading methods on the checkpoint that was restored, in the stock Trainer's order."""
    if not (overrides(trainer, *_LOADING) and has_subclass_files(reader)):
        return
    if reader.store.remote:
        raise CheckpointError(
            f"{type(trainer).__name__} reads files of its own from a checkpoint, and cannot read {reader.location}. "
            "Fetch it with `restpoint copy`, and resume from the copy."
        )
    before = sample_digest(state.model.parameters()) if state.weights_left else None
    with loading_by_subclass(trainer):
        for name in _LOADING:
            getattr(trainer, name)(reader.location)
    if state.weights_left and sample_digest(state.model.parameters()) == before:
        raise MismatchError(
            f"The weights in {reader.location} have none of the model's names, and {type(trainer).__name__}'s "
            "_load_from_checkpoint has not changed the model. Build the model as it was when it was saved."
        )


def _is_state_of(model: torch.nn.Module, state_dict: Any) -> bool:
    """Tell whether a state dict is the model's own, and not one that was filtered, cast or gathered."""
    if state_dict is None:
        return True
    live = model.state_dict()
    return bool(live.keys() == state_dict.keys()) and all(
        isinstance(tensor, torch.Tensor) and tensor.data_ptr() == live[name].data_ptr()
        for name, tensor in state_dict.items()
    )

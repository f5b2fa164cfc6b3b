"""The checkpoints of one call of `train()`, as its TrainingArguments ask. Only the Trainer's public side is used."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from types import TracebackType
from typing import Any, Self

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from restpoint._api import Checkpoint, checkpoints
from restpoint._binders import bind_state
from restpoint._data import Resumable
from restpoint._dist.group import ControlFlags
from restpoint._errors import CheckpointError
from restpoint._format.reader import Reader, StoredEntry
from restpoint._log import log
from restpoint._native.retention import Candidate, RetentionAction, RetentionDecision
from restpoint._native.scan import folder_name, step_in_name
from restpoint._run.checkpointer import Checkpointer
from restpoint._run.resume import ResumeOptions
from restpoint._state.entry import Entry, EntryState
from restpoint._state.plan import RestorePlan
from restpoint._state.terms import CallerTerms
from restpoint._stores import store_at

_STATE_FILE = "trainer_state.json"
_TERMS = CallerTerms(
    target="this Trainer",
    entry="the Trainer's {name}",
    on_mismatch="Build the model and the Trainer as they were when it was saved, or use another output_dir.",
    on_other_base="Load the base model that it was trained on, or use another output_dir.",
    on_weights_only="To start from its weights, load them into the model and use another output_dir.",
)


class _TrainerStateEntry(Entry):
    """The Trainer's own record, saved under the name that the stock Trainer and other tools read."""

    role = "files"

    def __init__(self, trainer: Any) -> None:
        super().__init__("trainer")
        self._trainer = trainer

    def capture(self) -> EntryState:
        trainer = self._trainer
        fields = {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)}
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        exportable = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        fields["stateful_callbacks"] = TrainerState(stateful_callbacks=exportable).stateful_callbacks
        return EntryState(self.name, self.role, files={_STATE_FILE: json.dumps(fields, sort_keys=True).encode()})

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        """Do nothing: `TrainerCheckpoints.saved_state` reads the file, from the stock Trainer's checkpoints too."""


class TrainerCheckpoints:
    """Holds the Checkpointer of a Trainer. Entering resumes from `resume_from`, or else from the newest in `folder`."""

    def __init__(self, trainer: Any, data: Resumable, folder: str, resume_from: str | None) -> None:
        state = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "data": data,
            "tokenizer": trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None),
        }
        state = {name: value for name, value in state.items() if value is not None}
        self.resumed_from: Reader | None = None
        self._trainer, self._folder = trainer, folder
        self._app_state = bind_state(state, rng=True, extra=[_TrainerStateEntry(trainer)])
        self._checkpointer = Checkpointer(store_at(folder), keep=self._retention)
        self._options = ResumeOptions(
            resume_from=resume_from,
            go_back=resume_from is not None,
            resume_option="resume_from_checkpoint",
            terms=_TERMS,
        )
        self._best_at: dict[int, int | None] = {}
        """For each saved step, the step that was the best then."""

    def __enter__(self) -> Self:
        try:
            self.resumed_from = self._checkpointer.resume(self._app_state, self._options).reader
        except BaseException:
            self._app_state.close()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        def last_save(signal: int) -> None:  # Without a signal, what is saved is the choice of save_strategy.
            if signal and self.step > self._checkpointer.durable_step:
                self.save()

        with closing(self._app_state):
            self._checkpointer.close(error, last_save=last_save)

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return self._checkpointer.step

    def end_step(self) -> None:
        """Count the Trainer's latest step, if it is new. After a signal, save it and raise Preempted."""
        checkpointer = self._checkpointer
        if checkpointer.step >= self._trainer.state.global_step:
            return
        checkpointer.step += 1
        if signal := checkpointer.end_step(self._app_state, ControlFlags()).signal:
            self.save()
            checkpointer.preempt(signal)
        checkpointer.publish_metrics_if_due()
        checkpointer.pause_for_drill(checkpointer.first_step)

    def save(self) -> None:
        """Save the current step in the background."""
        state = self._trainer.state
        if state.best_global_step == self.step:
            state.best_model_checkpoint = os.path.join(self._folder, folder_name(self.step, 1))
        self._best_at[self.step] = _step_of(state.best_model_checkpoint)
        self._checkpointer.raise_failures()
        self._checkpointer.save(self._app_state)

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Log metrics for the Trainer's current step."""
        self._checkpointer.record(metrics, self._trainer.state.global_step)

    def wait(self) -> None:
        """Block until everything that was saved is durable."""
        self._checkpointer.wait()

    def saved_state(self) -> Any:
        """Read the TrainerState of the checkpoint that was resumed."""
        assert self.resumed_from is not None
        blob = self.resumed_from.files.get(_STATE_FILE)
        if blob is None:
            raise CheckpointError(
                f"{self.resumed_from.location} has no {_STATE_FILE}, so no Trainer can go on from it."
            )
        known = {field.name for field in dataclasses.fields(TrainerState)}
        state = TrainerState(**{name: value for name, value in blob.json().items() if name in known})
        state.best_model_checkpoint = self.find_best(state.best_model_checkpoint)
        return state

    def find_best(self, recorded: str | None) -> str | None:
        """Find the best checkpoint from its recorded path: the run may have moved, or saved that step twice."""
        if recorded is None:
            return None
        step = _step_of(recorded)
        homes = [os.path.dirname(recorded)]
        if self.resumed_from is not None:
            homes.append(os.path.dirname(self.resumed_from.location))
        for home in homes:
            if found := [checkpoint for checkpoint in listed_in(home) if checkpoint.step == step]:
                return os.path.join(home, os.path.basename(found[-1].location))
        log.warning("The best checkpoint, %s, is gone.", recorded)
        return None

    def _retention(self, candidates: Sequence[Candidate]) -> list[RetentionDecision]:
        """Apply save_total_limit as the stock Trainer does, which counts the best checkpoint within the limit."""
        args = self._trainer.args
        good = [candidate for candidate in candidates if not candidate.damaged]
        best = [candidate for candidate in good if candidate.step == self._best_at.get(good[-1].step)][-1:]
        by_worth = list(dict.fromkeys(candidate.name for candidate in (*best, *reversed(good))))
        kept = set(by_worth[: args.save_total_limit] if (args.save_total_limit or 0) > 0 else by_worth)

        def action(candidate: Candidate) -> RetentionAction:
            if candidate.name not in kept:
                return RetentionAction.DELETE
            return RetentionAction.STRIP if args.save_only_model and candidate.full else RetentionAction.KEEP

        return [RetentionDecision(candidate.name, action(candidate), ()) for candidate in candidates]


def listed_in(folder: str) -> list[Checkpoint]:
    """List the checkpoints in a folder that record their step, oldest first."""
    return [found for found in checkpoints(folder) if found.step is not None]


def _step_of(path: str | None) -> int | None:
    return None if path is None else step_in_name(os.path.basename(path))

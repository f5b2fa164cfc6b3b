"""A Run that follows TrainingArguments. It uses only what is public of the Trainer."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from restpoint._api import checkpoints, reader_of
from restpoint._data import Resumable
from restpoint._errors import CheckpointError, NotFoundError
from restpoint._format.reader import StoredEntry
from restpoint._log import log
from restpoint._native.retention import Candidate, RetentionDecision
from restpoint._native.scan import RunIndex, folder_name, step_in_name
from restpoint._run.run import Run
from restpoint._state.entry import Entry, EntryState
from restpoint._state.plan import RestorePlan

_STATE_FILE = "trainer_state.json"


class _StateFile(Entry):
    """The Trainer's own record, under the name that the stock one and other tools read."""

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
        """`TrainerRun.saved_state` reads it, from the stock Trainer's checkpoints too."""


class TrainerRun(Run):
    def __init__(self, trainer: Any, data: Resumable, folder: str, resume_from: str | None) -> None:
        """Without `resume_from`, it goes on from the newest checkpoint in `folder`, if there is one."""
        state = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "data": data,
            "tokenizer": trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None),
            "trainer": _StateFile(trainer),
        }
        state = {name: value for name, value in state.items() if value is not None}
        policy: Any = self._judge
        super().__init__(folder, state, keep=policy, resume_from=resume_from, progress=False)
        self._trainer, self._folder = trainer, folder
        self._best_at: dict[int, int | None] = {}

    def saved_state(self) -> Any:
        """The TrainerState of the checkpoint that was resumed."""
        assert self.resumed_from is not None
        blob = reader_of(self.resumed_from).files.get(_STATE_FILE)
        if blob is None:
            raise CheckpointError(
                f"{self.resumed_from.location} has no {_STATE_FILE}, so no Trainer can go on from it."
            )
        known = {field.name for field in dataclasses.fields(TrainerState)}
        state = TrainerState(**{name: value for name, value in blob.json().items() if name in known})
        state.best_model_checkpoint = self.find_best(state.best_model_checkpoint)
        return state

    def find_best(self, recorded: str | None) -> str | None:
        """A step that was saved twice has a longer name, and the folder may have been moved since."""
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

    def _to_resume_among(self, run_index: RunIndex) -> RunIndex:
        return run_index if self._resume_from is None else RunIndex(run_index.store, run_index.run)

    def _save(self, **options: Any) -> None:
        state = self._trainer.state
        if state.best_global_step == self.step:
            state.best_model_checkpoint = os.path.join(self._folder, folder_name(self.step, 1))
        self._best_at[self.step] = _step_of(state.best_model_checkpoint)
        super()._save(**options)

    def _leave_cleanly(self) -> None:
        self._half_updated = not self._signals.received  # What is saved is the choice of save_strategy.
        super()._leave_cleanly()

    def _judge(self, candidates: Sequence[Candidate]) -> list[RetentionDecision]:
        """As the stock Trainer, which counts the best within the limit. The best is the one at the newest save."""
        args = self._trainer.args
        good = [candidate for candidate in candidates if not candidate.damaged]
        best = [candidate for candidate in good if candidate.step == self._best_at.get(good[-1].step)][-1:]
        by_worth = list(dict.fromkeys(candidate.name for candidate in (*best, *reversed(good))))
        kept = set(by_worth[: args.save_total_limit] if (args.save_total_limit or 0) > 0 else by_worth)
        return [
            RetentionDecision(candidate.name, "delete", ("save_total_limit",))
            if candidate.name not in kept
            else RetentionDecision(candidate.name, "thin" if args.save_only_model and candidate.full else "keep", ())
            for candidate in candidates
        ]


def listed_in(folder: str) -> list[Any]:
    try:
        return [found for found in checkpoints(folder) if found.step is not None]
    except NotFoundError:
        return []


def _step_of(path: str | None) -> int | None:
    return None if path is None else step_in_name(os.path.basename(path))

"""The Trainer's own record in a checkpoint: its TrainerState, and where in its loop the checkpoint was taken."""

import dataclasses
import json
from typing import Any

import msgspec
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

from restpoint._errors import CheckpointError
from restpoint._format.reader import Reader, StoredEntry
from restpoint._state.entry import Entry, EntryState
from restpoint._state.plan import RestorePlan

RECORD = "trainer"
_STATE_FILE = "trainer_state.json"


class LoopPosition(msgspec.Struct):
    """What `trainer_state.json` does not tell of the moment of a save."""

    ends_epoch: bool = False
    """Whether the epoch is over, and the callbacks, the evaluation and the save at its end are yet to come."""
    cuts_epoch_short: bool = False
    """Whether a callback has ended the epoch, so that it stays over even if training is extended."""
    stopped_by: dict[str, int | None] | None = None
    """If an evaluation has stopped training, the `judges` of that evaluation."""
    not_saved: list[str] = []
    """The Trainer's state that the checkpoint is known to lack."""


class RecordEntry(Entry):
    """Saves the TrainerState under the name that the stock Trainer and other tools read."""

    role = "files"

    def __init__(self, trainer: Any) -> None:
        super().__init__(RECORD)
        self.position = LoopPosition()
        self._trainer = trainer

    def capture(self) -> EntryState:
        trainer = self._trainer
        fields = {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)}
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        exportable = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        fields["stateful_callbacks"] = TrainerState(stateful_callbacks=exportable).stateful_callbacks
        details = {"position": msgspec.to_builtins(self.position)}
        if metric := trainer.args.metric_for_best_model:
            details["ranked_by"] = [metric if metric.startswith("eval_") else f"eval_{metric}"]
        files = {_STATE_FILE: json.dumps(fields, sort_keys=True).encode()}
        return EntryState(self.name, self.role, files=files, details=details)

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        """Do nothing: `read_state` reads the file, from the stock Trainer's checkpoints too."""


def read_state(reader: Reader) -> Any:
    """Read the TrainerState of a checkpoint."""
    blob = reader.files.get(_STATE_FILE)
    if blob is None:
        raise CheckpointError(f"{reader.location} has no {_STATE_FILE}, so no Trainer can go on from it.")
    known = {field.name for field in dataclasses.fields(TrainerState)}
    return TrainerState(**{name: value for name, value in blob.json().items() if name in known})


def read_position(reader: Reader) -> LoopPosition | None:
    """Read where a checkpoint was taken. Neither the stock Trainer nor release 0.1.0 records that."""
    entry = reader.entries.get(RECORD)
    position = None if entry is None else entry.details.get("position")
    return None if position is None else msgspec.convert(position, LoopPosition)


def has_subclass_files(reader: Reader) -> bool:
    """Tell whether a subclass's saving methods ran for this checkpoint. Release 0.1.0 passed them over."""
    return not reader.traits.restores_directly or read_position(reader) is not None


def judges(trainer: Any) -> dict[str, int | None]:
    """Name the callbacks that may stop training at an evaluation, each with its patience if that is known."""
    found: dict[str, int | None] = {}
    for callback in trainer.callback_handler.callbacks:
        kind = type(callback)
        if isinstance(callback, EarlyStoppingCallback):
            found[kind.__name__] = callback.early_stopping_patience
        elif kind.on_evaluate is not TrainerCallback.on_evaluate and not kind.__module__.startswith("transformers."):
            found[kind.__name__] = None
    return found


def restore_patience(trainer: Any) -> None:
    """Put back how many evaluations early stopping has waited, which the stock Trainer does only on request."""
    callbacks = [one for one in trainer.callback_handler.callbacks if isinstance(one, EarlyStoppingCallback)]
    for name, saved in trainer.state.stateful_callbacks.items():
        of_this_class = (callback for callback in callbacks if type(callback).__name__ == name)
        for callback, state in zip(of_this_class, saved if isinstance(saved, list) else [saved], strict=False):
            callback.early_stopping_patience_counter = state["attributes"].get("early_stopping_patience_counter", 0)

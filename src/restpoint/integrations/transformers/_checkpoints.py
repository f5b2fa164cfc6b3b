"""The checkpoints of one call of `train()`, as its TrainingArguments ask. Only the Trainer's public side is used."""

import os
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, closing
from types import TracebackType
from typing import Any

import msgspec

from restpoint._api import Checkpoint, checkpoints
from restpoint._data import Resumable
from restpoint._dist.group import ControlFlags
from restpoint._format.reader import Reader
from restpoint._log import log
from restpoint._native.retention import (
    Candidate,
    Keep,
    Policy,
    ReasonKind,
    RetentionAction,
    RetentionDecision,
    RetentionReason,
    judge,
    spare,
)
from restpoint._native.scan import folder_name, step_in_name
from restpoint._run.checkpointer import Checkpointer
from restpoint._run.display import Display
from restpoint._run.resume import ResumeOptions
from restpoint._run.schedule import Schedule
from restpoint._state.terms import CallerTerms
from restpoint._stores import store_at
from restpoint.integrations._options import RunOptions
from restpoint.integrations.transformers._draft import SubclassFiles, clear_drafts
from restpoint.integrations.transformers._record import LoopPosition, RecordEntry, read_state
from restpoint.integrations.transformers._state import TrainerAppState

_TERMS = CallerTerms(
    target="this Trainer",
    entry="the Trainer's {name}",
    setting="run_options={{{name!r}: {value!r}}}",
    on_mismatch="Build the model and the Trainer as they were when it was saved, or use another output_dir.",
    on_larger="; to keep the saved values in its leading part, name it in run_options={'grow': [...]}",
    on_other_base="Load the base model that it was trained on, or use another output_dir.",
    on_weights_only="To start from its weights, load them into the model and use another output_dir.",
)
_BEST = RetentionReason(ReasonKind.BEST, "the best by metric_for_best_model")
_RECENT = RetentionReason(ReasonKind.RECENT, "by save_total_limit")
_NO_LIMIT = RetentionReason(ReasonKind.NO_RULES, "save_total_limit is not set")


class TrainerCheckpoints:
    """Holds the Checkpointer of a Trainer. Entering resumes from `resume_from`, or else from the newest in `folder`.

    `save_now` makes the Trainer save its current step, through the methods of its subclass.
    """

    def __init__(
        self,
        trainer: Any,
        data: Resumable,
        folder: str,
        resume_from: str | None,
        options: RunOptions,
        extra_state: MutableMapping[str, Any],
        save_now: Callable[[], None],
    ) -> None:
        self.resumed_from: Reader | None = None
        self.folder = folder
        self.signal = 0
        """The signal on which all ranks have agreed to stop."""
        self._trainer, self._options, self._save_now = trainer, options, save_now
        self._limit = trainer.args.save_total_limit or 0
        self._record = RecordEntry(trainer)
        self.state = TrainerAppState(trainer, data, extra_state, self._record)
        self._schedule = Schedule(options.values.get("every"))
        display = Display(options.values.get("trackers", ()), self.state)
        chosen: dict[str, Any] = options.for_checkpointer | {"keep": self._rules(), "display": display}
        chosen["config"] = options.config_with(trainer.args)
        self._checkpointer = Checkpointer(store_at(folder), **chosen)
        self._resume_options = ResumeOptions(terms=_TERMS, also_needed=_best_step, **options.for_resume_options)
        if resume_from is not None:
            self._resume_options = self._resume_options._replace(
                init=None, resume_from=resume_from, go_back=True, resume_option="resume_from_checkpoint"
            )
        elif self._resume_options.resume_from is None:
            self._resume_options = self._resume_options._replace(resume_option="resume_from_checkpoint")
        self._best_at: dict[int, int | None] = {}
        """For each saved step, the step that was the best then."""

    def __enter__(self) -> "TrainerCheckpoints":
        settings = {"timeout": self._trainer.args.ddp_timeout, "staging_memory": self._options.staging_memory}
        with ExitStack() as stack:
            stack.enter_context(closing(self.state))
            point = self._checkpointer.resume(self.state, self._resume_options, **settings | self._options.for_resume)
            stack.push(lambda kind, error, traceback: self._checkpointer.close(error))
            if self.is_rank0:
                clear_drafts(self.folder)
            stack.pop_all()
        self.resumed_from, self._has_grown = point.reader, point.has_grown
        self._schedule.restart(point.step)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        def last_save(signal: int) -> None:  # Without a signal, what is saved is the choice of save_strategy.
            if signal and not self.is_saved:
                self._save_now()

        with closing(self.state):
            self._checkpointer.close(error, last_save=last_save)

    @property
    def is_rank0(self) -> bool:
        return self._checkpointer.is_rank0

    @property
    def is_saved(self) -> bool:
        """Whether the current step has a checkpoint, or one on its way."""
        return self._checkpointer.saved_step == self._checkpointer.step

    @property
    def saved_position(self) -> LoopPosition:
        """The position of the last save of this call."""
        return self._record.position

    def end_step(self) -> bool:
        """Count the Trainer's latest step, if it is new, and tell whether the `every` option wants it saved."""
        checkpointer, schedule = self._checkpointer, self._schedule
        if checkpointer.step >= self._trainer.state.global_step:
            return False
        checkpointer.step += 1
        agreed = checkpointer.end_step(self.state, ControlFlags(due=self.is_rank0 and schedule.time_is_due()))
        self.signal = agreed.signal
        checkpointer.publish_metrics_if_due()
        checkpointer.pause_for_drill(checkpointer.first_step)
        return agreed.due or schedule.step_is_due(checkpointer.step)

    def stop_if_signalled(self) -> None:
        """After a signal, see that the current step is saved, and raise Preempted."""
        if self.signal:
            if not self.is_saved:
                self._save_now()
            self._checkpointer.preempt(self.signal)

    def save(self, files: SubclassFiles, position: LoopPosition, *, finished: bool) -> None:
        """Save the current step in the background."""
        step = self._checkpointer.step
        self._best_at[step] = _step_of(self._trainer.state.best_model_checkpoint)
        self._checkpointer.raise_failures()
        self._record.position, self.state.subclass_files = position, files
        self.state.companions.look_for_changes()
        try:
            overlap = bool(self._options.values.get("overlap")) and not finished
            self._checkpointer.save(self.state, finished=finished, overlap=overlap)
        finally:
            self.state.subclass_files = SubclassFiles()
        self._schedule.restart(step)

    def note_best(self) -> None:
        """Record the checkpoint that is about to be saved as the best, if its step is."""
        state = self._trainer.state
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = os.path.join(self.folder, folder_name(state.global_step, 1))

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Log metrics for the Trainer's current step."""
        self._checkpointer.record(metrics, self._trainer.state.global_step)

    def wait(self) -> None:
        """Block until everything that was saved is durable."""
        self._checkpointer.wait()

    def saved_state(self) -> Any:
        """Read the TrainerState of the checkpoint that was resumed."""
        assert self.resumed_from is not None
        state = read_state(self.resumed_from)
        if self._has_grown and state.best_metric is not None:
            if self.is_rank0:
                log.warning(
                    "The best checkpoint so far, of step %s, is of the smaller model. The search for the best starts "
                    "again, so pin that one if you want to keep it.",
                    state.best_global_step,
                )
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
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

    def _rules(self) -> Keep | Policy | None:
        """Give the retention rules. The `keep` option replaces save_total_limit, and spares the best all the same."""
        if "keep" not in self._options.values:
            return self._within_limit
        keep: Keep | None = self._options.values["keep"]
        if not self._trainer.args.load_best_model_at_end:
            return keep

        def sparing_the_best(candidates: Sequence[Candidate]) -> list[RetentionDecision]:
            best = {candidate.name: [_BEST] for candidate in self._best_among(candidates)}
            decisions = judge(keep, candidates)
            # The best may lose its training state, as long as its weights stay.
            return [
                msgspec.structs.replace(spared, action=decision.action)
                if decision.action is RetentionAction.STRIP
                else spared
                for decision, spared in zip(decisions, spare(decisions, best), strict=True)
            ]

        return sparing_the_best

    def _best_among(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        good = [candidate for candidate in candidates if not candidate.damaged]
        return [candidate for candidate in good if candidate.step == self._best_at.get(good[-1].step)][-1:]

    def _within_limit(self, candidates: Sequence[Candidate]) -> list[RetentionDecision]:
        """Apply save_total_limit as the stock Trainer does, which counts the best checkpoint within the limit."""
        good = [candidate for candidate in candidates if not candidate.damaged]
        best = self._best_among(good)
        by_worth = list(dict.fromkeys(candidate.name for candidate in (*best, *reversed(good))))
        kept = set(by_worth[: self._limit] if self._limit > 0 else by_worth)
        strips = self._trainer.args.save_only_model

        def action(candidate: Candidate) -> RetentionAction:
            if candidate.name not in kept:
                return RetentionAction.DELETE
            return RetentionAction.STRIP if strips and candidate.full else RetentionAction.KEEP

        others = _RECENT if self._limit > 0 else _NO_LIMIT
        return [RetentionDecision(one.name, action(one), (_BEST if one in best else others,)) for one in candidates]


def listed_in(folder: str) -> list[Checkpoint]:
    """List the checkpoints in a folder that record their step, oldest first."""
    return [found for found in checkpoints(folder) if found.step is not None]


def _best_step(resumed: Reader) -> list[int]:
    step = _step_of(read_state(resumed).best_model_checkpoint)
    return [] if step is None else [step]


def _step_of(path: str | None) -> int | None:
    return None if path is None else step_in_name(os.path.basename(path))

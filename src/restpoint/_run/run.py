"""`Run`: a Checkpointer, a schedule, and the loop that counts steps."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple

from typing_extensions import Self

from restpoint._api import Checkpoint, skip_patterns
from restpoint._binders import bind_state
from restpoint._dist.group import TIMEOUT, ControlFlags
from restpoint._errors import CheckpointError
from restpoint._log import log
from restpoint._native.retention import Keep, as_keep
from restpoint._quantities import bytes_in, seconds_in
from restpoint._run.checkpointer import Checkpointer
from restpoint._run.display import Display
from restpoint._run.loop_exits import LoopSite, StepActivity, breaks_next, how_left, loop_site
from restpoint._run.progress import Progress
from restpoint._run.resume import ResumeOptions
from restpoint._run.schedule import Schedule
from restpoint._run.step_state import IN_STEP, StepAction, StepEvent, StepRequest, StepState, transition
from restpoint._run.steps import Steps
from restpoint._stores import Location, store_at


@dataclass(eq=False)
class _Loop:
    """One call of `steps()`, which may be iterated several times."""

    total: int
    stopped: bool = False


class _OpenStep(NamedTuple):
    """The step that was handed out last, and by whom. Only its own generator can end it."""

    loop: _Loop
    generator: object
    site: LoopSite | None


class Run:
    """A training run with checkpoints. Entering locks `location` and resumes; a clean exit saves and waits.

    state: a dict of all that training changes: modules, optimizers, anything with `state_dict`, and plain data.
    every: save after so many steps, or after a duration (a timedelta, or "15m").
    keep: a `Keep`, or how many of the newest checkpoints to keep. None deletes nothing.
    mirror: a second location, such as a bucket, that gets each checkpoint in the background and can be resumed from.
    init: starting weights, used only while the run has no checkpoint.
    resume_from: a checkpoint to continue in full, used only while the run has none of its own.
    skip: entries or tensors that are not restored. Each pattern applies only to the first resume that uses it.
    grow: tensors that may be larger than the saved ones, whose values fill their leading part.
    apply_edits: let the optimizer and scheduler settings that were edited since the last start take effect.
    config: the script's settings, such as its arguments. Each checkpoint records them, and they are never restored.
    overlap: copy weights and optimizer state during the next forward and backward pass.
    trackers: TensorBoard writers, or anything with `log(metrics, step=)`.
    progress: show a progress bar, or progress lines in a log file.
    signals: on SIGTERM, SIGUSR1 or Ctrl-C, finish the step, save it, and raise `Preempted`.
    on_commit: called with each checkpoint once it is durable, on rank 0's background thread.
    snapshot_memory: the most memory that a rank may use to stage a save ("4GB"). By default, half of what is free.
    timeout: how long the ranks wait for one that gives no sign of life.
    """

    __module__ = "restpoint"

    def __init__(
        self,
        location: Location,
        state: MutableMapping[str, Any],
        *,
        every: int | str | timedelta | None = None,
        keep: Keep | int | None = None,
        mirror: Location | None = None,
        init: Checkpoint | Location | None = None,
        resume_from: Checkpoint | Location | None = None,
        skip: Iterable[str] = (),
        grow: Iterable[str] = (),
        apply_edits: bool = False,
        config: object = None,
        overlap: bool = False,
        trackers: Iterable[Any] = (),
        progress: bool = True,
        signals: bool = True,
        on_commit: Callable[[Checkpoint], object] | None = None,
        snapshot_memory: int | str | None = None,
        timeout: str | timedelta = timedelta(seconds=TIMEOUT),
    ) -> None:
        if init is not None and resume_from is not None:
            raise ValueError("Pass init (starting weights) or resume_from (a checkpoint to continue), not both.")
        if on_commit is not None and not callable(on_commit):
            raise TypeError(f"on_commit must be a function; got {on_commit!r}.")
        self._app_state = bind_state(state, rng=True)
        self._display = Display(trackers, self._app_state)
        self._checkpointer = Checkpointer(
            store_at(location),
            keep=as_keep(keep),
            on_commit=on_commit,
            mirror=mirror,
            config=config,
            display=self._display,
        )
        self._resume = partial(
            self._checkpointer.resume,
            self._app_state,
            ResumeOptions(init, resume_from, skip_patterns(skip), skip_patterns(grow, "grow"), apply_edits),
            signals=signals,
            staging_memory=None if snapshot_memory is None else bytes_in("snapshot_memory", snapshot_memory),
            timeout=seconds_in("timeout", timeout),
        )
        self._schedule = Schedule(every)
        self._overlap, self._shows_progress = overlap, progress
        self._resumed_from: Checkpoint | None = None
        self._state = StepState.NEW
        self._open_step: _OpenStep | None = None
        self._requested: set[StepRequest] = set()
        self._finished_at: int | None = None
        self._deferred_error: BaseException | None = None

    @property
    def step(self) -> int:
        """The number of completed optimizer steps."""
        return self._checkpointer.step

    @property
    def resumed_from(self) -> Checkpoint | None:
        """The checkpoint that was restored on entering, or None if the run started afresh."""
        return self._resumed_from

    def __enter__(self) -> Self:
        if self._state is not StepState.NEW:
            raise CheckpointError("A Run can be entered once. Make a new one to go on.")
        try:
            point = self._resume()
        except BaseException:
            self._state = StepState.CLOSED
            self._app_state.close()
            raise
        self._resumed_from = None if point.reader is None else Checkpoint(point.reader)
        if self._shows_progress and self._checkpointer.is_rank0:
            self._display.progress = Progress(self.step)
        self._activity = StepActivity()
        self._schedule.restart(self.step)
        self._handle(StepEvent.ENTER)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        deferred, self._deferred_error = None if error else self._deferred_error, None
        closed, action = transition(self._state, StepEvent.EXIT)
        if action is StepAction.DISCARD:
            self._warn_of_discarded_step(StepEvent.EXIT)

        def last_save(signal: int) -> None:
            if action is StepAction.SAVE and self.step > self._checkpointer.durable_step:
                self._save(finished=not signal)

        try:
            with closing(self._app_state), closing(self._activity):
                self._checkpointer.close(error or deferred, last_save=last_save)
        finally:  # Not before: on_commit may still log.
            self._state, self._open_step = closed, None
        if deferred is not None:
            raise deferred

    def steps(self, total: int) -> Iterator[int]:
        """Yield the number of each step to do, up to `total`. The run saves when that is due, and after the last."""
        total = operator.index(total)
        self._require_open()
        self._handle(StepEvent.FAIL)  # An earlier loop is over, and nothing has shown that its step was complete.
        self._open_step = None
        self._requested.discard(StepRequest.STOP)
        self._checkpointer.forget_stop()
        if self.step >= total and self._checkpointer.is_rank0:
            log.info("Step %d is already reached: the run is at step %d. There is nothing to train.", total, self.step)
        elif self._display.progress is not None:
            self._display.progress.set_total(total)
        return Steps(partial(self._generate, _Loop(total)), lambda: max(0, total - self.step))

    def advance(self) -> None:
        """Count one more step as complete, in a loop that does not use `steps()`. The run saves if that is due."""
        self._require_open()
        self._handle(StepEvent.ADVANCE)

    def stop(self) -> None:
        """End `steps()` after the current step, which is saved."""
        self._requested.add(StepRequest.STOP)

    def save(self) -> None:
        """Save in the background: at once, or, in the body of `steps()`, when that step ends."""
        self._require_open()
        self._checkpointer.raise_failures()
        self._handle(StepEvent.SAVE)
        if self._state in IN_STEP and self._open_step and breaks_next(sys._getframe(1), self._open_step.site):
            self._handle(StepEvent.BREAK)

    def wait(self) -> None:
        """Block until everything that was saved is durable."""
        self._require_open()
        carried_over = self._state is StepState.RUNNING and StepRequest.SAVE in self._requested
        if self._state is StepState.RUNNING_TO_SAVE or carried_over:
            raise CheckpointError(
                f"The save of step {self.step + 1} starts when that step ends, so wait() would return too early. "
                "Call it in the next step, or after the loop."
            )
        self._checkpointer.wait()

    def log(self, metrics: Mapping[str, Any] | None = None, /, *, step: int | None = None, **named: Any) -> None:
        """Record numbers or one-element tensors for the step in progress, or else for `run.step`."""
        if self._is_open() and self._checkpointer.on_background_thread():  # From on_commit.
            current = self._checkpointer.durable_step
        else:
            self._require_open()
            current = self.step + (self._state in IN_STEP)
        self._checkpointer.record({**(metrics or {}), **named}, current if step is None else operator.index(step))

    def _generate(self, loop: _Loop) -> Iterator[int]:
        generator = object()
        try:
            while True:
                self._require_open()
                self._end_open_step(loop, generator)
                if self.step >= loop.total or loop.stopped:
                    return
                self._open_step = _OpenStep(loop, generator, loop_site(sys._getframe().f_back))
                self._activity.reset()
                self._handle(StepEvent.BEGIN)
                yield self.step + 1
        except GeneratorExit:
            if self._state in IN_STEP and self._open_step and self._open_step.generator is generator:
                try:
                    self._handle(self._activity.event_for(how_left(sys._getframe().f_back)))
                except BaseException as error:  # Python would drop an error that is raised here.
                    self._deferred_error = error

    def _end_open_step(self, loop: _Loop, generator: object) -> None:
        """Settle the step that was handed out last, now that a generator is asked for another."""
        if self._open_step is None:
            return
        if self._open_step.generator is generator:
            self._handle(StepEvent.END, loop)
        elif self._open_step.loop is loop and self._state is StepState.SUSPENDED:
            self._handle(StepEvent.CONTINUE, loop)
        else:
            self._handle(StepEvent.FAIL)

    def _handle(self, event: StepEvent, loop: _Loop | None = None) -> None:
        """Make one transition. The state changes first, so that it is right even if the action raises."""
        self._state, action = transition(self._state, event)
        match action:
            case StepAction.COMPLETE_REQUESTED:
                self._requested.add(StepRequest.SAVE)
                self._complete_step(loop)
            case StepAction.COMPLETE:
                self._complete_step(loop)
            case StepAction.COMPLETE_AND_SAVE:
                self._count_step()
                self._save(ends_loop=True)
            case StepAction.SAVE:
                self._save()
            case StepAction.DISCARD:
                self._warn_of_discarded_step(event)
            case StepAction.REFUSE_SAVE:
                log.warning("Nothing is saved: step %d was left before its end.", self.step + 1)
            case StepAction.REFUSE_ADVANCE:
                raise CheckpointError("advance() is for loops of your own; steps() already counts this step.")

    def _count_step(self) -> None:
        self._checkpointer.step += 1
        if self._display.progress is not None:
            self._display.progress.advance(self.step)

    def _complete_step(self, loop: _Loop | None) -> None:
        checkpointer, schedule = self._checkpointer, self._schedule
        self._count_step()
        last = loop is not None and self.step == loop.total
        save, stop = StepRequest.SAVE in self._requested, StepRequest.STOP in self._requested
        due = checkpointer.is_rank0 and schedule.time_is_due()
        agreed = checkpointer.end_step(self._app_state, ControlFlags(save=save, stop=stop, due=due))
        if agreed.stop:
            self._requested.discard(StepRequest.STOP)
            if loop is not None:
                loop.stopped = True
        scheduled = agreed.due or schedule.step_is_due(self.step)
        if last or scheduled or agreed.save or agreed.stop or agreed.signal:
            self._save(finished=last or agreed.stop, scheduled=scheduled)
        checkpointer.publish_metrics_if_due()
        if agreed.signal and not last:
            checkpointer.preempt(agreed.signal)
        # A drill kills the run past a checkpoint, and if it can, with one step done that must be redone.
        if not last and (self.step > checkpointer.saved_step or schedule.step_is_due(self.step + 1)):
            checkpointer.pause_for_drill(checkpointer.first_step)

    def _save(self, *, finished: bool = False, scheduled: bool = False, ends_loop: bool = False) -> None:
        checkpointer = self._checkpointer
        self._requested.discard(StepRequest.SAVE)
        if finished:
            self._finished_at = self.step
        # After a loop there is no pass to hide the copy behind, and scripts go on to load or cast their weights.
        overlap = self._overlap and not (finished or ends_loop)
        waited = checkpointer.save(self._app_state, finished=self._finished_at == self.step, overlap=overlap)
        if scheduled and checkpointer.is_rank0:
            self._schedule.warn_if_too_often(self.step, waited, checkpointer.costs.last_save_seconds)
        self._schedule.restart(self.step)

    def _warn_of_discarded_step(self, event: StepEvent) -> None:
        advice = " To end a loop with a save, call run.stop(), or run.save() right before break."
        log.warning(
            "Step %d was left before its end, so the state may be half updated, and is not saved. The last save was "
            "at step %d.%s",
            self.step + 1,
            self._checkpointer.saved_step,
            "" if event is StepEvent.FAIL else advice,
        )

    def _is_open(self) -> bool:
        return self._state not in (StepState.NEW, StepState.CLOSED)

    def _require_open(self) -> None:
        if not self._is_open():
            raise CheckpointError("This Run is not open. Use it inside `with restpoint.Run(...) as run:`.")
        if self._checkpointer.on_background_thread():
            raise CheckpointError("on_commit runs beside training, and may call only run.log() and run.stop().")
        if self._deferred_error is not None:
            error, self._deferred_error = self._deferred_error, None
            raise error

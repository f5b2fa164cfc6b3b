"""Run: the life of a training loop."""

import operator
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, Self

from restpoint._api import Checkpoint, skip_patterns
from restpoint._dist.group import TIMEOUT, ControlFlags, join_group
from restpoint._errors import CheckpointError, Preempted
from restpoint._format.manifest import Summary
from restpoint._log import log
from restpoint._native.retention import Keep, as_keep
from restpoint._native.scan import RunIndex
from restpoint._quantities import bytes_in, seconds_in
from restpoint._run import drilling
from restpoint._run.coordinator import Coordinator
from restpoint._run.metrics import MetricsBuffer, Trackers
from restpoint._run.progress import Progress
from restpoint._run.resume import begin
from restpoint._run.schedule import Schedule
from restpoint._run.signals import SecondInterrupt, Signals
from restpoint._run.steps import Steps, left_in_order
from restpoint._save.saver import Saver
from restpoint._save.single import require_shared
from restpoint._save.writer import SaveResult
from restpoint._state.app_state import AppState
from restpoint._stores import Location, store_at

_GRACE = 2.0


class Run:
    """A training run. Entering claims `location` and resumes; a clean exit saves what is unsaved, and waits.

    state: a dict of all that training changes: modules, optimizers, anything with `state_dict`, plain data.
    every: save every so many steps, or after a duration (a timedelta, or "15m").
    keep: a `Keep`, or how many of the newest to keep. None deletes nothing.
    init, resume_from: while the run is empty, starting weights, or a checkpoint to continue in full.
    skip: entries or tensors that start fresh, once.
    overlap: copy weights and optimizer state behind the next forward and backward pass.
    trackers: TensorBoard writers, or anything with `log(metrics, step=)`.
    on_commit: called with each checkpoint once it is durable, on rank 0's background thread.
    snapshot_memory: the most that a rank may use to hold a save ("4GB"). By default, half of what is free.
    timeout: how long ranks wait for one that gives no sign of life.
    """

    __module__ = "restpoint"

    def __init__(
        self,
        location: Location,
        state: MutableMapping[str, Any],
        *,
        every: int | str | timedelta | None = None,
        keep: Keep | int | None = None,
        init: Checkpoint | Location | None = None,
        resume_from: Checkpoint | Location | None = None,
        skip: Iterable[str] = (),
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
        self._coordinator = Coordinator(store_at(location), as_keep(keep), on_commit)
        self._app_state = AppState(state, rng=True)
        self._schedule = Schedule(every)
        self._trackers = Trackers(trackers)
        self._init, self._resume_from, self._skip = init, resume_from, skip_patterns(skip)
        self._overlap, self._shows_progress, self._catches_signals = overlap, progress, signals
        self._memory = None if snapshot_memory is None else bytes_in("snapshot_memory", snapshot_memory)
        self._timeout = seconds_in("timeout", timeout)
        self._journal = MetricsBuffer()
        self._signals = Signals()
        self._progress: Progress | None = None
        self._chores: list[Future[None]] = []
        self._stack: ExitStack | None = None
        self._entered = False
        self._step = self._first_step = self._saved_step = self._durable_step = 0
        self._resumed_from: Checkpoint | None = None
        self._in_step = self._wants_save = self._wants_stop = self._stopped = False
        self._half_updated = False
        self._may_go_on = self._finished = False
        self._unraised: BaseException | None = None
        self._save_seconds = 0.0

    @property
    def step(self) -> int:
        """Completed optimizer steps."""
        return self._step

    @property
    def resumed_from(self) -> Checkpoint | None:
        return self._resumed_from

    def __enter__(self) -> Self:
        if self._entered:
            raise CheckpointError("A Run can be entered once. Make a new one to go on.")
        self._entered = True
        with ExitStack() as stack:
            self._open(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._stack is not None
        try:
            with self._stack:
                try:
                    if error is None:
                        self._leave_cleanly()
                    elif isinstance(error, SecondInterrupt):
                        self._hurry()
                    else:
                        self._leave_after(error)
                except SecondInterrupt:
                    self._hurry()
                    raise
        finally:
            self._stack = None

    def steps(self, total: int) -> Iterator[int]:
        """Yield the number of each step to do, up to `total`. Saves when due, and after the last."""
        total = operator.index(total)
        self._require_open()
        self._leave_step(in_order=True)
        self._wants_stop = self._stopped = self._may_go_on = False
        self._group.forget_stop()
        if self._step >= total and self._group.is_rank0:
            log.info("Step %d is already reached: the run is at step %d. There is nothing to train.", total, self._step)
        elif self._progress is not None:
            self._progress.aim(total)
        return Steps(partial(self._steps, total), lambda: max(0, total - self._step))

    def advance(self) -> None:
        """For a loop of your own: one more step is complete. Saves when due."""
        self._require_open()
        if self._in_step:
            raise CheckpointError("advance() is for loops of your own; steps() already counts this step.")
        self._end_step(last=False)

    def stop(self) -> None:
        """End `steps()` after the current step, which is saved."""
        self._wants_stop = True

    def save(self) -> None:
        """Save in the background: now, or in the body of `steps()` when that step ends."""
        self._require_open()
        self._raise_failures()
        if self._in_step:
            self._wants_save = True
        elif self._half_updated:
            log.warning("Nothing is saved: step %d was left before its end.", self._step + 1)
        else:
            self._save(finished=False)

    def wait(self) -> None:
        """Block until all that was saved is durable."""
        self._require_open()
        if self._in_step and self._wants_save:
            raise CheckpointError(
                f"The save of step {self._step + 1} starts when that step ends, so wait() would return too early. "
                "Call it in the next step, or after the loop."
            )
        self._pass_on_metrics(flush=True)
        with self._stalling():
            self._saver.wait()
            while self._chores:
                self._chores.pop(0).result()

    def log(self, metrics: Mapping[str, Any] | None = None, /, *, step: int | None = None, **named: Any) -> None:
        """Record numbers or one-element tensors for the step in progress, or else for `run.step`."""
        if self._stack is not None and self._saver.background.is_current():  # From on_commit.
            journal = MetricsBuffer()
            journal.add(self._durable_step if step is None else operator.index(step), {**(metrics or {}), **named})
            self._coordinator.record(journal.take(), 0)
            return
        self._require_open()
        self._raise_failures()
        current = self._step + self._in_step
        number = current if step is None else operator.index(step)
        self._journal.add(number, {**(metrics or {}), **named})
        if number <= self._saved_step:  # Its checkpoint may be ranked by this, and a kill can come at any time.
            self._pass_on_metrics()

    def _open(self, stack: ExitStack) -> None:
        coordinator = self._coordinator
        group = self._group = stack.enter_context(closing(join_group(self._timeout)))
        stack.callback(self._app_state.close)
        self._saver = Saver(group, memory=self._memory)
        self._grace: float | None = None
        stack.callback(lambda: self._saver.close(self._grace))
        self._saver.rehearse(self._app_state, warm=False)
        # The claim goes only once the background thread has stopped writing under it.
        stack.callback(lambda: self._saver.background.submit(coordinator.release))
        channel = group.channel()
        channel.on_rank0(coordinator.acquire_lock)
        require_shared(coordinator.store, group)
        run_index = self._to_resume_among(coordinator.directory.run_index) if coordinator.directory else None
        sources = {"init": self._init, "resume_from": self._resume_from}
        beginning = begin(coordinator.store, run_index, self._app_state.entries(), group, skip=self._skip, **sources)
        channel.on_rank0(lambda: coordinator.begin(beginning, group.size))
        self._step = self._first_step = self._saved_step = self._durable_step = beginning.step
        self._skipped = beginning.skipped
        if beginning.reader is not None:
            self._resumed_from = Checkpoint(beginning.reader)
            if group.is_rank0:
                log.info("Resumed from %s, at step %d.", beginning.reader.location, beginning.step)
        self._saver.rehearse(self._app_state, warm=True)
        if self._shows_progress and group.is_rank0:
            self._progress = stack.enter_context(closing(Progress(self._step)))
        if self._catches_signals:
            self._signals.install()
            stack.callback(self._signals.restore)
        self._schedule.start(self._step)

    def _to_resume_among(self, run_index: RunIndex) -> RunIndex:
        """An integration may leave out the run's own checkpoints, to go back to a named one."""
        return run_index

    def _steps(self, total: int) -> Iterator[int]:
        if self._may_go_on:  # The same steps() is taken up again, as after islice: that step has ended after all.
            self._end_step(last=self._step + 1 == total)
        try:
            while self._step < total and not self._stopped:
                self._in_step = True
                yield self._step + 1
                self._in_step = False
                self._end_step(last=self._step + 1 == total)
        except GeneratorExit:
            try:
                self._leave_step(in_order=left_in_order(sys._getframe().f_back))
            except BaseException as error:  # Python would drop one that is raised here.
                self._unraised = error

    def _leave_step(self, *, in_order: bool) -> None:
        """A step that was left counts as complete only if save() was called in it, and nothing was raised."""
        left, complete = self._in_step, self._wants_save and in_order
        self._in_step = self._wants_save = False
        if left and complete:
            self._count_step()
            self._save(finished=False, ends_loop=True)
        elif left:
            self._half_updated, self._may_go_on = True, in_order
            log.warning(
                "Step %d was left before its end, so the state may be half updated, and is not saved. The last "
                "save was at step %d.%s",
                self._step + 1,
                self._saved_step,
                " To end a loop with a save, call run.stop(), or run.save() before break." if in_order else "",
            )

    def _count_step(self) -> None:
        self._step += 1
        self._half_updated = self._may_go_on = self._finished = False
        if self._progress is not None:
            self._progress.advance(self._step)

    def _end_step(self, *, last: bool) -> None:
        self._count_step()
        failed = self._saver.failed or any(chore.done() and chore.exception() for chore in self._chores)
        due = self._group.is_rank0 and self._schedule.time_is_due()
        granted = self._group.all_reduce_flags(
            ControlFlags(self._wants_save, self._wants_stop, due, self._signals.received, failed)
        )
        if granted.failed:
            self._raise_failures(everywhere=True)
        if self._coordinator.directory is not None:
            self._coordinator.directory.lock.check(confirm=False)
        self._wants_stop &= not granted.stop
        self._stopped = granted.stop
        scheduled = granted.due or self._schedule.step_is_due(self._step)
        if self._step == self._first_step + 1:
            with self._stalling():  # Only now does the optimizer have its state.
                self._saver.rehearse(self._app_state, warm=True)
        if last or scheduled or granted.save or granted.stop or granted.signal:
            self._wants_save = False
            self._save(finished=last or granted.stop, scheduled=scheduled)
        if self._journal.is_due():
            self._pass_on_metrics()
        if granted.signal and not last:
            self._preempt(granted.signal)
        # A drill kills the run past a checkpoint, and if it can, with one step done that must be redone.
        redoes = self._step > self._saved_step or self._schedule.step_is_due(self._step + 1)
        if not last and redoes and drilling.pauses(self._first_step, self._saved_step):
            self.wait()
            drilling.await_kill()

    def _save(self, *, finished: bool, scheduled: bool = False, ends_loop: bool = False) -> None:
        self._finished |= finished
        with self._stalling(), self._saver.channel.propagate_errors():
            start = time.perf_counter()
            self._saver.wait()
            if scheduled and self._group.is_rank0:
                self._schedule.waited(self._step, time.perf_counter() - start, self._save_seconds)
            self._pass_on_metrics()
            summary = Summary(kind="checkpoint", step=self._step, finished=self._finished, skipped=self._skipped)
            # After a loop there is no pass to hide the copy behind, and scripts go on to load or cast their weights.
            overlap = self._overlap and not (finished or ends_loop)
            self._saver.save(
                self._app_state, self._coordinator, summary, partial(self._committed, self._step), overlap=overlap
            )
        self._saved_step, self._half_updated = self._step, False
        self._schedule.saved(self._step)

    def _committed(self, step: int, outcome: SaveResult) -> None:
        self._durable_step, self._save_seconds = step, outcome.seconds
        if self._group.is_rank0:
            self._coordinator.committed(outcome)

    def _pass_on_metrics(self, *, flush: bool = False) -> None:
        rows, step = self._journal.take(), self._step
        if not self._group.is_rank0:
            return
        self._chores = [chore for chore in self._chores if not chore.done() or chore.exception()]
        if rows:
            self._chores.append(self._saver.background.submit(lambda: self._coordinator.record(rows, step)))
        self._trackers.send(rows, flush=flush)
        if self._progress is not None:
            groups = (group for entry in self._app_state.optimizers() for group in entry.optimizer.param_groups)
            rate = next((group["lr"] for group in groups if isinstance(group.get("lr"), float)), None)
            self._progress.show(step, {name: value for row in rows.values() for name, value in row.items()}, rate)

    def _raise_failures(self, *, everywhere: bool = False) -> None:
        """Alone, at any call. With more ranks, only where all of them raise at once, so that none is left waiting."""
        if self._group.size == 1 or everywhere:
            with (channel := self._group.channel()).propagate_errors():
                if self._saver.failed or everywhere:
                    self._saver.wait()
                for chore in [chore for chore in self._chores if chore.done() and chore.exception()]:
                    self._chores.remove(chore)
                    chore.result()
                channel.on_rank0(list)

    def _preempt(self, number: int) -> None:
        self.wait()
        if self._group.is_rank0:
            log.warning("%s: stopping. Step %d is saved.", signal.Signals(number).name, self._durable_step)
        raise Preempted(number, self._durable_step)

    def _leave_cleanly(self) -> None:
        channel = self._saver.channel
        with channel.propagate_errors():
            self._leave_step(in_order=True)
            self.wait()
            if self._step > self._durable_step and not self._half_updated:
                self._save(finished=not self._signals.received)
            self._finish()
        if number := channel.gather_broadcast(self._signals.received, max):
            self._preempt(number)

    def _leave_after(self, error: BaseException) -> None:
        """The save in flight finishes, and no other starts. Its failure must not hide the error that ended the loop."""
        self._in_step = False
        if not isinstance(error, Preempted):
            self._saver.channel.fail(error)
        try:
            self._finish()
        except Exception as second:
            if str(second) != str(error):
                if isinstance(error, SystemExit):
                    raise
                error.add_note(f"While leaving the Run, this failed too: {second}")
                log.warning("While leaving the run: %s", second)

    def _finish(self) -> None:
        try:
            self.wait()
        finally:
            if self._progress is not None:
                self._progress.close()
        if self._group.is_rank0:
            self._saver.background.submit(self._coordinator.finish).result()
            if self._schedule.saves:
                self._schedule.report(self._saver.guard.held_seconds)

    def _hurry(self) -> None:
        self._grace = _GRACE
        self._saver.abandon()

    def _require_open(self) -> None:
        if self._stack is None:
            raise CheckpointError("This Run is not open. Use it inside `with restpoint.Run(...) as run:`.")
        if self._saver.background.is_current():
            raise CheckpointError("on_commit runs beside training, and may call only run.log() and run.stop().")
        if self._unraised is not None:
            error, self._unraised = self._unraised, None
            raise error

    @contextmanager
    def _stalling(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._schedule.stalled += time.perf_counter() - start

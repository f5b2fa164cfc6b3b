"""The Checkpointer, which `Run`, the Trainer and Lightning's plugin each hold."""

import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

from restpoint._api import Checkpoint
from restpoint._dist.group import TIMEOUT, ControlFlags, ProcessGroup
from restpoint._dist.join import join_group
from restpoint._errors import Preempted
from restpoint._format.manifest import Summary
from restpoint._format.run_config import record_of
from restpoint._log import log
from restpoint._native.reader import metrics_as_text
from restpoint._native.retention import Keep, Policy
from restpoint._progress import ProgressCallback, no_progress
from restpoint._run import drilling
from restpoint._run.coordinator import Coordinator
from restpoint._run.costs import SaveCosts
from restpoint._run.display import Display
from restpoint._run.metrics import MetricsBuffer
from restpoint._run.preemption import preemption
from restpoint._run.resume import ResumeOptions, ResumePoint, resume
from restpoint._run.signals import SecondInterrupt, Signals
from restpoint._save.saver import Saver
from restpoint._save.single import require_shared
from restpoint._save.writer import SaveResult
from restpoint._state.app_state import AppState
from restpoint._stores import Location, Store, store_at

_GRACE = 2.0
"""How many seconds the background thread gets to stop after a second Ctrl-C."""


class Checkpointer:
    """Resumes, saves and prunes the checkpoints in one run's folder. It has no loop: its holder says when to save.

    Begin with `resume`, or with `start` if a framework restores the state itself, and end with `close`. Call it on the
    training thread, and on every rank in the same order, unless a method says otherwise.

    keep: the retention rules that apply after each commit.
    on_commit: called with each checkpoint once it is durable, on rank 0's background thread.
    mirror: a second location, to which rank 0 uploads in the background.
    config: the settings that each checkpoint records.
    display: gets the recorded metrics on rank 0.
    """

    def __init__(
        self,
        store: Store,
        *,
        keep: Keep | Policy | None = None,
        on_commit: Callable[[Checkpoint], object] | None = None,
        mirror: Location | None = None,
        config: object = None,
        display: Display | None = None,
    ) -> None:
        self.store = store
        self.step = 0
        """The number of completed steps, which the holder keeps up to date."""
        self.first_step = self.saved_step = self.durable_step = 0
        self.costs = SaveCosts()
        self._config = None if config is None else record_of(config)
        mirror_store = None if mirror is None else store_at(mirror)
        self._coordinator = Coordinator(store, keep, on_commit, mirror_store, self._config)
        self._has_mirror = mirror is not None
        self._display = display
        self._metrics = MetricsBuffer()
        self._signals = Signals()
        self._pending: list[Future[None]] = []
        self._skipped: list[str] = []
        self._resources = ExitStack()
        self._grace: float | None = None
        self._pid = os.getpid()

    @property
    def is_rank0(self) -> bool:
        return self._group.is_rank0

    def resume(
        self,
        app_state: AppState,
        options: ResumeOptions,
        *,
        signals: bool = True,
        staging_memory: int | None = None,
        timeout: float = TIMEOUT,
    ) -> ResumePoint:
        """Join the other ranks, lock the folder, and restore the state from the checkpoint to go on from, if any."""
        with ExitStack() as stack:
            group = stack.enter_context(join_group(timeout))
            saver = Saver(group, memory=staging_memory)
            stack.callback(lambda: saver.close(self._grace))
            saver.validate(app_state)
            self._lock_folder(group, saver, stack)
            coordinator = self._coordinator
            fetcher = None if coordinator.mirror is None else coordinator.mirror.fetcher
            point = resume(self.store, coordinator.directory, fetcher, app_state, group, options)
            saver.channel.on_rank0(lambda: coordinator.begin(point, group.size, options.also_needed))
            self._begin_at(point.step)
            self._skipped = list(options.skip)
            if point.reader is not None and group.is_rank0:
                log.info("Resumed from %s, at step %d.", point.reader.location, point.step)
            saver.prewarm(app_state)
            if signals:
                self._signals.install()
                stack.callback(self._signals.restore)
            self._resources = stack.pop_all()
        return point

    def start(self, saver: Saver, step: int | None, resumed_from: str | None) -> None:
        """Lock the folder and restore nothing, for a framework that loads its checkpoints itself.

        The ranks of the saver's group then save. The saver stays the caller's, so that several folders can
        share one staging buffer. Without a `step`, the framework has yet to load from the folder.
        """
        with ExitStack() as stack:
            self._lock_folder(saver.group, saver, stack)
            saver.channel.on_rank0(lambda: self._coordinator.begin_without_log(step, resumed_from, saver.group.size))
            self._begin_at(step or 0)
            self._resources = stack.pop_all()

    def end_step(self, app_state: AppState, flags: ControlFlags) -> ControlFlags:
        """Agree with the other ranks on what to do now that a step is complete, and raise any background failure.

        The result has what `flags` asked for once all ranks know of it, and the signal that any rank has received.
        """
        failed = self._saver.failed or bool(self._failed_tasks())
        agreed = self._group.all_reduce_flags(flags._replace(signal=self._signals.received, failed=failed))
        if agreed.failed:
            self._raise_failures_on_every_rank()
        self._coordinator.check_lock(confirm=False)
        with self.costs.stalling():
            if self.step == self.first_step + 1:  # Only now does the optimizer have its state.
                self._saver.prewarm(app_state)
            self._saver.pin_ahead()
        return agreed

    def forget_stop(self) -> None:
        """Drop a request to stop that is still on its way between the ranks, because a new loop begins."""
        self._group.forget_stop()

    def save(
        self,
        app_state: AppState,
        *,
        finished: bool = False,
        overlap: bool = False,
        metrics: Mapping[str, float] | None = None,
    ) -> float:
        """Stage the state as the checkpoint of `step`, and write it in the background.

        Returns how many seconds this had to wait for the save before it.
        """
        with self.costs.stalling(), self._saver.channel.propagate_errors():
            start = time.perf_counter()
            self._saver.wait()
            waited = time.perf_counter() - start
            self._publish_metrics()
            summary = Summary(kind="checkpoint", step=self.step, finished=finished, skipped=self._skipped)
            summary.metrics = metrics_as_text(metrics or {})
            if self._coordinator.mirror is not None:
                self._coordinator.mirror.set_saving(True)
            committed = partial(self._committed, self.step)
            self._saver.save(app_state, self._coordinator, summary, committed, overlap=overlap, config=self._config)
        self.saved_step = self.step
        self.costs.saves += 1
        return waited

    def record(self, metrics: Mapping[str, Any], step: int) -> None:
        """Log metrics for a step. Any one rank may call this, and so may `on_commit`."""
        if self.on_background_thread():
            buffer = MetricsBuffer()
            buffer.add(step, metrics)
            self._coordinator.record(buffer.take(), 0)
            return
        self.raise_failures()
        self._metrics.add(step, metrics)
        if step <= self.saved_step:  # Its checkpoint may be ranked by this, and a kill can come at any time.
            self._publish_metrics()

    def publish_metrics_if_due(self) -> None:
        """Write and show the buffered metrics, unless that was done a moment ago."""
        if self._metrics.is_due():
            self._publish_metrics()

    def wait(self) -> None:
        """Block until everything that was saved and recorded is durable, and raise the first failure."""
        self._publish_metrics(flush=True)
        with self.costs.stalling():
            self._saver.wait()
            while self._pending:
                self._pending.pop(0).result()

    def raise_failures(self) -> None:
        """Raise the error of a background save that has failed. With several ranks, `end_step` raises it on all."""
        if self._group.size == 1:
            if self._saver.failed:
                self._saver.wait()
            self._raise_task_failure()

    def preempt(self, number: int) -> None:
        """Wait until what was saved is durable and in any mirror, and raise Preempted for this signal."""
        self.wait()
        if self.is_rank0:
            log.warning("%s: stopping. Step %d is saved.", signal.Signals(number).name, self.durable_step)
        if self._has_mirror:  # The ranks stay, since a launcher ends them all soon after the first has gone.
            self._saver.channel.on_rank0(lambda: self._wait_for_mirror(self._saver.channel.heartbeat, hurried=True))
        raise preemption(number, self.durable_step, self.store)

    def after_save(self, task: Callable[[], None]) -> None:
        """Run a task on the background thread, after the work that is there. It is skipped if an earlier one fails."""
        earlier = list(self._pending)
        self._submit(lambda: None if any(map(Future.exception, earlier)) else task())

    def on_background_thread(self) -> bool:
        return self._saver.background.is_current()

    def confirm_lock(self) -> None:
        """Raise BusyError if another process has taken the folder over. For tasks on the background thread."""
        self._coordinator.check_lock(confirm=True)

    def pointers_changed(self) -> None:
        """Tell any mirror that a pointer file was written or deleted. For tasks on the background thread."""
        if self._coordinator.mirror is not None:
            self._coordinator.mirror.update()

    def prune(self, policy: Policy) -> Sequence[str]:
        """Apply these retention rules now, and return the checkpoints that stay. For tasks on the background thread."""
        return self._coordinator.prune(policy)

    def pause_for_drill(self, first_step: int) -> None:
        """If `restpoint drill` wants to kill this process here, wait for the save in flight and then for the kill."""
        if drilling.kill_is_due(first_step, self.saved_step):
            self.wait()
            drilling.await_kill()

    def close(self, error: BaseException | None = None, *, last_save: Callable[[int], None] | None = None) -> None:
        """Finish the save in flight, and release the folder. `error` is the exception that ended training, if any.

        Without an error, `last_save` may save once more. It is given the signal that any rank has received, or 0, so
        that all ranks decide alike. A signal then ends in Preempted.
        """
        if os.getpid() != self._pid:  # A forked child has none of our threads, and the folder is its parent's.
            return
        with self._resources:
            if error is not None and not isinstance(error, Preempted):
                self._group.fail(error)
            try:
                if error is None:
                    self._close_cleanly(last_save)
                elif isinstance(error, SecondInterrupt):
                    self._hurry()
                else:
                    self._close_after(error)
            except SecondInterrupt:
                self._hurry()
                raise

    def _lock_folder(self, group: ProcessGroup, saver: Saver, stack: ExitStack) -> None:
        self._group, self._saver, self._pid = group, saver, os.getpid()
        stack.callback(self._release_folder)
        saver.channel.on_rank0(lambda: self._coordinator.acquire_lock(saver.channel.heartbeat))
        require_shared(self.store, group)

    def _release_folder(self) -> None:
        """Release the lock from the background thread, so that it goes only once nothing is written under it."""
        released = self._saver.background.submit(lambda: self._coordinator.release(self._grace))
        if self._grace is None:
            released.result()

    def _begin_at(self, step: int) -> None:
        self.step = self.first_step = self.saved_step = self.durable_step = step
        self.costs = SaveCosts()

    def _committed(self, step: int, result: SaveResult) -> None:
        self.durable_step, self.costs.last_save_seconds = step, result.seconds
        if self.is_rank0:
            self._coordinator.committed(result)

    def _submit(self, task: Callable[[], None]) -> None:
        self._pending = [future for future in self._pending if not future.done() or future.exception()]
        self._pending.append(self._saver.background.submit(task))

    def _publish_metrics(self, *, flush: bool = False) -> None:
        if not self.is_rank0:  # Reading the values would wait for the device, and only rank 0 uses them.
            self._metrics.discard()
            return
        rows, step = self._metrics.take(), self.step
        if rows:
            self._submit(lambda: self._coordinator.record(rows, step))
        if self._display is not None:
            self._display.show(rows, step, flush=flush)

    def _failed_tasks(self) -> list[Future[None]]:
        return [future for future in self._pending if future.done() and future.exception()]

    def _raise_task_failure(self) -> None:
        for future in self._failed_tasks():
            self._pending.remove(future)
            future.result()

    def _raise_failures_on_every_rank(self) -> None:
        def raise_own() -> None:
            self._saver.wait()
            self._raise_task_failure()

        self._group.channel().on_every_rank(raise_own)

    def _close_cleanly(self, last_save: Callable[[int], None] | None) -> None:
        channel = self._saver.channel
        with channel.propagate_errors():
            self.wait()
            if last_save is not None:
                last_save(channel.gather_broadcast(self._signals.received, max))
            self._finish()
            self._wait_for_mirror(channel.heartbeat, hurried=False)
        if number := channel.gather_broadcast(self._signals.received, max):
            self.preempt(number)

    def _close_after(self, error: BaseException) -> None:
        """Let the save in flight finish, and start no other. Its failure must not hide the error that came first."""
        try:
            try:
                self._finish()
            finally:  # Even if this save has failed, the one before it may still be on its way.
                if not isinstance(sys.exc_info()[1], SecondInterrupt):
                    self._wait_for_mirror(no_progress, hurried=True)
        except Exception as second:
            if second.args != error.args:
                if isinstance(error, SystemExit):
                    raise
                # This is `add_note`, which Python 3.10 lacks.
                vars(error).setdefault("__notes__", []).append(f"While leaving the Run, this failed too: {second}")
                log.warning("While leaving the run: %s", second)

    def _finish(self) -> None:
        try:
            self.wait()
        finally:
            if self._display is not None:
                self._display.close()
        if self.is_rank0:
            self._saver.background.submit(self._coordinator.finish).result()
            if self._coordinator.logs_metrics:
                self.costs.report(self._saver.guard.held_seconds)

    def _wait_for_mirror(self, heartbeat: ProgressCallback, *, hurried: bool) -> None:
        if (mirror := self._coordinator.mirror) is not None:
            try:
                mirror.wait(heartbeat, hurried=hurried)
            except KeyboardInterrupt:
                self._grace = _GRACE
                raise
            finally:
                self._saver.background.submit(self._coordinator.after_uploads).result()

    def _hurry(self) -> None:
        self._grace = _GRACE
        self._saver.abandon()
        if self._display is not None:
            self._display.close()

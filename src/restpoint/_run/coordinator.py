"""What rank 0 does to the run's folder for all ranks: it locks, names, scores and prunes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext

from restpoint._adapters.effect import EffectMonitor
from restpoint._api import Checkpoint
from restpoint._errors import CheckpointError
from restpoint._format.manifest import Summary
from restpoint._format.reader import Reader
from restpoint._format.run_config import RunConfig, changes_between
from restpoint._log import listed, log
from restpoint._mirror.mirror import Mirror
from restpoint._mirror.pairing import refuse_overlap
from restpoint._native.attempts import AttemptRecord, newest_first
from restpoint._native.directory import RunDirectory
from restpoint._native.metrics import MetricsFile, Rows
from restpoint._native.reader import metrics_as_text
from restpoint._native.retention import Keep, Policy, ReasonKind, RetentionDecision, metrics_needed
from restpoint._native.scores import ScoreNotice
from restpoint._native.transaction import FolderTransaction
from restpoint._progress import ProgressCallback
from restpoint._run import drilling
from restpoint._run.resume import ResumePoint
from restpoint._save.origin import training_code
from restpoint._save.writer import SaveResult
from restpoint._stores import Store

_WAITING = (ReasonKind.HELD, ReasonKind.UNSCORED)


class Coordinator:
    """Holds the run's folder on rank 0. Once it has begun, only the background thread uses it.

    It is also the target of the run's saves, which the other ranks need for its `store` alone.
    """

    def __init__(
        self,
        store: Store,
        keep: Keep | Policy | None,
        on_commit: Callable[[Checkpoint], object] | None,
        mirror: Store | None,
        config: RunConfig | None = None,
    ) -> None:
        self._config = config
        self.store = store
        self.directory: RunDirectory | None = None
        """The locked folder, or None on the other ranks."""
        self.mirror: Mirror | None = None
        """The locked mirror, or None on the other ranks and without one."""
        if mirror is not None:
            refuse_overlap(store, mirror)
        # A drill's passes must neither resume from the real mirror nor write to it.
        self._mirror_store = None if drilling.keeps_everything() else mirror
        self._keep = None if drilling.keeps_everything() else keep
        self._on_commit = on_commit
        self._effects = EffectMonitor()
        self._metrics_file: MetricsFile | None = None
        self._unwritten: Rows = {}
        self._latest: Rows = {}
        """The metrics of the steps that may yet be saved."""
        self._logged: set[str] = set()
        self._reported_missing: set[str] = set()
        self._commits = 0
        self._too_many_waiting = 4
        self._put_off: Keep | Policy | None = None
        """The rules of the last pruning, if it had to spare a checkpoint that was being uploaded."""

    @property
    def logs_metrics(self) -> bool:
        """Whether this run keeps a metrics file."""
        return self._metrics_file is not None

    @property
    def _locked(self) -> RunDirectory:
        assert self.directory is not None
        return self.directory

    def acquire_lock(self, heartbeat: ProgressCallback) -> None:
        """Lock the folder and any mirror. `heartbeat` tells the other ranks that a long transfer is making progress."""
        self.directory = RunDirectory(self.store)
        if self._mirror_store is not None:
            self.mirror = Mirror(self._mirror_store, self.directory, heartbeat)

    def check_lock(self, *, confirm: bool) -> None:
        """Raise BusyError if another process has taken the folder. Without `confirm`, the storage is not asked."""
        if self.directory is not None:
            self.directory.lock.check(confirm=confirm)
        if self.mirror is not None and not confirm:  # A save in flight is not failed for the mirror's sake.
            self.mirror.check()

    def begin(self, point: ResumePoint, ranks: int, also_needed: Callable[[Reader], Iterable[int]]) -> None:
        """Record this attempt and the damage that its resume found, and open the metrics file at its step."""
        directory, reader = self._locked, point.reader
        managed = {found.name for found in directory.run_index.managed}
        for name, cause in point.damage.items():
            if name in managed or name in directory.run_index.unreadable:
                directory.record_damage(name, cause)
        if reader is not None and reader.damage and reader.name in managed:
            directory.record_damage(reader.name, None)
        self._fetch_the_rest(reader, also_needed)
        attempt = directory.next_attempt(point.step, reader.store.split()[1] if reader else None, self._keep, ranks)
        attempt.settings = point.settings
        self._record_attempt(attempt, reader)
        if reader is not None and reader.summary is not None and reader.summary.diverged:
            where = "its optimizer's state" if reader.summary.finite else "its weights"
            log.warning("%s has NaN or Inf in %s. %s", reader.name, where, self._way_back())
        # A run that starts afresh redoes step 0 too.
        redone_after = point.step if reader else -1
        self._metrics_file = MetricsFile(self.store, directory.generation, redone_after)
        if self.mirror is not None:
            if reader is not None:
                self.mirror.fetcher.fetch_metrics(reader, self._metrics_file)
            self.mirror.start(self._keep, redone_after)
        self._latest = {point.step: dict(reader.metrics)} if reader else {}
        self._logged.update(name for found in directory.run_index.managed for name in found.metrics)
        training_code()  # This caches the commit as it is now, before the user goes on editing.

    def begin_without_log(self, step: int | None, resumed_from: str | None, ranks: int) -> None:
        """Record this attempt, and leave any metrics file alone: in a framework's folder it may be the user's.

        Without a `step`, the framework has yet to load, and gets what the mirror has first.
        """
        if self.mirror is not None and self.mirror.fetcher.fetch_named() and step is not None:
            raise CheckpointError(
                f"The mirror {self.mirror.store.location} had a newer checkpoint than {self.store.location}, and this "
                "process has not resumed from it, so nothing was saved. It has been fetched: start again."
            )
        if step is None:
            step = next((reader.step or 0 for reader in reversed(self._locked.run_index.managed)), 0)
        self._record_attempt(self._locked.next_attempt(step, resumed_from, self._keep, ranks))
        if self.mirror is not None:
            self.mirror.start(self._keep, None)

    def reserve(self, summary: Summary, files: list[str]) -> FolderTransaction:
        """Name and mark the folder of a new checkpoint, and add its step's metrics to its summary."""
        summary.metrics = metrics_as_text(self._latest.get(summary.step or 0, {})) | summary.metrics
        return self._locked.reserve(summary, files)

    def confirm(self) -> None:
        """Make the metrics so far durable before a commit, and raise if the lock is lost."""
        self._write_metrics(durable=True)
        self._locked.confirm()

    def record(self, rows: Rows, now: int) -> None:
        """Keep these metrics, and add them to the checkpoints that their steps already have."""
        self._latest = {step: row for step, row in self._latest.items() if step >= now}
        for step, row in rows.items():
            self._unwritten.setdefault(step, {}).update(row)
            self._logged.update(row)
            if step >= now:
                self._latest.setdefault(step, {}).update(row)
        scored = [step for step in rows if self._locked.has_checkpoint_at(step)]
        for step in scored:
            self._locked.score(step, rows[step])
        if scored and self._commits and any(name in rows[step] for step in scored for name in self._ranked_by()):
            self._apply_retention()
        if self.store.appendable:
            self._write_metrics(durable=False)
        if scored and self.mirror is not None:
            self.mirror.update()

    def committed(self, result: SaveResult) -> None:
        """Take note of a checkpoint that has become durable: warn of what is wrong with it, announce it, and prune."""
        reader = self._locked.add(result.name)
        self._commits += 1
        self._take_scores()
        if self.mirror is not None:
            self.mirror.set_saving(False)
            self.mirror.update()
        if result.not_finite:
            log.warning("%s has NaN or Inf in %s. %s", reader.name, listed(result.not_finite), self._way_back())
        self._effects.after_commit(reader)
        if self._on_commit is not None:
            self._on_commit(Checkpoint(reader))
        self._apply_retention()
        if self._commits > 1:
            self._warn_of_missing_metrics()

    def prune(self, keep: Keep | Policy) -> list[str]:
        """Apply these retention rules, and return the names of the run's checkpoints that are left."""
        if not drilling.keeps_everything():
            self._prune(keep)
        return [reader.name for reader in self._locked.run_index.managed]

    def finish(self) -> None:
        """Take up the last scores from other processes, and leave the metrics file durable and tidy."""
        if self._take_scores() and self._commits:
            self._apply_retention()
        if self._metrics_file is not None:
            self.confirm()
            self._metrics_file.close()
        if self._commits:
            self._warn_of_missing_metrics()

    def after_uploads(self) -> None:
        """Do what had to wait for the mirror."""
        if self.mirror is not None:
            self.mirror.record_damage()
        if self._put_off is not None:
            self._prune(self._put_off)

    def release(self, grace: float | None) -> None:
        """Release the locks. With `grace`, a request to the mirror that hangs is not waited for any longer."""
        try:
            if self.mirror is not None:
                self.mirror.close(grace)
        finally:
            if self.directory is not None:
                self.directory.close()

    def _ranked_by(self) -> list[str]:
        return metrics_needed(self._keep) if isinstance(self._keep, Keep) else []

    def _apply_retention(self) -> None:
        if self._keep is not None:
            self._prune(self._keep)

    def _prune(self, keep: Keep | Policy) -> None:
        with nullcontext(()) if self.mirror is None else self.mirror.pruning() as held:
            self._warn_of_waiting(self._locked.prune(keep, held, brief=True))
            self._put_off = keep if held else None

    def _take_scores(self) -> bool:
        def adopt(notice: ScoreNotice) -> None:
            if self._locked.is_superseded(notice.checkpoint):
                return
            self._unwritten.setdefault(notice.step, {}).update(notice.values())
            self._logged.update(notice.metrics)
            self._write_metrics(durable=True)

        if (scored := self._locked.take_scores(adopt)) and self.mirror is not None:
            self.mirror.update()
        return scored

    def _warn_of_waiting(self, decisions: Sequence[RetentionDecision]) -> None:
        """Warn, each time that their number doubles, of checkpoints that stay only because an evaluator is behind."""
        waiting = [each for each in decisions if each.reasons and all(why.kind in _WAITING for why in each.reasons)]
        if len(waiting) >= self._too_many_waiting:
            self._too_many_waiting = 2 * len(waiting)
            log.warning(
                "%d checkpoints are kept only because they wait to be evaluated, and they take up space: %s. The "
                "oldest is kept for this reason: %s.",
                len(waiting),
                listed(each.name for each in waiting),
                "; ".join(waiting[0].reasons),
            )

    def _fetch_the_rest(self, resumed: Reader | None, also_needed: Callable[[Reader], Iterable[int]]) -> None:
        """Download the best checkpoints and their scores from any mirror."""
        if self.mirror is None:
            return
        fetcher = self.mirror.fetcher
        fetcher.fetch_scores()
        if isinstance(self._keep, Keep):
            fetcher.fetch_best(self._keep)
        for step in () if resumed is None else also_needed(resumed):
            fetcher.fetch_step(step)

    def _record_attempt(self, attempt: AttemptRecord, resumed: Reader | None = None) -> None:
        attempt.config = self._config
        if self._config is not None:
            last = next(newest_first(self.store), None)
            earlier = last.config if last else resumed.config if resumed and resumed.summary else None
            if earlier is not None and (changes := [*changes_between(earlier, self._config)]):
                log.info("The config differs from the last start's: %s.", listed(changes, 30))
        if self.mirror is not None:
            self.mirror.begin(attempt)
        self._locked.begin(attempt)

    def _way_back(self) -> str:
        """Say which checkpoint a run that has diverged can go back to."""
        usable = [reader for reader in self._locked.run_index.managed if not (reader.stripped or reader.damage)]
        if sound := [reader.name for reader in usable if not reader.summary.diverged]:
            return f"{sound[-1]} is the last with finite weights and optimizer state, and stays."
        finite = [reader.name for reader in usable if reader.summary.finite]
        return f"{finite[-1]} is the last with finite weights, and stays." if finite else "No earlier one is finite."

    def _write_metrics(self, *, durable: bool) -> None:
        if self._metrics_file is not None:
            if self._unwritten:
                self.check_lock(confirm=True)
            self._metrics_file.write(self._unwritten, durable=durable)
            if self.mirror is not None:
                self.mirror.add_metrics(self._unwritten)
        self._unwritten = {}

    def _warn_of_missing_metrics(self) -> None:
        if self._locked.protections.has_followers:  # They may yet log the metric.
            return
        for metric in set(self._ranked_by()) - self._reported_missing:
            if not any(metric in reader.metrics for reader in self._locked.run_index.managed):
                self._reported_missing.add(metric)
                log.warning(
                    "Keep ranks by %r, but no checkpoint's step has it yet, so all are kept. Logged so far: %s.",
                    metric,
                    listed(sorted(self._logged), 20) or "none",
                )

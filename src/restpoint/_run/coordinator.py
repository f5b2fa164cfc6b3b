"""What rank 0 does to the run's folder for all ranks: it locks, names, scores and prunes."""

from collections.abc import Callable

from restpoint._adapters.effect import EffectMonitor
from restpoint._api import Checkpoint
from restpoint._format.manifest import Summary
from restpoint._log import listed, log
from restpoint._native.directory import RunDirectory
from restpoint._native.metrics import MetricsFile, Rows
from restpoint._native.reader import metrics_as_text
from restpoint._native.retention import Keep, Policy, metrics_needed
from restpoint._native.scan import RunIndex
from restpoint._native.transaction import FolderTransaction
from restpoint._run import drilling
from restpoint._run.resume import ResumePoint
from restpoint._save.origin import training_code
from restpoint._save.writer import SaveResult
from restpoint._stores import Store


class Coordinator:
    """Holds the run's folder on rank 0. Once it has begun, only the background thread uses it.

    It is also the target of the run's saves, which the other ranks need for its `store` alone.
    """

    def __init__(
        self, store: Store, keep: Keep | Policy | None, on_commit: Callable[[Checkpoint], object] | None
    ) -> None:
        self.store = store
        self._directory: RunDirectory | None = None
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

    @property
    def run_index(self) -> RunIndex | None:
        """What lies in the folder, or None on the other ranks."""
        return None if self._directory is None else self._directory.run_index

    @property
    def logs_metrics(self) -> bool:
        """Whether this run keeps a metrics file."""
        return self._metrics_file is not None

    @property
    def _locked(self) -> RunDirectory:
        assert self._directory is not None
        return self._directory

    def acquire_lock(self) -> None:
        self._directory = RunDirectory(self.store)

    def check_lock(self, *, confirm: bool) -> None:
        """Raise BusyError if another process has taken the folder. Without `confirm`, the storage is not asked."""
        if self._directory is not None:
            self._directory.lock.check(confirm=confirm)

    def begin(self, point: ResumePoint, ranks: int) -> None:
        """Record this attempt and the damage that its resume found, and open the metrics file at its step."""
        directory, reader = self._locked, point.reader
        managed = {found.name for found in directory.run_index.managed}
        for name, cause in point.damage.items():
            if name in managed or name in directory.run_index.unreadable:
                directory.record_damage(name, cause)
        if reader is not None and reader.damage and reader.name in managed:
            directory.record_damage(reader.name, None)
        directory.begin(point.step, reader.store.split()[1] if reader else None, self._keep, ranks)
        # A run that starts afresh redoes step 0 too.
        self._metrics_file = MetricsFile(self.store, directory.generation, point.step if reader else -1)
        self._latest = {point.step: dict(reader.metrics)} if reader else {}
        self._logged.update(name for found in directory.run_index.managed for name in found.metrics)
        training_code()  # This caches the commit as it is now, before the user goes on editing.

    def begin_without_log(self, step: int, resumed_from: str | None) -> None:
        """Record this attempt, and leave any metrics file alone: in a framework's folder it may be the user's."""
        self._locked.begin(step, resumed_from, self._keep, 1)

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

    def committed(self, result: SaveResult) -> None:
        """Take note of a checkpoint that has become durable: warn of what is wrong with it, announce it, and prune."""
        reader = self._locked.add(result.name)
        self._commits += 1
        if result.not_finite:
            log.warning("%s has NaN or Inf in %s. %s", reader.name, listed(result.not_finite), self._last_finite())
        self._effects.after_commit(reader)
        if self._on_commit is not None:
            self._on_commit(Checkpoint(reader))
        self._apply_retention()
        if self._commits > 1:
            self._warn_of_missing_metrics()

    def prune(self, keep: Keep | Policy) -> list[str]:
        """Apply these retention rules, and return the names of the run's checkpoints that are left."""
        if not drilling.keeps_everything():
            self._locked.prune(keep)
        return [reader.name for reader in self._locked.run_index.managed]

    def finish(self) -> None:
        """Leave the metrics file durable and tidy."""
        if self._metrics_file is not None:
            self.confirm()
            self._metrics_file.close()
        if self._commits:
            self._warn_of_missing_metrics()

    def release(self) -> None:
        if self._directory is not None:
            self._directory.close()

    def _ranked_by(self) -> list[str]:
        return metrics_needed(self._keep) if isinstance(self._keep, Keep) else []

    def _apply_retention(self) -> None:
        if self._keep is not None:
            self._locked.prune(self._keep)

    def _last_finite(self) -> str:
        usable = (reader for reader in self._locked.run_index.managed if not (reader.stripped or reader.damage))
        finite = [reader.name for reader in usable if reader.summary.finite]
        return f"{finite[-1]} is the last with finite weights, and stays." if finite else "No earlier one is finite."

    def _write_metrics(self, *, durable: bool) -> None:
        if self._metrics_file is not None:
            if self._unwritten:
                self.check_lock(confirm=durable)
            self._metrics_file.write(self._unwritten, durable=durable)
        self._unwritten = {}

    def _warn_of_missing_metrics(self) -> None:
        for metric in set(self._ranked_by()) - self._reported_missing:
            if not any(metric in reader.metrics for reader in self._locked.run_index.managed):
                self._reported_missing.add(metric)
                log.warning(
                    "Keep ranks by %r, but no checkpoint's step has it yet, so all are kept. Logged so far: %s.",
                    metric,
                    listed(sorted(self._logged), 20) or "none",
                )

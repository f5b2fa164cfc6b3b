"""Rank 0's duties to the run's folder. After `begin`, they are all done on the background thread."""

from collections.abc import Callable

from restpoint._adapters.effect import warn_if_no_effect
from restpoint._api import Checkpoint
from restpoint._format.manifest import Summary
from restpoint._log import listed, log
from restpoint._native.directory import RunDirectory
from restpoint._native.metrics import MetricsFile, Rows
from restpoint._native.reader import NativeReader, metrics_as_text
from restpoint._native.retention import Keep, Policy, metrics_needed
from restpoint._native.transaction import FolderTransaction
from restpoint._run import drilling
from restpoint._run.resume import ResumePoint
from restpoint._save.origin import training_code
from restpoint._save.writer import SaveResult
from restpoint._stores import Store

_WHOLE_MODELS = ("module", "transformers", "diffusers", "")


class Coordinator:
    """It is also the Destination of the run's saves, which the other ranks need for its `store` alone."""

    def __init__(
        self, store: Store, keep: Keep | Policy | None, on_commit: Callable[[Checkpoint], object] | None
    ) -> None:
        self.store = store
        self.directory: RunDirectory | None = None
        self._keep = None if drilling.keeps_everything() else keep
        self._on_commit = on_commit
        self._metrics: MetricsFile | None = None
        self._unwritten: Rows = {}
        self._latest: Rows = {}
        self._seen: set[str] = set()
        self._missing_said: set[str] = set()
        self._commits = 0
        self._judges_effect = True

    @property
    def _claimed(self) -> RunDirectory:
        assert self.directory is not None
        return self.directory

    def acquire_lock(self) -> None:
        self.directory = RunDirectory(self.store)

    def begin(self, beginning: ResumePoint, ranks: int) -> None:
        directory, reader = self._claimed, beginning.reader
        for name, cause in beginning.damage.items():
            if name in directory.run_index.unreadable or any(own.name == name for own in directory.run_index.own):
                directory.record_damage(name, cause)
        if (
            isinstance(reader, NativeReader)
            and reader.damage
            and any(own.name == reader.name for own in directory.run_index.own)
        ):
            directory.record_damage(reader.name, None)
        directory.begin(beginning.step, reader.store.split()[1] if reader else None, self._keep, ranks)
        # A run that starts afresh redoes step 0 too.
        self._metrics = MetricsFile(self.store, directory.generation, beginning.step if reader else -1)
        self._latest = {beginning.step: dict(reader.metrics)} if reader else {}
        self._seen.update(name for own in directory.run_index.own for name in own.metrics)
        training_code()  # As it is now, not after the user has gone on editing.

    def reserve(self, summary: Summary, files: list[str]) -> FolderTransaction:
        summary.metrics = metrics_as_text(self._latest.get(summary.step or 0, {}))
        return self._claimed.reserve(summary, files)

    def confirm(self) -> None:
        self._write_metrics(durable=True)
        self._claimed.confirm()

    def record(self, rows: Rows, now: int) -> None:
        """Keep these metrics, and add them to the checkpoints that their steps already have."""
        self._latest = {step: row for step, row in self._latest.items() if step >= now}
        for step, row in rows.items():
            self._unwritten.setdefault(step, {}).update(row)
            self._seen.update(row)
            if step >= now:  # It may yet be saved.
                self._latest.setdefault(step, {}).update(row)
        scored = [step for step in rows if self._claimed.has_checkpoint_at(step)]
        for step in scored:
            self._claimed.score(step, rows[step])
        if scored and self._commits and any(name in rows[step] for step in scored for name in self._needed()):
            self._prune()
        if self.store.appendable:
            self._write_metrics(durable=False)

    def committed(self, outcome: SaveResult) -> None:
        reader = self._claimed.add(outcome.name)
        self._commits += 1
        if outcome.not_finite:
            finite = [
                own.name
                for own in self._claimed.run_index.own
                if own.summary.finite and not (own.stripped or own.damage)
            ]
            way_back = (
                f"{finite[-1]} is the last with finite weights, and stays." if finite else "No earlier one is finite."
            )
            log.warning("%s has NaN or Inf in %s. %s", reader.name, listed(outcome.not_finite), way_back)
        if self._judges_effect and reader.step:
            adapters = any(entry.layout not in _WHOLE_MODELS for entry in reader.manifest.contents.entries)
            self._judges_effect = adapters and not warn_if_no_effect(reader)
        if self._on_commit is not None:
            self._on_commit(Checkpoint(reader))
        self._prune()
        if self._commits > 1:
            self._warn_of_missing_metrics()

    def finish(self) -> None:
        if self._metrics is not None:
            self._write_metrics(durable=True)
            self._claimed.confirm()
            self._metrics.close()
        if self._commits:
            self._warn_of_missing_metrics()

    def release(self) -> None:
        if self.directory is not None:
            self.directory.close()

    def _needed(self) -> list[str]:
        return metrics_needed(self._keep) if isinstance(self._keep, Keep) else []

    def _prune(self) -> None:
        if self._keep is not None:
            self._claimed.prune(self._keep)

    def _write_metrics(self, *, durable: bool) -> None:
        assert self._metrics is not None
        if self._unwritten:
            self._claimed.lock.check(confirm=durable)
        self._metrics.write(self._unwritten, durable=durable)
        self._unwritten = {}

    def _warn_of_missing_metrics(self) -> None:
        for metric in set(self._needed()) - self._missing_said:
            if not any(metric in own.metrics for own in self._claimed.run_index.own):
                self._missing_said.add(metric)
                log.warning(
                    "Keep ranks by %r, but no checkpoint's step has it yet, so all are kept. Logged so far: %s.",
                    metric,
                    listed(sorted(self._seen), 20) or "none",
                )

"""Prunes a run from outside its training process, and reports what was done."""

from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass

import msgspec

from restpoint._errors import DamagedError, NotFoundError
from restpoint._format.integrity import Depth
from restpoint._format.spans import load_spans, whole_file
from restpoint._log import listed, log
from restpoint._native.directory import RunDirectory, obstacle_to_pruning
from restpoint._native.locks import preferring_busy
from restpoint._native.protection import Protections
from restpoint._native.reader import NativeReader
from restpoint._native.retention import (
    Keep,
    ReasonKind,
    RetentionAction,
    RetentionDecision,
    judge,
    kept_because,
    metrics_needed,
    spare,
)
from restpoint._native.scan import RunIndex, candidate, scan_run
from restpoint._progress import ProgressCallback, no_progress
from restpoint._stores import Store


@dataclass(frozen=True)
class PruneResult:
    """What pruning did, or would do in a dry run. The fields are the keys of `prune --json`."""

    location: str
    dry_run: bool
    freed_bytes: int
    checkpoints: list[RetentionDecision]
    """The folders that the run does not manage, by name, and then its own checkpoints, oldest first."""

    def count(self, action: RetentionAction) -> int:
        """Count the checkpoints to which this was done."""
        return sum(decision.action == action for decision in self.checkpoints)


def prune(
    store: Store, keep: Keep, *, dry_run: bool = False, on_progress: ProgressCallback = no_progress
) -> PruneResult:
    """Delete and strip the checkpoints that the rules do not keep, once the one to resume from is proven intact."""
    run_index = scan_run(store)
    if not run_index.has_checkpoints:
        with nullcontext() if dry_run else preferring_busy(store):
            raise NotFoundError(f"{store.location} holds no checkpoint that restpoint wrote.")
    _warn_of_unknown_metrics(keep, run_index.managed)
    if dry_run or not run_index.managed:
        sizes = _sizes(run_index.managed)
        left_over = _unfinished_bytes(run_index) if run_index.managed else 0
        decisions = _predict(run_index, keep, on_progress)
    else:
        with closing(RunDirectory(store)) as directory:
            run_index = directory.run_index
            sizes = _sizes(run_index.managed)
            left_over = _unfinished_bytes(run_index)
            directory.sweep()  # The save that filled a disk is often the largest thing on it.
            for name, cause in _find_damage(run_index.managed, keep, on_progress).items():
                directory.record_damage(name, cause)
            decisions = directory.prune(keep)
    freed = left_over + sum(sizes.get((decision.name, decision.action), 0) for decision in decisions)
    return PruneResult(store.location, dry_run, freed, [*_unmanaged(run_index), *decisions])


def _predict(run_index: RunIndex, keep: Keep, on_progress: ProgressCallback) -> list[RetentionDecision]:
    """Make the decisions that pruning would carry out, and change nothing."""
    readers = run_index.managed
    damage = _find_damage(readers, keep, on_progress)
    candidates = [
        msgspec.structs.replace(candidate(reader), damaged=bool(reader.damage) or reader.name in damage)
        for reader in readers
    ]
    decisions = spare(
        judge(keep, candidates), Protections(run_index.store, may_delete=False).refresh().by_name(readers)
    )
    return [
        decision
        if decision.action == RetentionAction.KEEP
        else obstacle_to_pruning(run_index.store, reader) or decision
        for reader, decision in zip(readers, decisions, strict=True)
    ]


def _find_damage(readers: Sequence[NativeReader], keep: Keep, on_progress: ProgressCallback) -> dict[str, str]:
    """Read every byte of the checkpoint that the run would resume from, before others are deleted in its favour."""
    damage: dict[str, str] = {}
    if all(decision.action == RetentionAction.KEEP for decision in judge(keep, [*map(candidate, readers)])):
        return damage
    for reader in reversed(readers):
        if reader.damage is None and not reader.stripped:
            try:
                reader.integrity(Depth.FILES)
                spans = (span for blob in reader.files.values() for span in whole_file(blob))
                load_spans(spans, on_progress=on_progress)
            except DamagedError as error:
                log.warning("%s", error)
                damage[reader.name] = str(error)
            else:
                if not reader.summary.diverged:
                    break
    return damage


def _sizes(readers: Sequence[NativeReader]) -> dict[tuple[str, RetentionAction], int]:
    """Count the bytes that deleting or stripping each checkpoint frees."""
    sizes = {}
    for reader in readers:
        with suppress(DamagedError):  # Pruning keeps it, and says why.
            present = [file for file in reader.manifest.contents.files if file.name in reader.files]
            sizes[reader.name, RetentionAction.DELETE] = sum(file.size for file in present)
            sizes[reader.name, RetentionAction.STRIP] = sum(file.size for file in present if file.state)
    return sizes


def _unfinished_bytes(run_index: RunIndex) -> int:
    """Count the bytes that unfinished saves and deletes have left."""
    walks = ((run_index.store.walk(name), marker) for name, marker in run_index.unfinished.items())
    return sum(sizes.get(key, 0) for sizes, marker in walks for key in marker.files)


def _unmanaged(run_index: RunIndex) -> list[RetentionDecision]:
    """Say why each folder that looks like a checkpoint, but is not the run's own, is left alone."""
    unknown = [name for name in run_index.unknown_dirs if name.startswith("checkpoint-")]
    reasons = {r.name: (ReasonKind.USER_OWNED, "yours: renamed, or copied in") for r in run_index.user_owned}
    unread = {**run_index.unreadable, **run_index.unreachable}
    reasons |= {name: (ReasonKind.UNREADABLE, f"cannot be read: {why}") for name, why in unread.items()}
    reasons |= dict.fromkeys(unknown, (ReasonKind.UNKNOWN_FOLDER, "restpoint did not write it"))
    return [kept_because(name, *reasons[name]) for name in sorted(reasons)]


def _warn_of_unknown_metrics(keep: Keep, readers: Sequence[NativeReader]) -> None:
    seen = sorted({name for reader in readers for name in reader.metrics})
    for metric in metrics_needed(keep):
        if readers and metric not in seen:
            log.warning("No checkpoint has %r, so all are kept. They have: %s.", metric, listed(seen, 20) or "none")

"""Copies a checkpoint or a run between stores. The source is only read, and nothing committed is overwritten."""

from dataclasses import dataclass, replace

from restpoint._enums import StrEnum
from restpoint._errors import (
    BusyError,
    CheckpointError,
    DamagedError,
    GoneError,
    NotFoundError,
    StorageError,
    UsageError,
)
from restpoint._foreign.locate import Step, find, moving_on
from restpoint._format.reader import Reader
from restpoint._log import log, option
from restpoint._native.folders import occupancy_of
from restpoint._native.locks import FolderLock, lock_folder, refuse_if_busy
from restpoint._native.metrics import METRICS
from restpoint._native.scan import RunIndex, step_in_name
from restpoint._ops.copy.checkpoint import CheckpointCopy
from restpoint._ops.copy.records import copy_records, read_records, refuse_other_run
from restpoint._progress import ProgressCallback, ProgressFactory, no_bar
from restpoint._stores import Location, Store, store_at

_LABEL = "copying and checking"
_PASSES = 2
"""For progress, each byte counts once as it is copied, and once as it is read back."""


class CopyStatus(StrEnum):
    """How the copy of one checkpoint ended. The values are those of `copy --json`."""

    COPIED = "copied"
    ALREADY_THERE = "already there"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True)
class CopyOutcome:
    """What happened to one checkpoint."""

    name: str
    result: CopyStatus
    bytes: int = 0
    """How many were written this time."""
    detail: str = ""
    """Why it was skipped, or failed."""


@dataclass(frozen=True)
class CopyResult:
    """What a copy did. The fields are the keys of `copy --json`."""

    source: str
    destination: str
    checkpoints: list[CopyOutcome]
    left_behind: list[str]
    """What lies in the source and belongs to no checkpoint."""


def copy(
    source: Location,
    destination: Location,
    *,
    step: Step = None,
    weights_only: bool = False,
    progress: ProgressFactory = no_bar,
) -> CopyResult:
    """Copy a checkpoint or a run, checking every byte as it is read and again after it is written.

    In a run, a checkpoint that cannot be copied is reported as failed, and the others are still copied.
    """
    target = store_at(destination)
    passes: list[CopyResult] = []

    def attempt() -> CopyResult:
        found = find(source)
        if step is None and found.run_index:
            result = _copy_run(found.run_index, target, weights_only, progress)
            passes.append(_added_to(passes[-1], result) if passes else result)
            if found.checkpoints and result.checkpoints[0].result is CopyStatus.SKIPPED:
                found.checkpoints[-1].require_present()
            return passes[-1]
        if step is None and found.is_run:
            raise UsageError(
                f"{found.location} holds several checkpoints, and is not a run that restpoint wrote. "
                f"Name one, or choose it with {option('step')}."
            )
        return _copy_one(found.pick(step), target, weights_only, progress)

    try:
        result = moving_on(attempt, source, step=step)
    except GoneError as error:
        if not passes or _all_skipped(passes[-1]):
            raise
        log.warning("%s Only older checkpoints were copied.", error)
        return passes[-1]
    if _all_skipped(result):
        causes = "".join(f"\n  {outcome.name}: {outcome.detail}" for outcome in result.checkpoints[:20])
        raise DamagedError(f"No checkpoint of {result.source} could be copied:{causes}")
    return result


def _all_skipped(result: CopyResult) -> bool:
    return all(outcome.result is CopyStatus.SKIPPED for outcome in result.checkpoints)


def _added_to(earlier: CopyResult, result: CopyResult) -> CopyResult:
    """Join the results of two passes over a run. What the first one copied is not just "already there"."""
    outcomes = {outcome.name: outcome for outcome in result.checkpoints}
    for outcome in earlier.checkpoints:
        if outcome.result is CopyStatus.COPIED or outcome.name not in outcomes:
            outcomes[outcome.name] = outcome
    return replace(result, checkpoints=[*outcomes.values()])


def _copy_one(reader: Reader, target: Store, weights_only: bool, progress: ProgressFactory) -> CopyResult:
    if weights_only and not reader.traits.separable_state:
        raise UsageError(
            f"{reader.location} is a {reader.kind} checkpoint, whose weights copy cannot take apart from the rest. "
            "restpoint export writes them alone."
        )
    _refuse_same_place(reader.store, target)
    job = CheckpointCopy(reader, target, weights_only=weights_only)
    with lock_folder(target, job.refuse_other_work) as lock, progress(_LABEL, _PASSES * job.size) as on_progress:
        try:
            outcome = _outcome(job, job.run(lock, on_progress))
        except GoneError:
            job.abandon(lock)
            raise
    return CopyResult(reader.location, target.location, [outcome], job.left_behind())


def _copy_run(run_index: RunIndex, target: Store, weights_only: bool, progress: ProgressFactory) -> CopyResult:
    source = run_index.store
    # The newest goes first, so that a copy that is cut short can be trained on from the right step.
    readers = list(dict.fromkeys([*reversed(run_index.checkpoints), *run_index.user_owned]))
    if not readers and not run_index.has_checkpoints:
        raise NotFoundError(f"{source.location} holds no finished checkpoint.")
    _refuse_same_place(source, target)
    jobs = [CheckpointCopy(reader, target.child(reader.name), weights_only=weights_only) for reader in readers]
    total = _PASSES * sum(job.size for job in jobs)
    records = read_records(source)
    outcomes: list[CopyOutcome] = []
    with (
        lock_folder(target, lambda: refuse_other_run(records, source, target), is_run=True) as lock,
        progress(_LABEL, total) as on_progress,
    ):
        for job in jobs:
            outcomes.append(_try_copy(job, lock, on_progress))
            if job is jobs[0]:
                lock.check()
                copy_records(records, target)
    for name, error in (*run_index.unreadable.items(), *run_index.unreachable.items()):
        status = CopyStatus.SKIPPED if name in run_index.recorded_damaged else CopyStatus.FAILED
        outcomes.append(CopyOutcome(name, status, detail=str(error)))
    loose = [name for name in source.list().files if name != METRICS and not name.startswith(".")]
    unknown = [f"{name}/" for name in run_index.unknown_dirs]
    inner = [f"{job.reader.name}/{key}" for job in jobs for key in job.left_behind()]
    return CopyResult(source.location, target.location, outcomes, [*sorted(loose), *unknown, *inner])


def _try_copy(job: CheckpointCopy, lock: FolderLock, on_progress: ProgressCallback) -> CopyOutcome:
    """Copy one of a run's checkpoints. A bad one does not keep the others from safety, but an outage stops all."""
    reader = job.reader
    if reader.damage:
        return CopyOutcome(reader.name, CopyStatus.SKIPPED, detail=reader.damage)
    try:
        return _outcome(job, _run_in_run(job, lock, on_progress))
    except (StorageError, BusyError):
        raise
    except GoneError:
        job.abandon(lock)
        return CopyOutcome(reader.name, CopyStatus.SKIPPED, detail="Its run deleted or stripped it during the copy.")
    except CheckpointError as error:
        lock.check()
        return CopyOutcome(reader.name, CopyStatus.FAILED, detail=str(error))


def _run_in_run(job: CheckpointCopy, run_lock: FolderLock, on_progress: ProgressCallback) -> int | None:
    """Run a job under the lock that covers its folder. A run's lock covers only folders named checkpoint-N."""
    if step_in_name(job.reader.name) is None:
        with lock_folder(job.target, job.refuse_other_work) as lock:
            return job.run(lock, on_progress)
    if occupancy_of(job.target).has_lock_files:  # A writer was aimed at this folder before the run was locked.
        refuse_if_busy(job.target)
    return job.run(run_lock, on_progress)


def _outcome(job: CheckpointCopy, written: int | None) -> CopyOutcome:
    status = CopyStatus.ALREADY_THERE if written is None else CopyStatus.COPIED
    return CopyOutcome(job.reader.name, status, written or 0)


def _refuse_same_place(source: Store, target: Store) -> None:
    if source.resolved().location == target.resolved().location:
        raise UsageError(f"{target.location} is the source itself.")

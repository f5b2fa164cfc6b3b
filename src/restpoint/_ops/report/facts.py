"""Gathers from a run all that the page shows. It changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec
import numpy as np

from restpoint._errors import DamagedError, NotFoundError
from restpoint._foreign.locate import Found
from restpoint._format.dtypes import Array
from restpoint._format.reader import Reader
from restpoint._log import log, option
from restpoint._native.attempts import AttemptRecord, read_attempts
from restpoint._native.metrics import read_metrics
from restpoint._native.protection import Protections
from restpoint._native.retention import Keep, MetricDirection, RetentionDecision, judge, metric_rules, spare
from restpoint._native.scan import RunIndex, candidate, rank_checkpoints
from restpoint._native.scores import read_notices
from restpoint._ops.diff import Diff, diff
from restpoint._ops.ls import Overview, RunListing, listing_of
from restpoint._progress import ProgressFactory


@dataclass(frozen=True)
class Series:
    """The logged values of one metric."""

    name: str
    steps: Array
    values: Array


@dataclass(frozen=True)
class Best:
    """The checkpoints that score best by one metric."""

    metric: str
    direction: MetricDirection
    checkpoints: list[Overview]
    """The best comes first."""


@dataclass(frozen=True)
class Movement:
    """How the weights changed between the checkpoints named `old` and `new`."""

    old: str
    new: str
    diff: Diff


@dataclass
class RunFacts:
    """All that the page shows."""

    listing: RunListing
    series: list[Series] = field(default_factory=list)
    attempts: list[AttemptRecord] = field(default_factory=list)
    decisions: dict[str, RetentionDecision] = field(default_factory=dict)
    """What the retention rules of the latest attempt say of each checkpoint, by its location."""
    best: list[Best] = field(default_factory=list)
    movement: Movement | str = ""
    """How far the weights moved, or the reason why that was not measured."""


def gather(found: Found, *, quick: bool, progress: ProgressFactory) -> RunFacts:
    """Read a run's listing, metrics and attempts and, unless `quick`, compare its oldest and newest weights."""
    facts = RunFacts(listing_of(found))
    good = [row for row in facts.listing.checkpoints if row.counted and not row.damage]
    keep = None
    if found.run_index:
        facts.attempts = read_attempts(found.run_index.store)
        facts.series = _series(_logged(found.run_index))
        keep, facts.decisions = _decisions(found.run_index, facts.attempts)
    if not facts.series:  # Other tools keep no log that we read, but their checkpoints may have scores.
        facts.series = _series(dict(sorted({row.step: row.metrics for row in good if row.step is not None}.items())))
    usable = {row.location for row in good}
    readers = [reader for reader in found.checkpoints if reader.location in usable]
    facts.best = _best(keep, readers, good)
    if quick:
        facts.movement = f"Not measured: {option('quick', True)} reads no weights."
    else:
        facts.movement = _movement(readers if found.ordered else [], progress)
    return facts


def _logged(run_index: RunIndex) -> Mapping[int, Mapping[str, float]]:
    """Read a run's metrics, with those that other processes have added since its writer last looked."""
    notices = read_notices(run_index.store)
    rows = read_metrics(run_index.store)
    newest_at = {reader.step: reader.summary.identity for reader in run_index.managed}
    for notice in notices.values():
        if newest_at.get(notice.step, notice.checkpoint) == notice.checkpoint:
            rows.setdefault(notice.step, {}).update(notice.values())
    return dict(sorted(rows.items())) if notices else rows


def _series(rows: Mapping[int, Mapping[str, float]]) -> list[Series]:
    columns: dict[str, tuple[list[int], list[float]]] = {}
    for step, row in rows.items():
        for name, value in row.items():
            column = columns.get(name) or columns.setdefault(name, ([], []))
            column[0].append(step)
            column[1].append(value)
    return [
        Series(name, np.array(steps, np.int64), np.array(values, np.float64))
        for name, (steps, values) in columns.items()
    ]


def _decisions(run_index: RunIndex, attempts: list[AttemptRecord]) -> tuple[Keep | None, dict[str, RetentionDecision]]:
    try:
        keep = msgspec.convert(attempts[-1].keep if attempts else None, Keep | None)
    except msgspec.ValidationError as error:
        log.warning(
            "The retention rules of %s cannot be read (%s), so no reasons are shown.", run_index.store.location, error
        )
        return None, {}
    protected = Protections(run_index.store, may_delete=False).refresh().by_name(run_index.managed)
    decisions = spare(judge(keep, [candidate(reader) for reader in run_index.managed]), protected)
    return keep, {reader.location: decision for reader, decision in zip(run_index.managed, decisions, strict=True)}


def _best(keep: Keep | None, readers: list[Reader], rows: list[Overview]) -> list[Best]:
    """Find the best checkpoints by the run's retention rules, or, if those rank by no metric, by each loss."""
    rules = metric_rules(keep) if keep else []
    if not rules:
        losses = dict.fromkeys(name for row in rows for name in row.metrics if name.lower().endswith("loss"))
        rules = [("lowest", metric, 1) for metric in losses]
    row_at = {row.location: row for row in rows}
    return [
        Best(metric, direction, [row_at[reader.location] for reader in ranked[:count]])
        for direction, metric, count in rules
        if (ranked := rank_checkpoints(readers, metric, direction))
    ]


def _movement(readers: list[Reader], progress: ProgressFactory) -> Movement | str:
    if len(readers) < 2:
        return "Not measured: it takes two checkpoints."
    old, new = readers[0], readers[-1]
    try:
        return Movement(old.name, new.name, diff(old, new, progress=progress))
    except (DamagedError, NotFoundError) as error:  # A live run may have pruned the older one meanwhile.
        log.warning("%s", error)
        return f"Not measured: {error}"

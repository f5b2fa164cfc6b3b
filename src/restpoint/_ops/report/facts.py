"""All that the page shows, gathered from a run. Reads only."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import msgspec
import numpy as np

from restpoint._errors import DamagedError, NotFoundError
from restpoint._foreign.locate import Found, name_of
from restpoint._format.dtypes import Array
from restpoint._format.reader import Reader
from restpoint._log import ProgressCallback, log
from restpoint._native.attempts import AttemptRecord, read_attempts
from restpoint._native.directory import candidate
from restpoint._native.metrics import read_metrics
from restpoint._native.retention import Keep, RetentionDecision, judge
from restpoint._native.scan import RunIndex
from restpoint._ops.diff import Diff, bytes_to_diff, diff
from restpoint._ops.overview import Overview, overviews

ProgressFactory = Callable[[int], AbstractContextManager[ProgressCallback]]
"""Given a number of bytes to be read, something that follows the reading."""


@dataclass(frozen=True)
class Series:
    name: str
    steps: Array
    values: Array


@dataclass(frozen=True)
class Best:
    metric: str
    direction: str
    """"lowest" or "highest"."""
    checkpoints: list[Overview]
    """The very best first."""


@dataclass(frozen=True)
class Movement:
    old: str
    new: str
    diff: Diff


@dataclass
class Facts:
    location: str
    checkpoints: list[Overview]
    unreadable: dict[str, str]
    unfinished: list[str]
    series: list[Series] = field(default_factory=list)
    starts: list[AttemptRecord] = field(default_factory=list)
    verdicts: dict[str, RetentionDecision] = field(default_factory=dict)
    """By location, under the rules of the latest start."""
    best: list[Best] = field(default_factory=list)
    movement: Movement | str = ""
    """Or the reason that there is none."""


def gather(found: Found, *, quick: bool, watch: ProgressFactory) -> Facts:
    rows = overviews(found)
    unreadable = {name: str(error) for name, error in sorted(found.unreadable.items())}
    facts = Facts(found.location, rows, unreadable, sorted(found.unfinished))
    good = [row for row in rows if row.counted and not row.damage]
    keep = None
    if found.run_index:
        facts.starts = read_attempts(found.run_index.store)
        facts.series = _series(read_metrics(found.run_index.store))
        keep, facts.verdicts = _verdicts(found.run_index, facts.starts)
    if not facts.series:  # Other tools keep no log that we read, but their checkpoints may have scores.
        facts.series = _series(dict(sorted({row.step: row.metrics for row in good if row.step is not None}.items())))
    facts.best = _best(keep, good)
    usable = {row.location for row in good}
    readers = [reader for reader in found.checkpoints if reader.location in usable and found.ordered]
    facts.movement = "Not measured: --quick reads no weights." if quick else _movement(readers, watch)
    return facts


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


def _verdicts(run_index: RunIndex, starts: list[AttemptRecord]) -> tuple[Keep | None, dict[str, RetentionDecision]]:
    try:
        keep = msgspec.convert(starts[-1].keep if starts else None, Keep | None)
    except msgspec.ValidationError as error:
        log.warning("The rules of %s cannot be read (%s), so no reasons are shown.", run_index.store.location, error)
        return None, {}
    verdicts = judge(keep, [candidate(reader) for reader in run_index.own])
    return keep, {reader.location: verdict for reader, verdict in zip(run_index.own, verdicts, strict=True)}


def _best(keep: Keep | None, rows: list[Overview]) -> list[Best]:
    """By the run's own rules. Where it has none, only a loss is known to be better when lower."""
    rules = [("lowest", metric, count) for metric, count in ((keep and keep.lowest) or {}).items()]
    rules += [("highest", metric, count) for metric, count in ((keep and keep.highest) or {}).items()]
    losses = dict.fromkeys(name for row in rows for name in row.metrics if name.lower().endswith("loss"))
    rules = rules or [("lowest", metric, 1) for metric in losses]
    found = (Best(metric, way, _ranked(rows, metric, way)[:count]) for way, metric, count in rules)
    return [best for best in found if best.checkpoints]


def _ranked(rows: Iterable[Overview], metric: str, direction: str) -> list[Overview]:
    scored = [row for row in rows if not math.isnan(row.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda row: row.metrics[metric], reverse=direction == "highest")


def _movement(readers: list[Reader], watch: ProgressFactory) -> Movement | str:
    if len(readers) < 2:
        return "Not measured: it takes two checkpoints."
    old, new = readers[0], readers[-1]
    try:
        with watch(bytes_to_diff(old, new)) as on_progress:
            return Movement(name_of(old), name_of(new), diff(old, new, on_progress=on_progress))
    except (DamagedError, NotFoundError) as error:  # A live run may have pruned the older one meanwhile.
        log.warning("%s", error)
        return f"Not measured: {error}"

"""Chooses the checkpoints of an average, and gives each its weight."""

import math
import os
from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from typing import NamedTuple

from restpoint._errors import CheckpointError, NotFoundError, UsageError
from restpoint._export.options import ExportOptions, LocationSpec
from restpoint._foreign.found import Found, Step, metric_rule
from restpoint._foreign.locate import find, open_reader
from restpoint._format.reader import Reader
from restpoint._log import listed, log, option
from restpoint._native.scan import rank_checkpoints
from restpoint._stores import Location, source_at


class Selection(NamedTuple):
    """How the user named the checkpoint that is exported."""

    location: Location
    step: Step = None


class Member(NamedTuple):
    """A checkpoint of an average."""

    reader: Reader
    weight: float


def members_of(reader: Reader, selection: Selection | None, options: ExportOptions) -> list[Member]:
    """List the checkpoints to export the mean of, with `reader` first. Without an average, it is the only one."""
    average = options["average"]
    if average is None:
        if options["average_weights"] is not None:
            raise UsageError(f"{option('average_weights')} needs checkpoints to average. Give {option('average')}.")
        return [Member(reader, 1)]
    if isinstance(average, int | Integral) and not isinstance(average, bool):
        readers = _first_ranked(reader, selection or Selection(reader.location), int(average))
    elif isinstance(average, Sequence) and not isinstance(average, str):
        readers = _with_others(reader, average)
    else:
        raise TypeError(f"average takes a number of checkpoints, or a list of other sources, not {average!r}.")
    if len(readers) > 1 and (broken := [each.location for each in readers if each.summary and not each.summary.finite]):
        raise CheckpointError(f"The weights of {listed(broken)} hold NaN or Inf, so they cannot be averaged.")
    members = map(Member, readers, _weights(options["average_weights"], readers))
    return sorted(members, key=lambda member: member.reader is not reader)


def _with_others(reader: Reader, sources: Sequence[LocationSpec]) -> list[Reader]:
    """Open the other sources. The exported checkpoint comes first, unless the list itself gives it a place."""
    if not sources:
        raise UsageError("The list of sources to average with is empty.")

    def identity(of: Reader) -> tuple[str, str | None]:
        return source_at(of.location).resolved().location, of.default_set

    readers: dict[tuple[str, str | None], Reader] = {}
    for other in (open_reader(os.fspath(source)) for source in sources):
        if readers.setdefault(identity(other), other) is not other:
            raise UsageError(
                f"{other.location} is listed twice. To give it a larger share, use {option('average_weights')}."
            )
    if identity(reader) not in readers:
        return [reader, *readers.values()]
    return [*(readers | {identity(reader): reader}).values()]


def _first_ranked(reader: Reader, selection: Selection, count: int) -> list[Reader]:
    """Take a checkpoint and the next best by the metric that chose it, or else those that came before it."""
    if count < 1:
        raise UsageError(f"{option('average')} takes a number of checkpoints that is at least 1, not {count}.")
    if count == 1:
        return [reader]
    run = _run_of(reader, selection.location)
    if rule := metric_rule(selection.step):
        ranked = rank_checkpoints(run.checkpoints, *rule)
        readers = [reader, *(each for each in ranked if each.location != reader.location)]
        which = f"with a value for {rule[0]!r}"
    else:
        readers, which = [reader, *_before(reader, run)], f"up to {reader.name}"
    if len(readers) < count:
        names = listed(each.name for each in readers)
        raise NotFoundError(
            f"{option('average', count)} needs {count} checkpoints, and {run.location} has only {len(readers)} "
            f"{which}: {names}. Nothing was written."
        )
    if run.unreadable:
        log.warning(f"The average passes over {listed(run.unreadable)}, which cannot be opened.")
    return readers[:count]


def _run_of(reader: Reader, location: Location) -> Found:
    """Find the run that a checkpoint was chosen from, or else the one in whose folder it lies."""
    run = find(location)
    if not run.is_run and reader.step is not None:
        run = find(source_at(reader.location).split()[0])
    if not run.is_run or reader.location not in {each.location for each in run.checkpoints}:
        reader.require_present()
        raise UsageError(
            f"{reader.location} is not in the sequence of a run's checkpoints, so {option('average')} finds no others "
            "by their number. Name them: with --average-with on the command line, or as a list in Python."
        )
    return run


def _before(reader: Reader, run: Found) -> Iterator[Reader]:
    """Yield the earlier checkpoints, newest first. Of a step that was saved again, only the later save counts."""
    locations = [each.location for each in run.checkpoints]
    step = reader.step
    for earlier in reversed(run.checkpoints[: locations.index(reader.location)] if run.ordered else []):
        if earlier.damage is None and (step is None or earlier.step is None or earlier.step < step):
            step = earlier.step
            yield earlier


def _weights(given: Sequence[float] | None, readers: Sequence[Reader]) -> list[float]:
    """Check the weights, and scale them so that the largest is 1, which keeps their sums in range."""
    if given is None:
        return [1.0] * len(readers)
    name, weights = option("average_weights"), list(given)
    if not all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in weights) or not any(weights):
        raise UsageError(f"{name} takes finite numbers that are not negative, and not all zero; got {given!r}.")
    if len(weights) != len(readers):
        raise UsageError(
            f"{name} needs one number for each of the {len(readers)} checkpoints, and has {len(weights)}. "
            f"Their order is: {listed((each.location for each in readers), 20)}."
        )
    return [float(weight) / float(max(weights)) for weight in weights]

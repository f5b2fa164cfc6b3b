"""Plans each checkpoint of an average as an export of its own, and describes them for the provenance."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

from restpoint._adapters.fingerprints.base import recorded_base
from restpoint._errors import CheckpointError, GoneError, MismatchError, UsageError
from restpoint._export.average.members import Member
from restpoint._export.options import ExportOptions
from restpoint._export.plan import ExportPlan, plan_export
from restpoint._export.sentence_encoders import split_sentence_encoder
from restpoint._export.source import ExportSource, select_source
from restpoint._format.integrity import Depth
from restpoint._format.layouts import traits_of
from restpoint._log import log, option


class PlannedMember(NamedTuple):
    """A checkpoint of an average, with the export that it would make alone."""

    source: ExportSource
    plan: ExportPlan
    options: ExportOptions
    weight: float = 1.0

    @property
    def location(self) -> str:
        return self.source.reader.location


def plan_members(members: Sequence[Member], options: ExportOptions) -> list[PlannedMember]:
    """Plan each member. The first one supplies all that is no tensor, and only its plan is logged."""
    (reader, weight), *others = members
    source = split_sentence_encoder(select_source(reader, options), options)
    if others:
        _refuse_factors(source, options)
    first = PlannedMember(source, plan_export(source, options), options, weight)
    return [first, *(_plan_other(member, first) for member in others)]


def newest_of(members: Sequence[PlannedMember]) -> PlannedMember:
    """Give the member with the highest step. Of several, or if none has a step, it is the first."""
    return max(members, key=lambda member: member.source.reader.step or 0)


def average_record(members: Sequence[PlannedMember]) -> list[dict[str, Any]]:
    """Describe the members for the provenance, which holds no location."""
    total = sum(member.weight for member in members)
    return [
        {
            "kind": source.reader.kind,
            "run": source.reader.summary and source.reader.summary.run,
            "step": source.reader.step,
            "weights": source.entry.name,
            "ema": source.choice.is_ema,
            "evaluation": source.evaluation,
            "share": weight / total,
        }
        for source, _, _, weight in members
    ]


def _plan_other(member: Member, first: PlannedMember) -> PlannedMember:
    reader, options = member.reader, first.options
    reader.integrity(Depth.FINISHED)
    # A set that was named is meant in each checkpoint. Another format may have another name for its only one.
    name, leader = reader.default_set or options["weights"] or first.source.reader.default_set, first.source.reader
    has_no_choice = reader.kind != leader.kind and len(reader.weight_sets()) == 1 and name in leader.entries
    options = options | {"weights": None if has_no_choice and name not in reader.entries else name}
    try:
        with _logging_from(logging.WARNING):
            source = split_sentence_encoder(select_source(reader, options), options)
        _refuse_factors(source, options)
        options = _options_for(source, first, options)
        with _logging_from(logging.ERROR):
            plan = plan_export(source, options)
    except GoneError:
        raise
    except CheckpointError as error:
        error.args = (f"{reader.location} cannot be part of the average. {error}",)
        raise
    planned = PlannedMember(source, plan, options, member.weight)
    _compare_origins(first, planned)
    return planned


def _options_for(source: ExportSource, first: PlannedMember, options: ExportOptions) -> ExportOptions:
    """Drop the options that concern only the first member's files or names, and give all members its base."""

    def files_of(of: ExportSource) -> set[str]:
        return {name for folder in (of.top, of.folder) if folder for name in (*folder.files, *folder.folders)}

    absent, prefix = files_of(first.source) - files_of(source), source.entry.details.get("prefix", "")
    names = [*source.entry.tensors, *(prefix + name for name in source.entry.tensors)]
    options = options | {
        "processor": None,
        "no_processor": True,
        "without": [name for name in options["without"] if name not in absent],
    }
    if not traits_of(source.entry.layout).needs_base:
        rules = options["rename"].items()
        options["rename"] = {old: new for old, new in rules if any(name.startswith(old) for name in names)}
    base = first.plan.base
    if base is not None and (options["merge"] or (source.config is None and not base.is_pipeline)):
        return cast(ExportOptions, {**options, "base": base.store, "revision": None})
    has_config = source.config is not None or options["config"] is not None or options["base"] is not None
    return options if has_config else options | {"set": {}}


def _refuse_factors(source: ExportSource, options: ExportOptions) -> None:
    if traits_of(source.entry.layout).adapter and not options["merge"]:
        raise UsageError(
            f"{source.entry.name} is an adapter, and the mean of its factors is not the factors of the mean. With "
            f"{option('merge', True)}, each adapter is merged into the base, and their effects are averaged."
        )


def _compare_origins(first: PlannedMember, other: PlannedMember) -> None:
    """Refuse trained parts of different bases, and warn of what the other's own plan would have warned of."""
    if first.source.is_adapter_alone(first.options):
        bases = [recorded_base(member.source.entry) for member in (first, other)]
        if bases[0] and bases[1] and bases[0].fingerprints != bases[1].fingerprints:
            raise MismatchError(
                f"{other.location} and {first.location} were trained on different bases, so they cannot be averaged."
            )
    ours, theirs = ((member.plan.origins.base or {}).get("fingerprint") for member in (first, other))
    if ours == "passed" and theirs != "passed":
        log.warning(f"Nothing shows that {other.location} was trained on the base that it is merged into.")
    if first.source.choice.is_ema != other.source.choice.is_ema:
        log.warning(
            f"The average mixes {first.source.entry.name} of {first.location} with {other.source.entry.name} of "
            f"{other.location}, and only one of them is an EMA. Choose with {option('weights')}."
        )


@contextmanager
def _logging_from(level: int) -> Iterator[None]:
    """Drop this thread's messages below a level, since they would repeat those of the first member."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return record.levelno >= level or record.thread != thread

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)

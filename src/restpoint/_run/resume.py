"""Finds where a run goes on from, and restores it on every rank."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restpoint._api import Checkpoint, reader_of
from restpoint._dist.group import ProcessGroup
from restpoint._errors import CheckpointError, DamagedError
from restpoint._foreign.continuing import continuable
from restpoint._foreign.locate import open_reader
from restpoint._format.reader import Reader
from restpoint._log import listed, log
from restpoint._native.reader import NativeReader
from restpoint._native.scan import RunIndex, step_in_name
from restpoint._restore.restore import cause_of, is_partial, restore
from restpoint._state.entry import Entry
from restpoint._state.plan import RESERVED
from restpoint._stores import Location, Store, store_at

ResumeSource = Checkpoint | Location


class ResumePoint(NamedTuple):
    step: int
    reader: Reader | None
    """What was restored in full."""
    skipped: list[str]
    damage: dict[str, str]
    """The cause, for each of the run's folders that was proven damaged on the way."""


class _Choices(NamedTuple):
    keys: list[str]
    """Newest first, from the run's folder."""
    native: bool
    damage: dict[str, str]


def begin(
    store: Store,
    run_index: RunIndex | None,
    entries: Mapping[str, Entry],
    group: ProcessGroup,
    *,
    init: ResumeSource | None,
    resume_from: ResumeSource | None,
    skip: Sequence[str],
) -> ResumePoint:
    """`catalog` is rank 0's. Changes nothing in the run's folder."""
    source = resume_from if init is None else init
    choices = group.channel().on_rank0(lambda: _choose(run_index, source_is_here=_lies_in(source, store)))
    if choices.keys:
        if source is not None and group.is_rank0:
            log.info("%s is not used, since the run has checkpoints.", "resume_from" if init is None else "init")
        return _resume(store, choices, entries, group, skip)
    if source is None:
        return ResumePoint(0, None, list(skip), {})
    with group.channel().propagate_errors():
        reader = reader_of(source)
    if init is not None:
        restore(reader, entries, group, scope="weights", skip=skip)
        if group.is_rank0:
            log.info("Starting from the weights of %s.", reader.location)
        return ResumePoint(0, None, list(skip), {})
    if reader.step is None:
        raise CheckpointError(
            f"{reader.location} does not record its step, so a run cannot go on from it. To start from its weights, "
            "pass it as init; to take its other entries too, call restpoint.open(...).restore(state) before the Run."
        )
    restore(reader, entries, group, scope="everything", skip=skip)
    return ResumePoint(reader.step, reader, list(skip), {})


def _lies_in(source: ResumeSource | None, store: Store) -> bool:
    where = source.location if isinstance(source, Checkpoint) else None if source is None else store_at(source).location
    return where is not None and where.startswith(f"{store.location}/")


def _choose(run_index: RunIndex | None, *, source_is_here: bool) -> _Choices:
    """A source in the run's folder is the user's choice among what lies there. The run's own still come first."""
    assert run_index is not None
    where = run_index.store.location
    for error in run_index.unreadable.values():
        if not isinstance(error, DamagedError):  # A newer format is no damage: going back past it would lose work.
            raise error
    readers = run_index.own or ([] if source_is_here else run_index.checkpoints)
    full = [reader for reader in reversed(readers) if not reader.stripped]
    damage = {name: str(error) for name, error in run_index.unreadable.items()}
    if full:
        for name, cause in damage.items():
            if name not in run_index.recorded_damaged or (step_in_name(name) or 0) >= (full[0].step or 0):
                log.warning("%s It is kept, and passed over.", cause)
        return _Choices([reader.name for reader in full], True, damage)
    if readers or damage:
        causes = [*damage.values(), *(f"{reader.name} keeps only weights." for reader in readers)]
        raise _no_way_on(where, causes, partial=False)
    if not source_is_here and (lost := [reader.name for reader in run_index.user_owned if reader.step is not None]):
        raise CheckpointError(
            f"{where} has no checkpoint under its own name, but holds {listed(lost)}. To go on from one, pass it as "
            "resume_from. To start from zero, use another location."
        )
    others = [] if source_is_here else continuable(run_index.store)
    return _Choices([reader.location.removeprefix(where).strip("/") for reader in reversed(others)], False, {})


def _resume(
    store: Store, choices: _Choices, entries: Mapping[str, Entry], group: ProcessGroup, skip: Sequence[str]
) -> ResumePoint:
    damage, partial = dict(choices.damage), False
    for key in choices.keys:
        try:
            reader = _open(store, key, choices.native, group)
            # The same script is started again after every kill, and what it skipped once has been trained since.
            done = reader.summary.skipped if isinstance(reader, NativeReader) else []
            anew = [pattern for pattern in skip if pattern not in done or pattern == RESERVED[1]]
            restore(reader, entries, group, scope="everything", skip=anew)
        except DamagedError as error:
            damage[key] = cause_of(error)
            partial = partial or is_partial(error)
            if group.is_rank0 and key != choices.keys[-1]:
                log.warning(
                    "%s\nIt is kept. Falling back to an older checkpoint; the steps after that are redone.", damage[key]
                )
            continue
        assert reader.step is not None
        if anew and group.is_rank0:
            caveat = " Some of it may hold values that were read from the damaged checkpoint." if partial else ""
            log.warning("As skip asks, this starts fresh: %s.%s", listed(anew), caveat)
        return ResumePoint(reader.step, reader, list(skip), damage if choices.native else {})
    raise _no_way_on(store.location, list(damage.values()), partial=partial)


def _open(store: Store, key: str, native: bool, group: ProcessGroup) -> Reader:
    with group.channel().propagate_errors():
        folder = store.child(key) if key else store
        return NativeReader(folder) if native else open_reader(folder)


def _no_way_on(where: str, causes: list[str], *, partial: bool) -> DamagedError:
    return DamagedError(
        f"{where} has checkpoints, but can resume from none of them:\n"
        + "".join(f"  {cause}\n" for cause in causes[:20])
        + ("The state is now partly overwritten; do not train on it. " if partial else "")
        + f"Nothing was deleted. To check the whole run: restpoint verify {where}\n"
        + "To start from zero, use another location."
    )

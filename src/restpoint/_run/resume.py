"""Chooses the checkpoint that a run goes on from, and restores it on every rank."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from restpoint._api import Checkpoint, reader_of
from restpoint._dist.group import ProcessGroup
from restpoint._errors import CheckpointError, DamagedError, StorageError
from restpoint._foreign.continuing import continuable
from restpoint._foreign.locate import open_reader
from restpoint._format.reader import Reader
from restpoint._log import listed, log
from restpoint._mirror.fetching import Fetcher
from restpoint._native.attempts import Digests, read_settings
from restpoint._native.directory import RunDirectory
from restpoint._native.reader import NativeReader
from restpoint._native.scan import RunIndex, cannot_resume, step_in_name, warn_of_later_steps
from restpoint._restore.restore import PARTLY_OVERWRITTEN, DamagedMidRestoreError, patterns_to_apply, restore
from restpoint._run.edits import ScriptSettings
from restpoint._state.app_state import AppState
from restpoint._state.terms import RUN_TERMS, CallerTerms
from restpoint._stores import Location, Store, store_at


class ResumeOptions(NamedTuple):
    """Where a run starts. The first five fields are those of `Run`."""

    init: Checkpoint | Location | None = None
    resume_from: Checkpoint | Location | None = None
    skip: tuple[str, ...] = ()
    grow: tuple[str, ...] = ()
    apply_edits: bool = False
    go_back: bool = False
    """Go on from `resume_from` even if the run has checkpoints of its own, as the Trainer does."""
    resume_option: str = "resume_from"
    """What the caller calls `resume_from`, for messages."""
    terms: CallerTerms = RUN_TERMS
    also_needed: Callable[[Reader], Iterable[int]] = lambda resumed: ()
    """Gives the other steps whose checkpoints must be fetched from a mirror, as the Trainer's best must."""


class ResumePoint(NamedTuple):
    """Where a run has started."""

    step: int
    reader: Reader | None
    """The checkpoint that was restored in full, or None for a fresh start."""
    damage: dict[str, str]
    """The cause, for each of the run's folders that was proven damaged on the way."""
    settings: Digests
    """The settings that this start must record."""
    has_grown: bool = False
    """Whether `grow` has made the model larger than the one in `reader`."""


class _ResumeCandidates(NamedTuple):
    keys: list[str]
    """Their paths from the run's folder, newest first."""
    native: bool
    damage: dict[str, str]


def resume(
    store: Store,
    directory: RunDirectory | None,
    fetcher: Fetcher | None,
    app_state: AppState,
    group: ProcessGroup,
    options: ResumeOptions,
) -> ResumePoint:
    """Restore the newest intact checkpoint of the run, or else the source that the options name.

    `directory` and the mirror's `fetcher` are rank 0's. The run's folder changes only by what is fetched into it.
    """
    entries = app_state.entries()
    script = ScriptSettings(entries, group, apply_edits=options.apply_edits, terms=options.terms)
    has_grown = False

    def restore_fully(reader: Reader, skip: Sequence[str]) -> None:
        nonlocal has_grown
        earlier = group.channel().on_rank0(lambda: _recorded_settings(reader, store))
        guess = earlier is None and not options.apply_edits
        plan = restore(
            reader,
            entries,
            group,
            scope="everything",
            skip=skip,
            grow=options.grow,
            terms=options.terms,
            guess_overrides=guess,
        )
        has_grown = bool(plan.growth.labels)
        script.after_restore(earlier)

    source = options.resume_from if options.init is None else options.init
    fetcher = None if options.go_back else fetcher
    candidates = group.channel().on_rank0(lambda: _with_mirror(directory, fetcher, _lies_in(source, store), options))
    if candidates.keys:
        if source is not None and group.is_rank0:
            unused = options.resume_option if options.init is None else "init"
            log.info("%s is not used, since the run has checkpoints.", unused)
        keys = _in_order(candidates, directory, fetcher)
        reader, damage = _restore_newest(store, candidates, keys, entries, restore_fully, group, options)
        assert reader.step is not None
        return ResumePoint(reader.step, reader, damage, script.digests, has_grown)
    if source is None:
        return ResumePoint(0, None, {}, script.digests)
    reader = group.channel().on_every_rank(partial(reader_of, source))
    if options.init is not None:
        restore(reader, entries, group, scope="weights", skip=options.skip, grow=options.grow, terms=options.terms)
        if group.is_rank0:
            log.info("Starting from the weights of %s.", reader.location)
        return ResumePoint(0, None, {}, script.digests)
    if reader.step is None:
        raise CheckpointError(
            f"{reader.location} does not record its step, so a run cannot go on from it. "
            f"{options.terms.on_weights_only} To load its entries yourself, use restpoint.open(...).restore(...) first."
        )
    restore_fully(reader, options.skip)
    return ResumePoint(reader.step, reader, {}, script.digests, has_grown)


def _recorded_settings(reader: Reader, store: Store) -> Digests | None:
    """Read the settings of the start that wrote a checkpoint, from the run's folder that it lies in."""
    if reader.summary is None or reader.summary.run is None:
        return None
    home = reader.store.split()[0]
    try:
        return read_settings(home, reader.summary.run, reader.summary.generation)
    except StorageError as error:
        if home.location == store.location:
            raise
        # One may have the right to read another run's checkpoint, and nothing around it.
        log.info("%s So edited settings cannot be told from those that training changed.", error)
        return None


def _lies_in(source: Checkpoint | Location | None, store: Store) -> bool:
    if source is None:
        return False
    where = source.location if isinstance(source, Checkpoint) else store_at(source).location
    return where.startswith(f"{store.location}/")


def _with_mirror(
    directory: RunDirectory | None, fetcher: Fetcher | None, source_is_here: bool, options: ResumeOptions
) -> _ResumeCandidates:
    """List the candidates, once the mirror's newest checkpoint is among them if it outranks the folder's own."""
    assert directory is not None
    if fetcher is not None:
        fetcher.fetch_newest()
    return _candidates(directory.run_index, source_is_here, options)


def _in_order(candidates: _ResumeCandidates, directory: RunDirectory | None, fetcher: Fetcher | None) -> Iterator[str]:
    """Yield the keys to try, newest first. One in the mirror is fetched only once all that outrank it have failed."""
    readers = {reader.name: reader for reader in directory.run_index.managed} if directory else {}
    # Copied-in checkpoints that go on from the run's newest outrank all of its own, wherever those are.
    later = {reader.name for reader in directory.run_index.checkpoints[len(readers) :]} if directory and readers else ()
    for key in (*candidates.keys, None):
        while (
            fetcher is not None and key not in later and (fetched := fetcher.fetch_newer_than(readers.get(key or "")))
        ):
            yield fetched.name
        if key is not None:
            yield key


def _candidates(run_index: RunIndex, source_is_here: bool, options: ResumeOptions) -> _ResumeCandidates:
    """List the checkpoints in the run's folder that it may go on from, and raise if it must not start from zero.

    A source in that folder is the user's choice among what lies there, but the run's own checkpoints still come first.
    """
    if options.go_back:
        run_index = RunIndex(run_index.store, run_index.run)
    where = run_index.store.location
    for error in run_index.unreadable.values():
        if not isinstance(error, DamagedError):  # A newer format is no damage: going back past it would lose work.
            raise error
    readers = run_index.resume_order() if run_index.managed or not source_is_here else []
    full = [reader for reader in readers if not reader.stripped]
    run_index.require_reachable(full[0].step if full else None)
    damage = {name: str(error) for name, error in run_index.unreadable.items()}
    if full:
        warn_of_later_steps(full[0], [*run_index.managed, *run_index.user_owned])
        for name, cause in damage.items():
            if name not in run_index.recorded_damaged or (step_in_name(name) or 0) >= (full[0].step or 0):
                log.warning("%s It is kept, and passed over.", cause)
        return _ResumeCandidates([reader.name for reader in full], True, damage)
    if readers or damage:
        causes = [*damage.values(), *(f"{reader.name} keeps only weights." for reader in readers)]
        raise cannot_resume(where, causes)
    if not source_is_here and (lost := [reader.name for reader in run_index.user_owned if reader.step is not None]):
        raise CheckpointError(
            f"{where} has no checkpoint under its own name, but holds {listed(lost)}. To go on from one, pass it as "
            f"{options.resume_option}. To start from zero, use another location."
        )
    others = [] if source_is_here else continuable(run_index.store)
    return _ResumeCandidates([reader.location.removeprefix(where).strip("/") for reader in reversed(others)], False, {})


def _restore_newest(
    store: Store,
    candidates: _ResumeCandidates,
    keys: Iterator[str],
    entries: Collection[str],
    restore_fully: Callable[[Reader, Sequence[str]], None],
    group: ProcessGroup,
    options: ResumeOptions,
) -> tuple[Reader, dict[str, str]]:
    """Restore the first candidate that is intact. Damage that one rank finds makes all of them fall back."""
    damage, overwritten = dict(candidates.damage), False
    open_folder = NativeReader if candidates.native else open_reader
    failed: str | None = None
    while (key := group.channel().on_rank0(lambda: next(keys, None))) is not None:
        if failed is not None and group.is_rank0:
            log.warning("%s\nIt is kept. Falling back to %s; any steps after that are redone.", damage[failed], key)
        try:
            reader: Reader = group.channel().on_every_rank(partial(open_folder, store.child(key) if key else store))
            skip = patterns_to_apply(reader, entries, options.skip)
            restore_fully(reader, skip)
        except DamagedError as error:
            damage[key] = error.cause if isinstance(error, DamagedMidRestoreError) else str(error)
            overwritten |= isinstance(error, DamagedMidRestoreError)
            failed = key
            continue
        if skip and group.is_rank0:
            caveat = " Some of it may hold values that were read from the damaged checkpoint." if overwritten else ""
            log.warning("As skip asks, this starts fresh: %s.%s", listed(skip), caveat)
        return reader, damage if candidates.native else {}
    raise cannot_resume(store.location, list(damage.values()), f"{PARTLY_OVERWRITTEN} " if overwritten else "")

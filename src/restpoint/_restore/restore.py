"""Restores live objects from a checkpoint: plan and compare, then read and check, then load, then read back."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from restpoint._collector import collector_paused
from restpoint._dist.group import Channel, ProcessGroup
from restpoint._errors import CheckpointError, DamagedError, GoneError, MismatchError, StorageError
from restpoint._format.integrity import Depth
from restpoint._format.reader import RNG_ENTRY, Reader, StoredEntry
from restpoint._format.spans import Span, whole_file
from restpoint._log import listed, log
from restpoint._restore.across_versions import under_current_names
from restpoint._restore.digests import ReadDigests
from restpoint._restore.fill import fill, fill_from_copies, spans_for
from restpoint._restore.pairing import Scope, pair_entries
from restpoint._restore.parts import LiveParts
from restpoint._restore.read_back import read_back
from restpoint._state.entry import Entry
from restpoint._state.plan import RestorePlan
from restpoint._state.skipping import WholeEntry, name_matches
from restpoint._state.terms import BASE_CHECK, RUN_TERMS, CallerTerms

PARTLY_OVERWRITTEN = "The state is now partly overwritten; do not train on it."


class DamagedMidRestoreError(DamagedError):
    """Damage that showed only after some live tensors had been overwritten. `cause` describes the damage alone."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause}\n{PARTLY_OVERWRITTEN}"


def restore(
    reader: Reader,
    entries: Mapping[str, Entry],
    group: ProcessGroup,
    *,
    scope: Scope,
    skip: Iterable[str] = (),
    grow: Iterable[str] = (),
    terms: CallerTerms = RUN_TERMS,
    guess_overrides: bool = True,
) -> RestorePlan:
    """Restore the entries from a checkpoint. Every rank raises the same error, which says if anything had changed.

    Turn `guess_overrides` off if the caller knows which settings the user has edited, and warns of those itself.
    """
    cast = scope == "weights"
    plan = RestorePlan(
        reader.location, skip=skip, grow=grow, cast=cast, entries=entries, terms=terms, guess_overrides=guess_overrides
    )
    with ExitStack() as stack:
        for entry in entries.values():
            stack.enter_context(entry.restoring())
        parts = LiveParts(entries, group)
        _drive(plan, group, partial(_prepare, reader, entries, parts, group, scope, plan), read_first=False)
    if plan.growth.labels and group.is_rank0:
        log.info(
            "These have grown, and keep the script's values beyond the saved ones: %s.", listed(plan.growth.labels)
        )
    return plan


def patterns_to_apply(reader: Reader, entries: Collection[str], skip: Sequence[str]) -> list[str]:
    """Choose the patterns of `skip` that apply when a run resumes from one of its own checkpoints.

    The same script is started again after every kill, and what it skipped once has been trained since. An entry that
    the script adds or drops on its way has no counterpart at any start, so its pattern applies each time.
    """
    done = reader.summary.skipped if reader.summary else []
    patterns = [pattern for pattern in skip if pattern not in done or pattern == BASE_CHECK]
    spent = [pattern for pattern in skip if pattern in done]
    unpaired = sorted(reader.entries.keys() ^ set(entries))
    return patterns + [WholeEntry(name) for name in unpaired if any(name_matches(name, old) for old in spent)]


def carry_out(plan: RestorePlan) -> None:
    """Check and carry out a small plan that the caller has filled in, in this process alone.

    Everything is read and checked before any of it reaches a live tensor, so damage changes nothing.
    """

    def check(digests: ReadDigests) -> list[Span]:
        plan.check()
        return []

    _drive(plan, ProcessGroup(), check, read_first=True)


@collector_paused()
def _drive(
    plan: RestorePlan, group: ProcessGroup, prepare: Callable[[ReadDigests], list[Span]], *, read_first: bool
) -> None:
    channel = group.channel()
    spans: list[Span] = []
    digests = ReadDigests()

    def overwrite(work: Callable[[], None]) -> None:
        try:
            _agree_on_failure(channel, work)
        except DamagedError as error:
            raise DamagedMidRestoreError(str(error)) from error
        except (StorageError, GoneError) as error:
            error.args = (f"{error}\n{PARTLY_OVERWRITTEN}",)
            raise

    with ExitStack() as stack, channel.propagate_errors():
        stack.callback(plan.release)
        _agree_on_failure(channel, lambda: spans.extend(prepare(digests)))
        if read_first:
            _agree_on_failure(channel, lambda: fill_from_copies(plan.fills, digests))
        else:
            overwrite(lambda: fill(plan.fills, spans, channel.heartbeat))
        plan.finish(lambda: overwrite(lambda: read_back(plan, digests, channel.heartbeat)))
        notes = channel.gather_broadcast(
            plan.notes, lambda by_rank: list(dict.fromkeys(note for notes in by_rank for note in notes))
        )
    for note in notes if group.is_rank0 else ():
        log.warning("%s", note)


def _agree_on_failure(channel: Channel, work: Callable[[], None]) -> None:
    """Do the work, and raise the worst error of any rank on all, so that all fall back to the same checkpoint."""
    failure: CheckpointError | None = None
    try:
        work()
    except CheckpointError as error:
        failure = error

    def worst(failures: list[CheckpointError | None]) -> CheckpointError | None:
        found = [failure for failure in failures if failure is not None]
        return next((f for f in found if isinstance(f, DamagedError)), found[0]) if found else None

    if (agreed := channel.gather_broadcast(failure, worst)) is not None:
        raise agreed


def _prepare(
    reader: Reader,
    entries: Mapping[str, Entry],
    parts: LiveParts,
    group: ProcessGroup,
    scope: Scope,
    plan: RestorePlan,
    digests: ReadDigests,
) -> list[Span]:
    """Have every entry add to the plan, check the plan, and return the reads that it needs. Changes nothing."""
    live = {
        name: entry
        for name, entry in entries.items()
        if not plan.skips(name) and entry.role != "files" and (scope != "weights" or entry.role == "weights")
    }
    live = {name: entry for name, entry in live.items() if name in reader.entries or not entry.optional}
    if scope == "weights" and not live:
        raise ValueError("init gives starting weights, but the state has no module to take them.")
    if scope == "everything" and group.is_rank0:
        reader.integrity(Depth.FILES)
    if reader.traits.restores_directly:
        pairs = _saved_for(reader, live, group, scope, plan)
        chosen = {name: parts.choose(reader, name, stored, plan) for name, stored in pairs.items()}
        saved = under_current_names(reader, chosen, live, plan)
    else:
        from restpoint._restore.convert import convert_entries

        saved = convert_entries(reader, live, plan, scope)
    for entry in entries.values() if plan.skip else ():  # What is skipped must not be filled through an alias.
        for tensor in entry.parameters().values() if entry.role == "weights" else ():
            plan.reserved.add(tensor)
    for name, entry in live.items():
        if name in saved:
            if _family(saved[name].role) == _family(entry.role):
                plan.add(entry, parts.narrow(name, saved[name], plan))
            else:
                plan.mismatch(f"{name} is {entry.role} here, but {saved[name].role} in the checkpoint")
    plan.check()
    spans = list(spans_for(plan.fills, digests, beside_others=group.local_size > 1))
    if reader.traits.checksummed:
        for blob in {span.blob for span in spans} if scope != "everything" else ():
            blob.check_size(blob.source.size(blob.key))
        if scope == "everything" and group.is_rank0:
            # A run must not build on a checkpoint whose config or tokenizer is damaged, and rotate away the good ones.
            every = group.size == 1 and not plan.skip
            files = [blob for key, blob in reader.files.items() if every or not key.endswith(".safetensors")]
            spans += [span for blob in files for span in whole_file(blob)]
    return spans


def _family(role: str) -> str:
    """Return the group of roles that can be restored from each other."""
    return "object" if role in ("scheduler", "scaler") else role


def _saved_for(
    reader: Reader, live: Mapping[str, Entry], group: ProcessGroup, scope: Scope, plan: RestorePlan
) -> dict[str, StoredEntry]:
    """Give the saved entry for each live one, and report the entries that only one side has."""
    saved = _entries_for(reader, group, plan)
    pairs = pair_entries(reader, saved, live, scope)
    _check_rank_local_weights(reader, {entry.name for entry in pairs.values()}, group, plan)
    if missing := [name for name in live if name not in pairs and name not in reader.entries]:
        if reader.stripped:
            raise MismatchError(
                f"{reader.location} keeps only weights (restpoint.thinned.json records that it was stripped), so it "
                f"has no {listed(missing)}. Nothing was changed. {plan.terms.on_weights_only}".rstrip()
            )
        have = listed((name for name in saved if name != RNG_ENTRY), 20)
        plan.mismatch(f"the checkpoint has no entry {listed(missing, 20)}; it has {have}")
    extra = [name for name, entry in saved.items() if name not in live and entry.role != "files"]
    if (surplus := [name for name in extra if not plan.skips(name)]) and scope == "everything":
        plan.mismatch(f"there is no entry {listed(surplus, 20)} here, which the checkpoint has")
    return pairs


def _check_rank_local_weights(reader: Reader, used: set[str], group: ProcessGroup, plan: RestorePlan) -> None:
    """Never let a rank take rank 0's parameters in place of its own without a word."""
    for name, is_stored in reader.rank_local_weights().items():
        if name not in used:
            continue
        if reader.ranks != group.size:
            plan.note(
                f"The {reader.ranks} ranks that saved {reader.name} held different parameters in {name}, and every "
                "rank here takes rank 0's. If they were pipeline stages or experts, this is not the whole model."
            )
        elif not is_stored:
            plan.mismatch(
                f"{name} had different parameters on each rank, and only rank 0's were kept when the checkpoint's "
                "training state was stripped"
            )


def _entries_for(reader: Reader, group: ProcessGroup, plan: RestorePlan) -> dict[str, StoredEntry]:
    """Return the saved entries that this rank takes, and note what a change in the number of ranks loses."""
    before = reader.ranks
    if before == group.size:
        return dict(reader.entries_of_rank(group.rank))
    saved = dict(reader.entries)
    # Two ranks that took the same generator would draw the same numbers.
    mine = reader.entries_of_rank(group.rank) if group.rank < before else {}
    for name in [name for name, entry in saved.items() if entry.role in ("rng", "generator")]:
        if name in mine:
            saved[name] = mine[name]
        else:
            del saved[name]
    differing = [n for n, role in reader.rank_local_entries().items() if role not in ("rng", "generator", "data")]
    note = f"{reader.name} was saved by {before} rank(s), and is restored on {group.size}. Not carried over: "
    note += (
        "the new ranks' RNGs, which stay as the script seeded them" if group.size > before else "the other ranks' RNGs"
    )
    if differing:
        note += f"; each rank's own {listed(sorted(differing))}, for which all take rank 0's"
    if not reader.stripped:
        plan.note(f"{note}. From here the run is not bit for bit what it would have been.")
    return saved

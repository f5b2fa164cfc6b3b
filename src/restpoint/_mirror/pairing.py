"""Proves that a folder and a mirror hold one run with one history, and gives both all of that run's records."""

from contextlib import suppress

from restpoint._errors import CheckpointError, DamagedError, NotFoundError, UsageError
from restpoint._format.manifest import MANIFEST
from restpoint._log import listed
from restpoint._native.attempts import attempt_key, generations, newest_first
from restpoint._native.directory import RunDirectory
from restpoint._native.mirror_status import read_mirror_status
from restpoint._native.scan import RunIndex, step_in_name
from restpoint._stores import Store

_UNCHANGED = "Nothing was changed in either place."


def refuse_overlap(local: Store, mirror: Store) -> None:
    """Raise if one of the two folders is the other, or lies inside it."""
    first, second = (f"{store.resolved().location.rstrip('/')}/" for store in (local, mirror))
    if first.startswith(second) or second.startswith(first):
        raise UsageError(f"The mirror {mirror.location} must lie apart from the run's own folder, {local.location}.")


def refuse_other_work(local: RunIndex, mirror: Store) -> None:
    """Raise unless the mirror is this run's, or free. It only reads, so that it can come before the mirror's lock."""
    where, attempt = local.store.location, next(newest_first(mirror), None)
    if attempt is not None:
        if local.run not in (None, attempt.run):
            raise CheckpointError(
                f"The mirror {mirror.location} holds another run than {where}. {_UNCHANGED} Give each run a mirror of "
                "its own. To go on with the mirror's run, use an empty folder as the location."
            )
        return
    listing = mirror.list()
    found = [name for name in (*listing.folders, *listing.files) if name == MANIFEST or step_in_name(name) is not None]
    if found:
        raise CheckpointError(
            f"The mirror {mirror.location} holds {listed(found)}, but no record of the run that wrote there. "
            f"{_UNCHANGED} Use an empty mirror. To go on from such a checkpoint, pass it as resume_from."
        )
    status = read_mirror_status(local.store)
    if status is not None and status.checkpoints and status.location == mirror.location:
        raise CheckpointError(
            f"The mirror {mirror.location} held this run at {status.time}, and is empty now. If its disk is not "
            f"mounted, mount it: it may have newer checkpoints than {where}. If it was emptied on purpose, fill it "
            f"again with: restpoint copy {where} {mirror.location}"
        )


def share_records(local: RunDirectory, mirror: RunDirectory) -> None:
    """Give each place the records of the other's attempts, so that both count generations alike."""
    for error in mirror.run_index.unreadable.values():
        if not isinstance(error, DamagedError):  # A newer format is no damage: going back past it would lose work.
            raise error
    ours, theirs = _unknown_to(mirror.store, local.run_index), _unknown_to(local.store, mirror.run_index)
    if ours and theirs:
        raise CheckpointError(
            f"{local.store.location} and its mirror {mirror.store.location} were each trained on without the other, so "
            f"neither is the newer: the first has {listed(ours)}, and the mirror has {listed(theirs)}. {_UNCHANGED} "
            "To go on from the first, give it a new mirror. To go on from the mirror, use an empty folder as the "
            "location."
        )
    here, there = generations(local.store), generations(mirror.store)
    for source, target, lacking, ahead in (
        (mirror, local, there.keys() - here.keys(), theirs),
        (local, mirror, here.keys() - there.keys(), ours),
    ):
        # An attempt that saved nothing gives way to one that took the same generation in the other place.
        for key in map(attempt_key, sorted({*lacking, *ahead.values()})):
            if (data := _read(source.store, key)) is not None:
                target.confirm()
                target.store.publish(key, data, replace=True)
    if local.run_index.run is None and mirror.run_index.run is not None:
        local.rescan()
    mirror.run = local.run


def _unknown_to(other: Store, run_index: RunIndex) -> dict[str, int]:
    """Give the generation of each checkpoint whose attempt the other place has no record of, by its name."""
    keys = {attempt_key(reader.summary.generation) for reader in run_index.managed}
    unknown = {key for key in keys if _read(run_index.store, key) not in (None, _read(other, key))}
    by_name = {reader.name: reader.summary.generation for reader in run_index.managed}
    return {name: generation for name, generation in by_name.items() if attempt_key(generation) in unknown}


def _read(store: Store, key: str) -> bytes | None:
    with suppress(NotFoundError):
        return store.read(key)
    return None

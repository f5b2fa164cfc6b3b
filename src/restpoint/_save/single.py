"""Saves one checkpoint outside any run, and proves that ranks share a location."""

import uuid
from contextlib import ExitStack, closing

from restpoint._device import Device
from restpoint._dist.group import ProcessGroup
from restpoint._dist.join import join_group
from restpoint._errors import CheckpointError
from restpoint._format.manifest import MANIFEST, Summary
from restpoint._log import listed, log
from restpoint._native.folders import Marker, WriterKind, occupancy_of
from restpoint._native.locks import FolderLock, lock_folder
from restpoint._native.transaction import FolderTransaction
from restpoint._save.saver import Saver
from restpoint._state.app_state import AppState
from restpoint._stores import Store

_CHECKED: set[Device] = set()
"""These saves belong to no run, so it is the first in the process that is compared with a plain copy."""


class _SingleTarget:
    """The folder of a checkpoint that belongs to no run."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._lock: FolderLock | None = None

    def lock(self, held: ExitStack) -> None:
        """Lock the folder until `held` is closed."""
        self._lock = held.enter_context(lock_folder(self.store, self._refuse_if_taken))

    def reserve(self, summary: Summary, files: list[str]) -> FolderTransaction:
        assert self._lock is not None
        summary.folder = self.store.split()[1]
        transaction = FolderTransaction(self.store, self._lock, Marker.of_save(files, summary.folder))
        transaction.begin()
        return transaction

    def confirm(self) -> None:
        """Do nothing: there are no metrics that must be durable before the commit."""

    def _refuse_if_taken(self) -> None:
        found, where = occupancy_of(self.store), self.store.location
        if found.manifest == MANIFEST:
            raise CheckpointError(f"{where} is already a checkpoint, and stays as it is. Save to another location.")
        if not found.is_free_for(WriterKind.SAVE):
            raise CheckpointError(f"{where} already holds {found.obstacle()}. Save to a new or empty folder.")


def save_alone(store: Store, app_state: AppState) -> None:
    """Save a state as one checkpoint in a folder of its own, and return once it is durable."""
    with ExitStack() as stack:
        group = stack.enter_context(join_group())
        # The stack unwinds backwards, so the lock goes only once the background thread has stopped writing under it.
        held = stack.enter_context(ExitStack())
        saver = stack.enter_context(closing(Saver(group, checked=_CHECKED)))
        saver.validate(app_state)
        folder = _SingleTarget(store)
        group.channel().on_rank0(lambda: folder.lock(held))
        require_shared(store, group)
        saver.save(
            app_state, folder, Summary(kind="checkpoint"), lambda outcome: _warn(store, group, outcome.not_finite)
        )
        saver.wait()


def require_shared(store: Store, group: ProcessGroup) -> None:
    """Raise unless every rank finds a file that rank 0 has just written to the store."""
    if group.size == 1:
        return
    channel = group.channel()
    key = channel.on_rank0(lambda: _leave_token(store))

    def judge(sightings: list[tuple[bool, str]]) -> None:
        store.delete(key)
        if blind := [f"rank {rank} ({where})" for rank, (seen, where) in enumerate(sightings) if not seen]:
            raise CheckpointError(
                f"The ranks do not share their location: {listed(blind)} cannot see what rank 0 wrote to "
                f"{store.location}. Give every rank the same shared file system or bucket."
            )

    with channel.propagate_errors():
        # Listing the folder first makes a network file system look again.
        channel.gather_broadcast((key in store.list().files or store.size(key) is not None, store.location), judge)


def _leave_token(store: Store) -> str:
    key = f".restpoint.shared-{uuid.uuid4().hex}"
    store.publish(key, b"")
    return key


def _warn(store: Store, group: ProcessGroup, not_finite: list[str]) -> None:
    if not_finite and group.is_rank0:
        log.warning("%s has NaN or Inf in %s.", store.location, listed(not_finite))

"""One checkpoint outside any run, and the proof that ranks share a location."""

import uuid
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from restpoint._dist.group import ProcessGroup, join_group
from restpoint._errors import CheckpointError
from restpoint._format.manifest import MANIFEST, Summary
from restpoint._log import listed, log
from restpoint._native import folders
from restpoint._save.saver import Saver
from restpoint._state.app_state import AppState
from restpoint._stores import Store, WriterLock

_LOCK = ".restpoint.lock"


class _SingleTarget:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._claim: WriterLock | None = None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self._refuse_if_taken()
        self._claim = self.store.acquire_lock(_LOCK, self.store.location)
        try:
            yield
        finally:
            self._claim.release(remove=True)

    def reserve(self, summary: Summary, files: list[str]) -> str:
        self._refuse_if_taken()
        if (leftover := folders.read_marker(self.store)) is not None:
            folders.clear(self.store, leftover, keep_marker=True)
        summary.folder = self.store.split()[1]
        folders.mark(self.store, folders.Marker(files, summary.folder))
        return ""

    def confirm(self) -> None:
        assert self._claim is not None
        self._claim.check()

    def _refuse_if_taken(self) -> None:
        listing, where = self.store.list(), self.store.location
        if MANIFEST in listing.files:
            raise CheckpointError(f"{where} is already a checkpoint, and stays as it is. Save to another location.")
        marker = folders.read_marker(self.store) if folders.MARKER in listing.files else None
        ours = {key.partition("/")[0] for key in (folders.MARKER, *marker.files)} if marker and not marker.run else ()
        others = [name for name in (*listing.files, *listing.folders) if name not in ours and not name.startswith(".")]
        if others:
            raise CheckpointError(f"{where} already holds {listed(others)}. Save to a new or empty folder.")


def save_alone(store: Store, state: MutableMapping[str, Any]) -> None:
    with ExitStack() as stack:
        group = stack.enter_context(closing(join_group()))
        app_state = stack.enter_context(closing(AppState(state, rng=True)))
        saver = stack.enter_context(closing(Saver(group)))
        saver.rehearse(app_state)
        folder = _SingleTarget(store)
        group.channel().on_rank0(lambda: stack.enter_context(folder.claimed()))
        require_shared(store, group)
        saver.save(
            app_state, folder, Summary(kind="checkpoint"), lambda outcome: _warn(store, group, outcome.not_finite)
        )
        saver.wait()


def require_shared(store: Store, group: ProcessGroup) -> None:
    """Every rank must find a file that rank 0 has just written."""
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

"""Makes a process the one writer of a folder, whatever kind of writer its rivals are.

Release 0.1.0 has a lock for each kind: four inside the folder, and one beside it for an export that is staged there.
Every writer takes all five, so that it keeps out each of those writers, and every writer of this release.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from restpoint._errors import BusyError, CheckpointError, StorageError
from restpoint._native.attempts import HOME
from restpoint._native.folders import EXPORT_LOCK, RUN_LOCK, TOP_LOCKS, occupancy_of
from restpoint._native.scan import step_in_name
from restpoint._stores import Store, WriterLock
from restpoint._stores.faults import passing_if_full


class FolderLock:
    """Holds a folder against every other writer until it is closed, or raises BusyError."""

    def __init__(self, store: Store, *, is_run: bool = False, create: bool = True) -> None:
        """Take the locks. All their files go again on closing, but for a run's own, with `is_run`.

        Without `create`, a folder that is absent or empty is left so, and only the lock beside it is taken. That is
        for a writer that commits by renaming a folder onto it, which fails if another writer has put anything there.
        """
        self._location = store.location
        self._locks: list[WriterLock] = []
        if is_run:
            store.require_reachable()
        with ExitStack() as stack:
            if beside := _lock_beside(store):
                with passing_if_full() if is_run else nullcontext():
                    self._take(stack, *beside, store.location, remove=True)
            self.inside = create or not beside or bool((listing := store.list()).files or listing.folders)
            """Whether the locks inside the folder are held too."""
            if self.inside:
                if not is_run:
                    stack.callback(_remove_empty_home, store)
                self._take(stack, store, RUN_LOCK, store.location, also=TOP_LOCKS, remove=not is_run)
                if not is_run and (run := _run_around(store)):
                    self._take(stack, run, RUN_LOCK, run.location, remove=False)
            self._stack = stack.pop_all()

    @property
    def fenced(self) -> bool:
        """Whether earlier owners are surely gone. After a lease, one may wake up and finish a write."""
        return all(lock.fenced for lock in self._locks)

    def check(self, *, confirm: bool = True) -> None:
        """Raise BusyError if the folder has passed to another process. See `WriterLock.check`."""
        if not self._locks:  # After a second Ctrl-C, a background thread can outlive its lock.
            raise BusyError(f"This process has given up its lock on {self._location}, and writes no more there.")
        for lock in self._locks:
            lock.check(confirm=confirm)

    def close(self) -> None:
        """Release the locks."""
        self._locks = []
        self._stack.close()

    def _take(
        self, stack: ExitStack, home: Store, key: str, subject: str, *, also: tuple[str, ...] = (), remove: bool
    ) -> None:
        lock = home.acquire_lock(key, subject, also=also)
        stack.callback(lock.release, remove=remove)
        self._locks.append(lock)


@contextmanager
def lock_folder(
    store: Store, refuse_if_taken: Callable[[], object], *, is_run: bool = False, create: bool = True
) -> Iterator[FolderLock]:
    """Lock a folder that `refuse_if_taken` accepts, both before and under the lock.

    The first look leaves a folder that is refused untouched. That matters where locks do not reach other hosts,
    since taking one there stops its owner.
    """
    with preferring_busy(store):
        refuse_if_taken()
    lock = FolderLock(store, is_run=is_run, create=create)
    try:
        refuse_if_taken()
        yield lock
    finally:
        lock.close()


@contextmanager
def preferring_busy(store: Store) -> Iterator[None]:
    """Turn the refusal of a folder into a BusyError if a live writer holds it, since that is the cause to report."""
    try:
        yield
    except (StorageError, BusyError):
        raise
    except CheckpointError:
        if beside := _lock_beside(store):
            beside[0].refuse_if_locked([beside[1]], store.location)
        refuse_if_busy(store)
        if run := _run_around(store):
            run.refuse_if_locked([RUN_LOCK], run.location)
        raise


def refuse_if_busy(store: Store) -> None:
    """Raise BusyError if a live writer holds a lock inside this folder. It changes nothing."""
    store.refuse_if_locked([RUN_LOCK, *TOP_LOCKS], store.location)


def _lock_beside(store: Store) -> tuple[Store, str] | None:
    """Give the place of a staged export's lock, wherever an export could be staged."""
    parent, name = store.resolved().split()
    return (parent, f".{name}{EXPORT_LOCK}") if name and parent.may_move_folder(name) else None


def _run_around(store: Store) -> Store | None:
    """Give the run in which this folder is a checkpoint, finished or not, which that run's writer may change."""
    run, name = store.resolved().split()
    if step_in_name(name) is None or run.size(RUN_LOCK) is None:
        return None
    found = occupancy_of(store)
    return run if found.manifest or found.marker else None


def _remove_empty_home(store: Store) -> None:
    with suppress(StorageError):  # An empty hidden folder that stays is only litter.
        store.remove_folder(HOME)

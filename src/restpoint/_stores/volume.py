"""A mount whose writes last only once they are committed, and that shows others' writes only after a reload."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

from restpoint._errors import StorageError
from restpoint._stores.base import Listing, WriterLock
from restpoint._stores.local import LocalStore
from restpoint._stores.mounts import Mount


class Volume(Protocol):
    """What restpoint needs of a Modal Volume."""

    def commit(self) -> object: ...
    def reload(self) -> object: ...


@contextmanager
def _gate(mode: int) -> Iterator[None]:
    """Let many threads and ranks use files, or one commit or reload, which fail while any of them has a file open.

    There is one gate for the container, since two stores may lie on one volume.
    """
    with open(os.path.join(tempfile.gettempdir(), f"restpoint-{os.getuid()}-volumes.lock"), "ab") as file:
        fcntl.flock(file, mode)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough, if a loader's worker was forked meanwhile.


class VolumeStore(LocalStore):
    """A folder on a volume, which it commits and reloads as needed."""

    def __init__(self, volume: Volume, path: str) -> None:
        super().__init__(path)
        self._volume = volume
        self._top = self.location
        self._call("reload", volume.reload)

    @property
    def mount(self) -> Mount:
        return Mount("fuse.volume")  # Like a bucket's mount, whatever the container's table says.

    def exists(self) -> bool:
        with _gate(fcntl.LOCK_SH):
            return super().exists()

    def list(self, folder: str = "") -> Listing:
        if self.locate(folder) == self._top:  # Every look at a run or a checkpoint starts here.
            self._call("reload", self._volume.reload)
        with _gate(fcntl.LOCK_SH):
            return super().list(folder)

    def size(self, key: str) -> int | None:
        with _gate(fcntl.LOCK_SH):
            return super().size(key)

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        with _gate(fcntl.LOCK_SH):
            return super().read(key, start, length)

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        with _gate(fcntl.LOCK_SH):
            return super().read_into(key, start, buffer)

    def keeping_files_open(self) -> AbstractContextManager[None]:
        return nullcontext()  # A commit or a reload may come between two reads.

    def write(self, key: str, size: int, chunks: Iterable[bytes | memoryview], *, transient: bool = False) -> None:
        with _gate(fcntl.LOCK_SH):
            super().write(key, size, chunks, transient=transient)

    def publish(self, key: str, data: bytes, *, replace: bool = False) -> bool:
        with _gate(fcntl.LOCK_SH):
            published = super().publish(key, data, replace=replace)
        if published:
            self.sync([])
        return published

    def sync(self, folders: Iterable[str]) -> None:
        self._call("commit", self._volume.commit)

    def delete(self, key: str) -> None:
        with _gate(fcntl.LOCK_SH):
            super().delete(key)

    def rename(self, source: str, target: str) -> bool:
        return False  # It would not be durable without a commit.

    def remove_folder(self, folder: str) -> None:
        with _gate(fcntl.LOCK_SH):
            super().remove_folder(folder)

    def acquire_lock(self, key: str, subject: str, *, also: Sequence[str] = ()) -> WriterLock:
        self._call("reload", self._volume.reload)
        return _CommittingLock(super().acquire_lock(key, subject, also=also), self)

    def _call(self, action: str, call: Callable[[], object]) -> None:
        with _gate(fcntl.LOCK_EX):
            try:
                call()
            except Exception as error:  # The client raises RuntimeError, and errors of its own.
                advice = " Keep logs and other open files on another volume." if "open files" in str(error) else ""
                raise StorageError(
                    f"Could not {action} the volume of {self._top}: {str(error).rstrip('.')}.{advice}"
                ) from error


class _CommittingLock:
    """A lock that commits the volume when it is released, since deletes are not committed one by one."""

    fenced = False

    def __init__(self, lock: WriterLock, store: VolumeStore) -> None:
        self._lock, self._store = lock, store

    def check(self, *, confirm: bool = True) -> None:
        self._lock.check(confirm=confirm)

    def release(self, *, remove: bool = False) -> None:
        self._lock.release(remove=remove)
        self._store.sync([])

"""A mount whose writes last only once they are committed, and that shows others' writes only after a reload."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from restpoint._errors import StorageError
from restpoint._stores.base import Listing, WriterLock
from restpoint._stores.local import LocalStore
from restpoint._stores.mounts import Mount


class Volume(Protocol):
    """What restpoint needs of a Modal Volume."""

    def commit(self) -> object: ...
    def reload(self) -> object: ...


class _Gate:
    """Lets many threads use files, or one commit or reload. Those two fail while a file is open, and hide the rest."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._users = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._users)
            yield


_gate = _Gate()
"""One for the process, since two stores may lie on one volume."""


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
        with _gate.shared():
            return super().exists()

    def list(self, folder: str = "") -> Listing:
        if self.locate(folder) == self._top:  # Every look at a run or a checkpoint starts here.
            self._call("reload", self._volume.reload)
        with _gate.shared():
            return super().list(folder)

    def size(self, key: str) -> int | None:
        with _gate.shared():
            return super().size(key)

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        with _gate.shared():
            return super().read(key, start, length)

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        with _gate.shared():
            return super().read_into(key, start, buffer)

    def write(self, key: str, size: int, chunks: Iterable[bytes | memoryview], *, transient: bool = False) -> None:
        with _gate.shared():
            super().write(key, size, chunks, transient=transient)

    def publish(self, key: str, data: bytes, *, replace: bool = False) -> bool:
        with _gate.shared():
            published = super().publish(key, data, replace=replace)
        if published:
            self.sync([])
        return published

    def sync(self, folders: Iterable[str]) -> None:
        self._call("commit", self._volume.commit)

    def delete(self, key: str) -> None:
        with _gate.shared():
            super().delete(key)

    def remove_folder(self, folder: str) -> None:
        with _gate.shared():
            super().remove_folder(folder)

    def acquire_lock(self, key: str, subject: str, *, also: Sequence[str] = ()) -> WriterLock:
        self._call("reload", self._volume.reload)
        return _CommittingLock(super().acquire_lock(key, subject, also=also), self)

    def _call(self, action: str, call: Callable[[], object]) -> None:
        with _gate.alone():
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

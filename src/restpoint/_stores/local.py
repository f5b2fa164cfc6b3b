"""Disks and mounts. Rename, direct I/O and folder fsync are used where they work, and needed nowhere."""

import ctypes
import errno
import fcntl
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from restpoint._stores.base import Claim, Listing, Store
from restpoint._stores.faults import UNSUPPORTED, reporting

PAGE = 4096
_DIRECT = getattr(os, "O_DIRECT", 0)
_DIRECT_FROM = 1 << 20


class LocalStore(Store):
    appendable = True

    def __init__(self, path: str) -> None:
        self.location = os.path.abspath(os.path.expanduser(path))

    def child(self, key: str) -> "LocalStore":
        return self._at(self.locate(key))

    def split(self) -> tuple["LocalStore", str]:
        parent, name = os.path.split(self.location)
        return self._at(parent), name

    def _at(self, path: str) -> "LocalStore":
        """A store of the same kind and settings, at another root."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), location=path)
        return other

    def exists(self) -> bool:
        """Whether the root is there, as a folder or a file."""
        with reporting("look at", self.location), suppress(FileNotFoundError, NotADirectoryError):
            os.stat(self.location)
            return True
        return False

    def list(self, folder: str = "") -> Listing:
        listing = Listing()
        path = self.locate(folder)
        with reporting("list", path), suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as found:
            for item in found:
                # A writer may delete a file between the listing and the look at its size.
                with suppress(FileNotFoundError):
                    if item.is_dir():
                        listing.folders.append(item.name)
                    elif item.is_file():
                        listing.files[item.name] = item.stat().st_size
        listing.folders.sort()
        return listing

    def size(self, key: str) -> int | None:
        path = self.locate(key)
        with reporting("look at", path), suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(path)
            return status.st_size if stat.S_ISREG(status.st_mode) else None
        return None

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        path = self.locate(key)
        with reporting("read", path), open(path, "rb") as file:
            left = max(0, os.fstat(file.fileno()).st_size - start)
            file.seek(start)
            return file.read(left if length is None else min(length, left))

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        path = self.locate(key)
        done = 0
        with reporting("read", path), _File(path, os.O_RDONLY) as file:
            while done < len(buffer) and (count := file.read_into(start + done, buffer[done:])):
                done += count
        return done

    def write(self, key: str, size: int, pieces: Iterable[bytes | memoryview], *, transient: bool = False) -> None:
        path = self.locate(key)
        with reporting("write", path):
            self._make_folder(os.path.dirname(path))
            _write_file(path, pieces)

    def publish(self, key: str, data: bytes, *, replace: bool = False) -> bool:
        path = self.locate(key)
        folder, name = os.path.split(path)
        with reporting("write", path):
            if not replace and os.path.lexists(path):
                return False
            self._make_folder(folder)
            draft = os.path.join(folder, draft_name(name))
            try:
                _write_file(draft, [data])
                renamed = _rename(draft, path)
            except BaseException:
                with suppress(OSError):  # The first error is the one to report.
                    os.unlink(draft)
                raise
            if not renamed:
                os.unlink(draft)
                _write_file(path, [data])
            _sync_folder(folder)
        return True

    def append(self, key: str, data: bytes, *, durable: bool) -> None:
        path = self.locate(key)
        with reporting("append to", path), _File(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as file:
            file.write(memoryview(data))
            if durable:
                file.sync()

    def sync(self, folders: Iterable[str]) -> None:
        for folder in folders:
            with reporting("sync", self.locate(folder)), suppress(FileNotFoundError):
                _sync_folder(self.locate(folder))

    def delete(self, key: str) -> None:
        path = self.locate(key)
        with reporting("delete", path), suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)

    def remove_folder(self, folder: str) -> None:
        path = self.locate(folder)
        with reporting("remove", path):
            try:
                os.rmdir(path)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise

    def claim(self, key: str, subject: str) -> Claim:
        from restpoint._stores.lock import FileClaim  # Readers are spared filelock's import time.

        path = self.locate(key)
        with reporting("write to", subject):
            self._make_folder(os.path.dirname(path))
            return FileClaim(path, subject)

    def _make_folder(self, path: str) -> None:
        """Create a folder and those above it, each durably."""
        if not os.path.isdir(path):
            parent = os.path.dirname(path)
            if not os.path.lexists(parent):
                self._make_folder(parent)
            os.makedirs(path, exist_ok=True)
            _sync_folder(parent)


def draft_name(name: str) -> str:
    """The name under which `publish` writes a file before it is renamed. A crash can leave one behind."""
    return f".{name}.draft"


class _File:
    """A descriptor that moves large page-aligned buffers past the page cache."""

    def __init__(self, path: str, flags: int) -> None:
        self._fd = os.open(path, flags, 0o666)
        self._can_direct = bool(_DIRECT)
        self._direct = False

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._fd)

    def write(self, data: memoryview, position: int = 1) -> None:
        while data:
            direct = self._choose_direct(position, data)
            try:
                count = os.write(self._fd, data[: len(data) - len(data) % PAGE] if direct else data)
            except OSError as error:
                self._give_up_direct(error)
                continue
            data, position = data[count:], position + count

    def read_into(self, position: int, buffer: memoryview) -> int:
        while True:
            direct = self._choose_direct(position, buffer)
            try:
                return os.preadv(self._fd, [buffer[: len(buffer) - len(buffer) % PAGE] if direct else buffer], position)
            except OSError as error:
                self._give_up_direct(error)

    def sync(self) -> None:
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync alone leaves the data in the drive's cache.
            with suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_FULLFSYNC)
        os.fsync(self._fd)

    def _choose_direct(self, position: int, buffer: memoryview) -> bool:
        wanted = self._can_direct and len(buffer) >= _DIRECT_FROM and position % PAGE == 0 and _aligned(buffer)
        if wanted != self._direct:
            try:
                fcntl.fcntl(self._fd, fcntl.F_SETFL, _DIRECT if wanted else 0)
                self._direct = wanted
            except OSError as error:
                if self._direct or error.errno not in UNSUPPORTED:
                    raise
                self._can_direct = False
        return self._direct

    def _give_up_direct(self, error: OSError) -> None:
        if not self._direct or error.errno not in UNSUPPORTED:
            raise error
        self._can_direct = False


def _aligned(buffer: memoryview) -> bool:
    return not buffer.readonly and ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % PAGE == 0


def _write_file(path: str, pieces: Iterable[bytes | memoryview]) -> None:
    with _File(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
        position = 0
        for piece in pieces:
            file.write(memoryview(piece), position)
            position += len(piece)
        file.sync()


def _rename(source: str, target: str) -> bool:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno in UNSUPPORTED:
            return False
        # NFS can report a failure after it has done the rename.
        if os.path.lexists(source) or not os.path.lexists(target):
            raise
    return True


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)

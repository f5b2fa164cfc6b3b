"""The store for disks and mounts. It uses rename, locks, links, direct I/O and folder fsync, and needs none of them."""

import copy
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from typing_extensions import Self

from restpoint._errors import BrokenLinkError, NotFoundError
from restpoint._stores import files, moves, parallel_write
from restpoint._stores.base import FolderMoves, Listing, Store, WriterLock
from restpoint._stores.faults import UNSUPPORTED, passing_through, reporting
from restpoint._stores.files import File, OpenFiles
from restpoint._stores.mounts import Mount, mount_of


class LocalStore(Store):
    """A folder on a disk or a mount."""

    def __init__(self, path: str) -> None:
        self.location = os.path.abspath(os.path.expanduser(path))
        self._mount: Mount | None = None
        self._open_files = OpenFiles()

    @property
    def mount(self) -> Mount:
        if self._mount is None:
            self._mount = mount_of(self.location)
        return self._mount

    @property
    def appendable(self) -> bool:
        return self.mount.posix

    def child(self, key: str) -> Self:
        return self._at(self.locate(key))

    def split(self) -> tuple[Self, str]:
        parent, name = os.path.split(self.location)
        return self._at(parent), name

    def resolved(self) -> Self:
        return self._at(os.path.realpath(self.location))

    def _at(self, path: str) -> Self:
        """Make a store of the same kind and settings, at another root."""
        other = copy.copy(self)
        other.location, other._mount, other._open_files = path, None, OpenFiles()
        return other

    def exists(self) -> bool:
        """Tell whether the root is there, as a folder or a file."""
        with reporting("look at", self.location), suppress(FileNotFoundError, NotADirectoryError):
            os.stat(self.location)
            return True
        return False

    def require_reachable(self, key: str = "") -> None:
        path = self.locate(key)
        while not os.path.lexists(path):
            path = os.path.dirname(path)
        if os.path.islink(path) and not os.path.exists(path):
            raise BrokenLinkError(
                f"{path} is a link to {os.path.realpath(path)}, which cannot be reached. Mount its disk or, if that "
                "is gone for good, remove the link."
            )

    def list(self, folder: str = "") -> Listing:
        listing = Listing()
        path = self.locate(folder)
        with reporting("list", path), suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as found:
            for item in found:
                if item.name == "lost+found" and not os.access(item.path, os.R_OK):  # Every ext4 volume has one.
                    continue
                # A writer may delete a file between the listing and the look at its size.
                with suppress(FileNotFoundError):
                    if item.is_symlink() and not os.path.exists(item.path):
                        listing.broken_links.append(item.name)
                    elif item.is_dir():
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
        with reporting("read", path):
            return self._open_files.read_into(path, start, buffer)

    def keeping_files_open(self) -> AbstractContextManager[None]:
        """Let `read_into` reuse its descriptors within this block. On NFS, each open is a trip to the server."""
        return self._open_files.kept()

    def write(self, key: str, size: int, chunks: Iterable[bytes | memoryview], *, transient: bool = False) -> None:
        path = self.locate(key)
        with reporting("write", path):
            files.make_folder(os.path.dirname(path))
            files.write_file(path, passing_through(chunks))

    def write_staged(self, key: str, size: int, chunks: Iterable[memoryview], *, transient: bool = False) -> None:
        if size < parallel_write.LEAST_SIZE or not self.mount.posix:
            return self.write(key, size, chunks, transient=transient)
        path, allocate = self.locate(key), self.mount.extends_one_write_at_a_time
        with reporting("write", path):
            files.make_folder(os.path.dirname(path))
            return parallel_write.write_file(
                path, size, passing_through(chunks), transient=transient, allocate=allocate
            )

    def publish(self, key: str, data: bytes, *, replace: bool = False) -> bool:
        path = self.locate(key)
        folder = os.path.dirname(path)
        with reporting("write", path):
            if not replace and os.path.lexists(path):
                return False
            files.make_folder(folder)
            if replace:
                _replace(path, [data], lambda: data)
            elif not _create(path, data):
                return False
            files.sync_folder(folder)
        return True

    def publish_pieces(self, key: str, pieces: Iterable[bytes]) -> None:
        if not self.appendable:
            return super().publish_pieces(key, pieces)
        path = self.locate(key)
        with reporting("write", path):
            files.make_folder(os.path.dirname(path))
            _replace(path, pieces, Path(_draft_of(path)).read_bytes)
            return files.sync_folder(os.path.dirname(path))

    def append(self, key: str, data: bytes, *, durable: bool) -> None:
        path = self.locate(key)
        with reporting("append to", path):
            try:
                with File(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as file:
                    file.write(memoryview(data))
                    if durable:
                        file.sync()
                return
            except OSError as error:
                if error.errno not in UNSUPPORTED and error.errno != errno.ESPIPE:
                    raise
        with suppress(NotFoundError):  # A mount that passed for a disk.
            data = self.read(key) + data
        self.publish(key, data, replace=True)

    def sync(self, folders: Iterable[str]) -> None:
        for folder in folders:
            with reporting("sync", self.locate(folder)), suppress(FileNotFoundError):
                files.sync_folder(self.locate(folder))

    def delete(self, key: str) -> None:
        path = self.locate(key)
        with reporting("delete", path), suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)

    def rename(self, source: str, target: str) -> bool:
        path = self.locate(target)
        with reporting("rename", self.locate(source)):
            if renamed := files.rename_over(self.locate(source), path):
                files.sync_folder(os.path.dirname(path))
        return renamed

    def remove_folder(self, folder: str) -> None:
        path = self.locate(folder)
        with reporting("remove", path):
            try:
                os.rmdir(path)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise

    def may_move_folder(self, name: str) -> bool:
        path = self.locate(name)
        if os.path.ismount(path) or os.path.islink(path) or not self.mount.posix:
            return False
        return not os.path.isdir(self.location) or os.access(self.location, os.W_OK)

    def folder_moves(self, name: str) -> FolderMoves:
        if not self.may_move_folder(name):
            return "none"
        with reporting("write to", self.location):
            files.make_folder(self.location)
        return moves.probe(self.location)

    def move_folder(self, source: str, target: str, *, exchange: bool = False) -> None:
        with reporting("move a folder to", self.locate(target)):
            moves.move(self.locate(source), self.locate(target), exchange=exchange)

    def link_tree(self, source: str, target: str, *, skip: Collection[str]) -> None:
        with reporting("carry over the files of", self.locate(source)):
            moves.link_tree(self.locate(source), self.locate(target), skip)

    def remove_tree(self, folder: str) -> None:
        path = self.locate(folder)
        with reporting("remove", path):
            if os.path.islink(path):
                os.unlink(path)
            elif os.path.lexists(path):
                shutil.rmtree(path)

    def acquire_lock(self, key: str, subject: str, *, also: Sequence[str] = ()) -> WriterLock:
        from restpoint._stores.lock import lock_on_disk  # Only writers need it, so readers start sooner.

        with reporting("write to", subject):
            return lock_on_disk(self, key, subject, also, self.mount)

    def refuse_if_locked(self, keys: Sequence[str], subject: str) -> None:
        from restpoint._stores.lock import refuse_if_held

        for key in keys:
            refuse_if_held(self, key, subject)


def draft_name(name: str) -> str:
    """Give the start of the name under which `publish` first writes a file. A crash can leave one behind."""
    return f".{name}.draft"


def _draft_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, draft_name(name))


def _replace(path: str, pieces: Iterable[bytes], whole: Callable[[], bytes]) -> None:
    draft = _draft_of(path)
    try:
        files.write_file(draft, pieces)
        if files.rename_over(draft, path):
            return
    except BaseException:
        with suppress(OSError):  # The first error is the one to report.
            os.unlink(draft)
        raise
    files.write_file(path, [whole()])  # A kill can tear this, so the whole draft stays until it is done.
    os.unlink(draft)


def _create(path: str, data: bytes) -> bool:
    draft = f"{_draft_of(path)}-{secrets.token_hex(4)}"  # Rivals for one name must not share a draft.
    try:
        files.write_file(draft, [data])
        if not files.link_new(draft, path):
            files.write_file(path, [data], new=True)
    except FileExistsError:
        return False
    finally:
        with suppress(OSError):  # A draft is only litter.
            os.unlink(draft)
    return True

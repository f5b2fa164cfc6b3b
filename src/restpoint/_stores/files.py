"""System calls on single files, each with a way round for mounts that lack it. They raise OSError."""

import ctypes
import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from restpoint._stores.faults import UNSUPPORTED

PAGE = 4096
_DIRECT = getattr(os, "O_DIRECT", 0)
_DIRECT_FROM = 1 << 20
_NO_FSYNC = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
_AT_FDCWD = -100


class File:
    """A descriptor that moves large page-aligned buffers past the page cache."""

    def __init__(self, path: str, flags: int) -> None:
        self._fd = os.open(path, flags, 0o666)
        self._can_direct = bool(_DIRECT)
        self._direct = False

    def __enter__(self) -> "File":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            os.close(self._fd)  # NFS and bucket mounts report a failed write only here.
        except OSError:
            if error is None:
                raise

    def write(self, data: memoryview, position: int = 1) -> None:
        while data:
            direct = self._choose_direct(position, data)
            try:
                count = os.write(self._fd, data[: len(data) - len(data) % PAGE] if direct else data)
            except OSError as error:
                self._give_up_direct(error)
                continue
            data, position = data[count:], position + count

    def close(self) -> None:
        """Close a file that was only read, so that a failure here loses nothing."""
        with suppress(OSError):
            os.close(self._fd)

    def write_at(self, position: int, data: memoryview) -> None:
        os.lseek(self._fd, position, os.SEEK_SET)
        self.write(data, position)

    def allocate(self, size: int) -> None:
        os.posix_fallocate(self._fd, 0, size)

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
        try:
            os.fsync(self._fd)
        except OSError as error:
            if error.errno not in _NO_FSYNC:
                raise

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
        # EFAULT is how the kernel refuses memory that it cannot pin, as some drivers' page-locked memory is.
        if not self._direct or error.errno not in (*UNSUPPORTED, errno.EFAULT):
            raise error
        self._can_direct = False


class OpenFiles:
    """Reads ranges of files. Within `kept`, each read leaves its descriptor for the next, whichever thread makes it."""

    def __init__(self) -> None:
        self._idle: list[tuple[str, File]] = []
        self._keepers: list[None] = []

    @contextmanager
    def kept(self) -> Iterator[None]:
        self._keepers.append(None)
        try:
            yield
        finally:
            self._keepers.pop()
            self._close_unless_kept()

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        """Fill the buffer from `start`, and return the count; less only where the file ends."""
        if (file := self._take(path)) is not None:
            with suppress(OSError):  # On NFS, a deleted file's descriptor goes stale. Only a new open says why.
                return self._read(path, file, start, buffer)
        return self._read(path, File(path, os.O_RDONLY), start, buffer)

    def _take(self, path: str) -> File | None:
        with suppress(IndexError):
            its_path, file = self._idle.pop()
            if its_path == path:
                return file
            file.close()
        return None

    def _read(self, path: str, file: File, start: int, buffer: memoryview) -> int:
        done = 0
        try:
            while done < len(buffer) and (count := file.read_into(start + done, buffer[done:])):
                done += count
        except BaseException:
            file.close()
            raise
        self._idle.append((path, file))
        self._close_unless_kept()
        return done

    def _close_unless_kept(self) -> None:
        with suppress(IndexError):
            while not self._keepers:
                self._idle.pop()[1].close()


def _aligned(buffer: memoryview) -> bool:
    return not buffer.readonly and ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % PAGE == 0


def create(path: str, *, new: bool = False) -> File:
    """Open an empty file for writing. With `new`, raises FileExistsError rather than overwrite."""
    flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if new else os.O_TRUNC)
    try:
        return File(path, flags)
    except OSError as error:
        if new or error.errno not in UNSUPPORTED or not os.path.lexists(path):
            raise
        os.unlink(path)  # mountpoint-s3 overwrites nothing by default.
        return File(path, flags)


def write_file(path: str, chunks: Iterable[bytes | memoryview], *, new: bool = False) -> None:
    """Write in order from the first byte, and fsync. `new` is as for `create`."""
    with create(path, new=new) as file:
        position = 0
        for chunk in chunks:
            file.write(memoryview(chunk), position)
            position += len(chunk)
        file.sync()


def rename_over(source: str, target: str) -> bool:
    """Rename a file over another, or return False if the mount cannot rename."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno in UNSUPPORTED:
            return False
        # NFS can report a failure after it has done the rename.
        if os.path.lexists(source) or not os.path.lexists(target):
            raise
    return True


def link_new(source: str, target: str) -> bool:
    """Give a file a second name, or raise FileExistsError. False if the mount has no hard links."""
    try:
        os.link(source, target)
    except FileExistsError:
        if not os.path.samefile(source, target):  # As with rename, NFS may have done it.
            raise
    except OSError as error:
        if error.errno not in UNSUPPORTED and error.errno != errno.EIO:  # EIO is how some FUSE mounts refuse.
            raise
        return False
    return True


def exchange(first: str, second: str) -> None:
    """Swap two names in one step."""
    libc = ctypes.CDLL(None, use_errno=True)
    one, other = os.fsencode(first), os.fsencode(second)
    swap = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS.
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, swap)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(one, other, swap)
    else:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def sync_folder(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # A folder that we may write in but not list.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def make_folder(path: str) -> None:
    """Create a folder and those above it, each durably."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        if not os.path.lexists(parent):
            make_folder(parent)
        os.makedirs(path, exist_ok=True)
        sync_folder(parent)

"""Files as the format layer sees them: named runs of bytes, with or without checksums."""

import json
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import xxhash

from restpoint._errors import DamagedError, NotFoundError

BLOCK = 4 << 20
"""How many bytes one checksum covers, in the files that we write."""

JSON_LIMIT = 100_000_000
_WIPE_ON_FORK = 18


class ByteSource(Protocol):
    """The reading half of a store."""

    def locate(self, key: str) -> str: ...
    def size(self, key: str) -> int | None: ...
    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes: ...
    def read_into(self, key: str, start: int, buffer: memoryview) -> int: ...


class MemorySource:
    """Bytes in memory that pose as one file, whatever key is asked for.

    `data` may be a function, which is called for each read, so that the caller decides how long the bytes are kept;
    `size` must then be given. With `beside`, messages locate the file in that source.
    """

    def __init__(
        self,
        data: bytes | memoryview | Callable[[], bytes | memoryview],
        size: int | None = None,
        *,
        beside: ByteSource | None = None,
    ) -> None:
        self._data = data
        self._size = len(self._view()) if size is None else size
        self._beside = beside

    def blob(self, key: str) -> "Blob":
        """Give the bytes as a file called `key`."""
        return Blob(self, key, self._size)

    def locate(self, key: str) -> str:
        return key if self._beside is None else self._beside.locate(key)

    def size(self, key: str) -> int:
        return self._size

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        return bytes(self._view()[start:][:length])

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        data = self._view()[start : start + len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def _view(self) -> memoryview:
        return memoryview(self._data() if callable(self._data) else self._data)


class Blob:
    """A file of a known size. With `checksums`, one for each `block` bytes, no byte is handed out unchecked."""

    def __init__(
        self, source: ByteSource, key: str, size: int, checksums: Sequence[str] | None = None, block: int = BLOCK
    ) -> None:
        self.source = source
        self.key = key
        self.size = size
        self.checksums = checksums
        self.block = block
        self.alone = False
        """Whether the file stands for itself, so that a fault in it says nothing of the folder around it."""
        self.require_present: Callable[[str], None] | None = None
        """Gets the key before the file is called damaged, and raises if the checkpoint has merely gone."""

    def __str__(self) -> str:
        return self.source.locate(self.key)

    @property
    def remote(self) -> bool:
        return bool(getattr(self.source, "remote", False))

    def damaged(self, cause: str) -> DamagedError:
        """Make the error for this file. `cause` goes on from the file's name, as "is missing" does."""
        if self.require_present:
            self.require_present(self.key)
        if self.alone:
            return DamagedError(f"{self} {cause}.")
        return DamagedError(f"{self.source.locate('')} is damaged: {self.key} {cause}.")

    def check_size(self, found: int | None) -> None:
        """Raise DamagedError unless the size found is the recorded one. None means that the file is missing."""
        if found is None:
            raise self.damaged("is missing")
        if found < self.size:
            raise self.damaged(f"has {found:,} of {self.size:,} bytes")
        if found > self.size:
            raise self.damaged(f"has {found:,} bytes, where {self.size:,} were written")

    def window(self, start: int, stop: int) -> tuple[int, int]:
        """Give the range to `fetch` for these bytes: whole blocks if they must be checked, or else whole pages."""
        unit = mmap.PAGESIZE if self.checksums is None else self.block
        return start - start % unit, min(self.size, stop + -stop % unit)

    def fetch(self, start: int, buffer: memoryview) -> None:
        """Fill the buffer with a range that `window` gave, and check it."""
        try:
            count = self.source.read_into(self.key, start, buffer)
        except NotFoundError:
            raise self.damaged("is missing") from None
        self._check(start, len(buffer), buffer[:count])

    def borrow(self, start: int, length: int) -> memoryview | None:
        """Do as `fetch` does, but read-only and without a copy. Give None if the source has no `lend` method."""
        if (lend := getattr(self.source, "lend", None)) is None:
            return None
        try:
            data: memoryview = lend(self.key, start, length)
        except NotFoundError:
            raise self.damaged("is missing") from None
        self._check(start, length, data)
        return data

    def _check(self, start: int, length: int, data: memoryview) -> None:
        if len(data) < length:
            self.check_size(self.source.size(self.key))
            raise self.damaged(f"ends at byte {start + len(data):,} of {self.size:,}")
        if self.checksums is not None:
            for offset in range(0, length, self.block):
                block = data[offset : offset + self.block]
                if checksum(block) != self.checksums[(start + offset) // self.block]:
                    first = start + offset
                    raise self.damaged(f"fails its checksum in bytes {first:,} to {first + len(block):,}")

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        stop = self.size if length is None else start + length
        if stop > self.size:
            raise self.damaged(f"is cut off: it has {self.size:,} bytes, and needs at least {stop:,}")
        first, last = (start, stop) if self.checksums is None else self.window(start, stop)
        buffer = memoryview(bytearray(last - first))
        if buffer:
            self.fetch(first, buffer)
        return bytes(buffer[start - first : stop - first])

    def json(self) -> Any:
        """Parse the file as JSON, in any encoding that an editor may have saved it in."""
        if self.size > JSON_LIMIT:
            raise self.damaged(f"has {self.size:,} bytes, past the limit of {JSON_LIMIT:,} for a JSON file")
        data = self.read()
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            raise self.damaged(sniff_failed_download(data) or f"is not valid JSON ({error})") from None


def blob_at(source: ByteSource, key: str) -> Blob:
    """Give a file for which there are no checksums, or raise NotFoundError."""
    size = source.size(key)
    if size is None:
        raise NotFoundError(f"There is no file {source.locate(key)}.")
    return Blob(source, key, size)


def sniff_failed_download(head: bytes) -> str | None:
    """Say what a file really is, if its first bytes show one of the usual failed downloads."""
    text = head[:256].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not head:
        return "is empty"
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "is a web page, probably the error page of a failed download"
    return None


def checksum(data: bytes | memoryview) -> str:
    """Hash one block with XXH3-64."""
    return xxhash.xxh3_64_hexdigest(data)


def checksums_of(data: bytes | memoryview) -> list[str]:
    """Hash each block of a file's content."""
    view = memoryview(data)
    return [checksum(view[start : start + BLOCK]) for start in range(0, len(view), BLOCK)]


def aligned_buffer(size: int) -> memoryview:
    """Allocate page-aligned memory, as direct I/O needs. It costs nothing until it is touched."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # If forked loader workers shared these pages, the next write to each would fault and copy it.
    for advice in (mmap.MADV_HUGEPAGE, _WIPE_ON_FORK) if sys.platform == "linux" else ():
        with suppress(OSError):  # Only advice, which some kernels do not take.
            memory.madvise(advice)
    return memoryview(memory)[:size]


def is_safe_key(key: str) -> bool:
    """Tell whether a name that was read from a file stays inside its folder."""
    return "\\" not in key and "\0" not in key and all(part not in ("", ".", "..") for part in key.split("/"))

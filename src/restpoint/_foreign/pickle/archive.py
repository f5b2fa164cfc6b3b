"""The zip container of torch.save: where its members lie, and their CRCs."""

import io
import struct
import zipfile
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial

from zlib_ng import zlib_ng as zlib  # Its CRC is many times faster than a disk; the standard library's is not.

from restpoint._foreign.pickle.unpickle import SIZE_LIMIT
from restpoint._format.blobs import Blob
from restpoint._format.spans import Span

MAGIC = b"PK\x03\x04"
_EDGE = 4096


class Archive:
    """A zip that is a whole file or, in a DCP, a range of one."""

    def __init__(self, blob: Blob, start: int, size: int) -> None:
        self.blob = blob
        self._start = start
        self._size = size
        self._starts: dict[str, int] = {}
        self._range = _Range(blob, start, size)
        try:
            with zipfile.ZipFile(self._range) as directory:
                self.members = {info.filename: info for info in directory.infolist() if not info.is_dir()}
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, IndexError, struct.error) as error:
            raise blob.damaged(f"is cut off, or its zip directory is broken ({str(error)[:100]})") from None
        end = 0
        for info in sorted(self.members.values(), key=lambda info: info.header_offset):
            if info.header_offset < end:
                raise blob.damaged(f"has wrong offsets: {info.filename} overlaps the member before it")
            end = info.header_offset + 30 + info.compress_size
        if end > size:
            raise blob.damaged(f"is cut off: its zip has {size:,} bytes, and needs at least {end:,}")
        self.has_crcs = any(info.CRC for info in self.members.values())
        """False after torch.serialization.set_crc32_options(False), which writes zeros."""

    def start_of(self, name: str) -> int:
        """Find where a member's bytes begin in the file, which only the member's own header says."""
        if name not in self._starts:
            info = self.members[name]
            header = self._range.at(info.header_offset, 30)
            first = info.header_offset + 30 + sum(struct.unpack("<HH", header[26:]))
            if not header.startswith(MAGIC) or first + info.compress_size > self._size:
                raise self.blob.damaged(f"has a broken zip header for {name}")
            self._starts[name] = self._start + first
        return self._starts[name]

    def is_compressed(self, name: str) -> bool:
        """Tell whether a member's bytes are not stored as they are."""
        info = self.members[name]
        return info.compress_type != zipfile.ZIP_STORED or info.compress_size != info.file_size

    def read(self, name: str) -> bytes:
        """Read a small member, and test its CRC."""
        info = self.members[name]
        if (size := max(info.file_size, info.compress_size)) > SIZE_LIMIT:
            raise self.blob.damaged(f"has a {name} of {size:,} bytes, past the limit of {SIZE_LIMIT:,} (100 MB)")
        data = self._range.at(self.start_of(name) - self._start, info.compress_size)
        if self.is_compressed(name):
            try:
                data = zlib.decompressobj(-15).decompress(data, info.file_size + 1)
            except zlib.error as error:  # type: ignore[misc]
                raise self.blob.damaged(f"has a {name} that does not unpack ({error})") from None
        if self.has_crcs and zlib.crc32(data) != info.CRC:
            raise self.blob.damaged(f"fails the zip CRC of {name}")
        return data

    def forget_edges(self) -> None:
        """Free the cached bytes: a DCP has an archive for each chunk of each tensor."""
        self._range.edges = []


class Crcs:
    """Sums an archive's members from spans that arrive in any order, so that one read serves other checks too.

    With `starts`, which are sorted positions in the file, it sums only the members in which one lies.
    """

    def __init__(self, archive: Archive, starts: Sequence[int] | None = None) -> None:
        self.blob = archive.blob
        self._archive = archive
        self._starts = starts
        self._parts: dict[str, list[tuple[int, int, int]]] = {}

    def spans(self) -> Iterator[Span]:
        """Yield the reads that the sums need."""
        archive, block = self._archive, self._archive.blob.block
        for name, info in archive.members.items():
            if self._starts is not None and not starts_within(self._starts, archive.start_of(name), info.file_size):
                continue
            if archive.is_compressed(name):
                archive.read(name)  # This tests its CRC.
                continue
            parts = self._parts[name] = []
            start = archive.start_of(name)
            stop = start + info.file_size
            while start < stop:
                cut = min(stop, start - start % block + block)
                yield Span(archive.blob, start, cut, partial(_note, parts, start))
                start = cut

    def failures(self) -> Iterator[str]:
        """Yield the names of the members that fail their CRC, once the spans are loaded."""
        for name, parts in self._parts.items():
            crc = 0
            for _, size, part in sorted(parts):
                crc = zlib.crc32_combine(crc, part, size)
            if crc != self._archive.members[name].CRC:
                yield name


def starts_within(starts: Sequence[int], first: int, size: int) -> bool:
    """Tell whether any of the sorted positions lies in the `size` bytes from `first`."""
    return bisect_left(starts, first) < bisect_left(starts, first + size)


def _note(parts: list[tuple[int, int, int]], start: int, data: memoryview) -> None:
    parts.append((start, len(data), zlib.crc32(data)))


class _Range(io.RawIOBase):
    """A range of a file, as zipfile reads it. Its many small reads fall at the ends, which are fetched once."""

    def __init__(self, blob: Blob, start: int, size: int) -> None:
        self._blob, self._start, self._size, self._position = blob, start, size, 0
        firsts = {0, max(0, size - _EDGE)}
        self.edges = [(first, blob.read(start + first, min(size, _EDGE))) for first in firsts]

    def at(self, position: int, count: int) -> bytes:
        for first, data in self.edges:
            if first <= position and position + count <= first + len(data):
                return data[position - first : position - first + count]
        return self._blob.read(self._start + position, count)

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)
        count = left if size is None or size < 0 else min(size, left)
        if count > SIZE_LIMIT // 4:
            raise self._blob.damaged(f"has a zip directory of {count:,} bytes, past the limit of {SIZE_LIMIT // 4:,}")
        self._position += count
        return self.at(self._position - count, count) if count else b""

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("the file is too short")  # zipfile expects this of a file.
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

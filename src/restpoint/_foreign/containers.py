"""The kinds of file of which other tools' checkpoints are made, and the checksums that each kind has."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from restpoint._foreign.folder import Folder
from restpoint._foreign.pickle.archive import Archive, Crcs
from restpoint._format.blobs import Blob
from restpoint._format.integrity import Check, ChecksumPass
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed
from restpoint._trees import leaves

ChunkStarts = Mapping[Blob, Sequence[int]]
"""A selection of tensors: for each file, the first bytes of their chunks in it, sorted."""


class Container:
    """One file of a checkpoint, or a few that are read as one."""

    @property
    def file_keys(self) -> Sequence[str]:
        """The keys of its files."""
        raise NotImplementedError

    def check_structure(self) -> None:
        """Raise DamagedError if its header, pickle or metadata cannot be read."""

    def archives(self, selection: ChunkStarts | None) -> Iterable[Archive]:
        """Open the zips in it that hold any of the selection, or all of them."""
        return ()

    def unguarded_as(self) -> str | None:
        """Name its format if that holds tensors with no checksums."""
        return None

    def unread(self, read: Collection[StoredTensor]) -> int:
        """Count the tensors in it that are not among `read`."""
        return 0


@dataclass(frozen=True)
class PlainFile(Container):
    """A file with no weights in it, such as a config or an index."""

    key: str

    @property
    def file_keys(self) -> Sequence[str]:
        return [self.key]


@dataclass(frozen=True)
class UnguardedFile(PlainFile):
    """A file of tensors in a format that has no checksums, such as safetensors. Its reader has checked the header."""

    format_name: str

    def unguarded_as(self) -> str | None:
        return self.format_name


@dataclass(frozen=True)
class TorchSaveFile(PlainFile):
    """A file that torch.save wrote. It is opened only when it is needed."""

    folder: Folder

    def check_structure(self) -> None:
        self.folder.torch_file(self.key)

    def archives(self, selection: ChunkStarts | None) -> Iterable[Archive]:
        wanted = selection is None or self.folder.blob(self.key) in selection
        archive = self.folder.torch_file(self.key).archive if wanted else None
        return [archive] if archive else []

    def unguarded_as(self) -> str | None:
        return None if self.folder.torch_file(self.key).archive else "torch.save's legacy stream"

    def unread(self, read: Collection[StoredTensor]) -> int:
        return self.folder.torch_file(self.key).count_unread(read)


class TorchSaveShards(Container):
    """Files that torch.save wrote on several ranks, whose tensors are read as parts of whole ones."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def accounted_for(self) -> Iterable[Any]:
        """Give the trees whose tensors are parts or copies of those that the entries have."""
        raise NotImplementedError

    @property
    def _files(self) -> list[TorchSaveFile]:
        return [TorchSaveFile(key, self.folder) for key in self.file_keys]

    def archives(self, selection: ChunkStarts | None) -> Iterable[Archive]:
        return [archive for file in self._files for archive in file.archives(selection)]

    def unguarded_as(self) -> str | None:
        return next(filter(None, (file.unguarded_as() for file in self._files)), None)

    def unread(self, read: Collection[StoredTensor]) -> int:
        trees = self.accounted_for() if self.file_keys else ()
        known = {*read, *(tensor for tree in trees for _, tensor in leaves(tree, StoredTensor))}
        return sum(file.unread(known) for file in self._files)


def crc_pass(containers: Sequence[Container], tensors: Iterable[StoredTensor] | None) -> ChecksumPass:
    """Plan the test of the zip CRCs over `tensors`, or over everything, in which case what has none is named too."""
    selection = None if tensors is None else _starts_of(tensors)
    archives = [archive for container in containers for archive in container.archives(selection)]
    sums = [Crcs(a, None if selection is None else selection[a.blob]) for a in archives if a.has_crcs]

    def results() -> Iterator[Check]:
        yield from _crc_results(sums)
        if selection is None:
            yield from _unguarded(containers, archives)

    return ChecksumPass((span for crcs in sums for span in crcs.spans()), results)


def _starts_of(tensors: Iterable[StoredTensor]) -> ChunkStarts:
    starts: dict[Blob, list[int]] = {}
    for chunk in (chunk for tensor in tensors for chunk in tensor.chunks):
        starts.setdefault(chunk.blob, []).append(chunk.start)
    return {blob: sorted(found) for blob, found in starts.items()}


def _crc_results(sums: Sequence[Crcs]) -> Iterator[Check]:
    failed: dict[Blob, list[str]] = {}
    for crcs in sums:
        for member in crcs.failures():
            failed.setdefault(crcs.blob, []).append(member)
    for blob, members in failed.items():
        yield Check("zip CRCs", "failed", str(blob.damaged(f"fails the zip CRC of {listed(members)}")))
    if sums and not failed:
        yield Check("zip CRCs", "passed", listed(dict.fromkeys(crcs.blob.key for crcs in sums)))


def _unguarded(containers: Sequence[Container], archives: Sequence[Archive]) -> Iterator[Check]:
    formats = {
        key: name for container in containers if (name := container.unguarded_as()) for key in container.file_keys
    }
    formats |= {archive.blob.key: "a zip saved with CRCs turned off" for archive in archives if not archive.has_crcs}
    for name in dict.fromkeys(formats.values()):
        keys = listed(key for key, its_format in formats.items() if its_format == name)
        yield Check("checksums", "not checked", f"{name} has none, so a changed value in {keys} would not show")

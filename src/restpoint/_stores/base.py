"""The one interface to storage: bytes by key, under a root.

A key is a relative path with forward slashes. A missing key raises NotFoundError; every other
failure raises StorageError, so that an outage is never taken for an empty or damaged run.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

FolderMoves = Literal["none", "rename", "exchange"]


@dataclass
class Listing:
    """One level of a folder: its files with their sizes, and its sub-folders."""

    files: dict[str, int] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    broken_links: list[str] = field(default_factory=list)
    """The symlinks that lead nowhere, as they do while their disk is not mounted."""


class WriterLock(Protocol):
    """The right to be a location's one writer."""

    @property
    def fenced(self) -> bool:
        """Whether earlier owners are surely gone. After a lease, one may wake and finish a write."""

    def check(self, *, confirm: bool = True) -> None:
        """Raise BusyError if the lock has passed to another process, or its folder is gone. Safe from any thread.

        It may ask the storage, which can block and raise StorageError in an outage.
        Without `confirm` it never asks: that is for steps that write nothing.
        """

    def release(self, *, remove: bool = False) -> None:
        """Give the lock up. With `remove`, its file goes too."""


class Store(ABC):
    """A folder on a disk, a prefix in a bucket, or a model on the Hub."""

    location: str
    """The root: an absolute path, or a URL. It holds no secret."""

    remote = False
    """Whether a request has enough latency that many should be made at once."""

    @property
    def appendable(self) -> bool:
        """Whether `append` works."""
        return False

    @abstractmethod
    def child(self, key: str) -> "Store":
        """Give the store whose root is the folder `key` of this one."""

    @abstractmethod
    def split(self) -> tuple["Store", str]:
        """Give the store above this one, and this one's name in it. The name is empty at the top."""

    def resolved(self) -> "Store":
        """Give the same store with symlinks followed, so that two locations can be compared."""
        return self

    def require_reachable(self, key: str = "") -> None:  # noqa: B027
        """Raise BrokenLinkError if the way to a key leads through a broken link, so that it only seems to be absent."""

    def locate(self, key: str) -> str:
        """Give the path or URL of a key, for messages."""
        return f"{self.location.rstrip('/')}/{key}" if key else self.location

    @abstractmethod
    def list(self, folder: str = "") -> Listing:
        """List what the folder holds. One that is not there holds nothing."""

    def walk(self, folder: str = "") -> dict[str, int]:
        """Give the size of every file below the folder, by its key from there."""
        listing = self.list(folder)
        sizes = dict(listing.files)
        for name in listing.folders:
            sizes |= {f"{name}/{key}": size for key, size in self.walk(join(folder, name)).items()}
        return sizes

    @abstractmethod
    def size(self, key: str) -> int | None:
        """Give the size of a file, or None if there is no such file."""

    @abstractmethod
    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Read up to `length` bytes from `start`; fewer only where the file ends."""

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        """Fill the buffer from `start`, and return the count; less only where the file ends. Thread-safe."""
        data = self.read(key, start, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    @abstractmethod
    def write(self, key: str, size: int, chunks: Iterable[bytes | memoryview], *, transient: bool = False) -> None:
        """Write a file of `size` bytes, in order. It is durable after the next `sync`; a crash may leave a part.

        A chunk stays valid until this returns, or, if `transient`, only until the next is asked for.
        An exception from `chunks` passes through unchanged.
        """

    def write_staged(self, key: str, size: int, chunks: Iterable[memoryview], *, transient: bool = False) -> None:
        """Do as `write` does, for chunks that are whole blocks but for the last, and in any order that is quicker.

        A crash may then leave a file of the full size that lacks its start.
        """
        self.write(key, size, chunks, transient=transient)

    @abstractmethod
    def publish(self, key: str, data: bytes, *, replace: bool = False) -> bool:
        """Write a small file that is durable on return, and appears whole where the storage can do that.

        Without `replace`, returns False and changes nothing if the key exists.
        """

    def publish_pieces(self, key: str, pieces: Iterable[bytes]) -> None:
        """Replace a file as `publish` does. The pieces may be read from that file. A disk never holds them all."""
        whole = io.BytesIO()
        whole.writelines(pieces)
        self.publish(key, whole.getvalue(), replace=True)

    def append(self, key: str, data: bytes, *, durable: bool) -> None:
        """Add to the end of a file, on a store that is `appendable`."""
        raise NotImplementedError(f"{self.location} cannot append")

    @abstractmethod
    def sync(self, folders: Iterable[str]) -> None:
        """Make durable what was written and deleted directly in these folders ("" is the root)."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete a file, if it is there."""

    def rename(self, source: str, target: str) -> bool:
        """Durably give a file another name in its folder, which needs no room. Return False if the storage cannot."""
        return False

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Remove a folder if it is there and empty."""

    def may_move_folder(self, name: str) -> bool:
        """Tell, without trying it, whether `folder_moves` could be other than "none"."""
        return False

    def folder_moves(self, name: str) -> FolderMoves:
        """Find out how the folder `name`, which need not exist, can be replaced by a sibling in one step.

        The next three methods work only where this is not "none".
        """
        return "none"

    def move_folder(self, source: str, target: str, *, exchange: bool = False) -> None:
        """Durably rename a folder to a name that is free or an empty folder; with `exchange`, swap the two."""
        raise NotImplementedError(f"{self.location} cannot move folders")

    def link_tree(self, source: str, target: str, *, skip: Collection[str]) -> None:
        """Durably link or copy into `target` all below `source` that it lacks, but for the keys in `skip`."""
        raise NotImplementedError(f"{self.location} cannot link folders")

    def remove_tree(self, folder: str) -> None:
        """Delete a folder with all that it holds, following no symlink."""
        raise NotImplementedError(f"{self.location} cannot remove folders")

    @abstractmethod
    def acquire_lock(self, key: str, subject: str, *, also: Sequence[str] = ()) -> WriterLock:
        """Become the one writer of `subject` (named in messages), by way of a lock or lease at `key`.

        It takes those at `also` too, or none, with no further wait. Their files always go when it is released.
        Raises BusyError with the owner's host and PID.
        """

    @abstractmethod
    def refuse_if_locked(self, keys: Sequence[str], subject: str) -> None:
        """Raise BusyError if a live process holds a lock or lease at any of these keys. It changes nothing."""


def join(*parts: str) -> str:
    """Join the parts of a key, leaving out empty ones."""
    return "/".join(part for part in parts if part)


def folders_of(keys: Iterable[str]) -> list[str]:
    """List every folder on the way to these keys, the deepest first, without the root."""
    found = {key.rsplit("/", cut)[0] for key in keys for cut in range(1, key.count("/") + 1)}
    return sorted(found, key=lambda folder: (-folder.count("/"), folder))

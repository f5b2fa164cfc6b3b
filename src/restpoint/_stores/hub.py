"""A model on the Hugging Face Hub, pinned to one commit, as a store that can only be read."""

import copy
import os
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn

from restpoint._errors import CheckpointError, NotFoundError, StorageError, UsageError
from restpoint._stores.base import Listing, Store, WriterLock, join

if TYPE_CHECKING:
    from restpoint._stores.hub_repo import HubRepo

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
SPEC = re.compile(
    rf"(?P<repo>(?:{_NAME}/)?{_NAME})(?:@(?P<revision>[^:\s]+))?(?::(?P<subfolder>[^:]+))?", flags=re.ASCII
)
_CHECKPOINT_NAME = re.compile(r".*(\.(safetensors|bin|pt|pth|ckpt|json)|(^|/)checkpoint-[\d-]+)")


def hub_store(spec: str, revision: str | None = None) -> "HubStore":
    """Make the store for `org/name[@revision][:subfolder]`, asking the Hub, or else the cache, for its files."""
    parts = SPEC.fullmatch(spec)
    if parts is None:
        raise UsageError(f"{spec!r} is not a Hub id of the form org/name[@revision][:subfolder].")
    if revision and parts["revision"] and revision != parts["revision"]:
        raise UsageError(f"{spec} names one revision, and {revision!r} is another. Give only one.")
    try:
        from restpoint._stores.hub_repo import HubRepo
    except ModuleNotFoundError as error:
        raise NotFoundError(
            f"There is no file or folder {spec}. To read models from the Hub: pip install 'restpoint[hub]'"
        ) from error
    repo = HubRepo(parts["repo"], revision or parts["revision"])
    store = HubStore(repo, (parts["subfolder"] or "").strip("/"))
    if store.subfolder and store.subfolder not in repo.files and not store.walk():
        folders = ", ".join(HubStore(repo, "").list().folders) or "none"
        raise NotFoundError(f"{repo.name} has no file or folder {store.subfolder}. Its folders: {folders}.")
    return store


def find_on_hub(text: str, revision: str | None) -> "HubStore":
    """Find the model that a name means when no such path exists. What reads like a path is never sent to the Hub."""
    parts = SPEC.fullmatch(text)
    missing = f"There is no file or folder {os.path.abspath(os.path.expanduser(text))}."
    if parts is None or _CHECKPOINT_NAME.fullmatch(parts["repo"]):
        raise NotFoundError(missing)
    if text == parts["repo"] and not revision and os.path.isdir(os.path.dirname(text)):
        raise NotFoundError(f"{missing} For a model of that name on the Hub, write {text}@main.")
    try:
        return hub_store(text, revision)
    except CheckpointError as error:
        if text != parts["repo"] or isinstance(error.__cause__, ModuleNotFoundError):
            raise
        raise type(error)(f"{missing} {error}") from error


class HubStore(Store):
    """A folder of one commit of a model on the Hub."""

    remote = True

    def __init__(self, repo: "HubRepo", subfolder: str) -> None:
        self._repo = repo
        self.repo_id = repo.id
        self.commit = repo.commit
        self._move(subfolder)

    def _move(self, subfolder: str) -> None:
        self.subfolder = subfolder
        self.location = self.locate("")

    def _at(self, subfolder: str) -> "HubStore":
        other = copy.copy(self)
        other._move(subfolder)
        return other

    def child(self, key: str) -> "HubStore":
        return self._at(join(self.subfolder, key))

    def split(self) -> tuple["HubStore", str]:
        parent, _, name = self.subfolder.rpartition("/")
        return self._at(parent), name

    def locate(self, key: str) -> str:
        path = join(self.subfolder, key)
        return f"{self._repo.name}:{path}" if path else self._repo.name

    def list(self, folder: str = "") -> Listing:
        sizes = self.walk(folder)
        folders = {key.partition("/")[0] for key in sizes if "/" in key}
        return Listing({key: size for key, size in sizes.items() if "/" not in key}, sorted(folders))

    def walk(self, folder: str = "") -> dict[str, int]:
        prefix = f"{join(self.subfolder, folder)}/".lstrip("/")
        return {key.removeprefix(prefix): size for key, size in self._repo.files.items() if key.startswith(prefix)}

    def size(self, key: str) -> int | None:
        return self._repo.files.get(join(self.subfolder, key))

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        left = max(0, self._size(key) - start)
        buffer = bytearray(left if length is None else min(length, left))
        return bytes(buffer[: self.read_into(key, start, memoryview(buffer))])

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        wanted = buffer[: max(0, self._size(key) - start)]
        return self._repo.read_into(join(self.subfolder, key), start, wanted) if wanted else 0

    def _size(self, key: str) -> int:
        size = self.size(key)
        if size is None:
            raise NotFoundError(f"There is no file {self.locate(key)}.")
        return size

    def write(self, key: str, size: int, chunks: Iterable[bytes | memoryview], *, transient: bool = False) -> None:
        self._refuse()

    def publish(self, key: str, data: bytes, *, replace: bool = False) -> bool:
        self._refuse()

    def sync(self, folders: Iterable[str]) -> None:
        self._refuse()

    def delete(self, key: str) -> None:
        self._refuse()

    def remove_folder(self, folder: str) -> None:
        self._refuse()

    def acquire_lock(self, key: str, subject: str, *, also: Sequence[str] = ()) -> WriterLock:
        self._refuse()

    def refuse_if_locked(self, keys: Sequence[str], subject: str) -> None:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise StorageError(f"{self.location} is on the Hub, which restpoint only reads. Write to a path or a bucket.")

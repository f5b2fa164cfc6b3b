"""The store for S3, Google Cloud Storage and Azure. It has no folders, and a write is whole and durable on return."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from restpoint._errors import NotFoundError, StorageError, UsageError
from restpoint._stores.base import Listing, Store, WriterLock, folders_of, join
from restpoint._stores.bucket import PART, Bucket
from restpoint._stores.handover import copies_of
from restpoint._stores.lease import Lease, wait_until_free

_TRIES = 5


def cloud_store(url: str) -> "CloudStore":
    """Make the store for an s3://, gs:// or az:// URL."""
    scheme, _, rest = url.partition("://")
    name, _, path = rest.partition("/")
    if ("@" in rest and ":" in name) or "?" in rest or "@" in name:  # Not quoted: it may hold a secret.
        raise UsageError(f"A location is {scheme}://BUCKET/PATH alone. Give credentials in the environment.")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not re.fullmatch(r"[\w.-]+", name) or ".." in parts or not path.isprintable():
        raise UsageError(f"{url} is not a location of the form {scheme}://BUCKET/PATH.")
    return CloudStore(Bucket(scheme, name, join(*parts)), join(*parts), {})


class CloudStore(Store):
    """A prefix in a bucket."""

    remote = True

    def __init__(self, bucket: Bucket, root: str, leases: dict[str, Lease]) -> None:
        """`leases` is shared with this store's parents and children: the one last taken on each root."""
        self._bucket = bucket
        self._leases = leases
        self._root = root
        self.location = join(bucket.url, root)

    @property
    def conditional(self) -> bool:
        """False once the server has refused or ignored a conditional write."""
        return self._bucket.conditional

    def child(self, key: str) -> "CloudStore":
        return CloudStore(self._bucket, self._path(key), self._leases)

    def split(self) -> tuple["CloudStore", str]:
        parent, _, name = self._root.rpartition("/")
        return CloudStore(self._bucket, parent, self._leases), name

    def list(self, folder: str = "") -> Listing:
        path = self._path(folder)
        sizes, folders = self._bucket.list(path)
        return Listing(_below(path, sizes), sorted(name.rpartition("/")[2] for name in folders))

    def walk(self, folder: str = "") -> dict[str, int]:
        path = self._path(folder)
        sizes = _below(path, self._bucket.walk(path))
        folders = set(folders_of(sizes))  # Consoles and mounts make an empty object to stand for a folder.
        return {key: size for key, size in sizes.items() if size or key not in folders}

    def size(self, key: str) -> int | None:
        try:
            return self._bucket.size(self._path(key)) if self._path(key) else None
        except NotFoundError:
            return None

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        return bytes(self._get(key, start, length))

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        data = self._get(key, start, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def lend(self, key: str, start: int, length: int) -> memoryview:
        """Read a range without a copy, in the memory that it arrived in."""
        return self._get(key, start, length)

    def write(self, key: str, size: int, chunks: Iterable[bytes | memoryview], *, transient: bool = False) -> None:
        if transient:
            chunks = copies_of(chunks)
        if size <= PART // 2:
            self._bucket.put(self._path(key), b"".join(chunks))
        else:
            self._bucket.upload(self._path(key), size, chunks, repeatable=not transient)

    def publish(self, key: str, data: bytes, *, replace: bool = False) -> bool:
        path = self._path(key)
        if replace and not self._leases_over(path):
            self.write(key, len(data), [data])
            return True
        # The version is read before the lease is checked. So however long this process then stands still,
        # its write cannot land on top of a later owner's.
        for _ in range(_TRIES):
            version = self._bucket.version(path) if replace else None
            self._check_leases(path)
            if self._bucket.put_if(path, data, version):
                return True
            if not replace:
                return False
        raise StorageError(f"Could not write {self.locate(key)}: something else keeps changing it.")

    def sync(self, folders: Iterable[str]) -> None:
        """Do nothing, since each write was durable when it returned."""

    def delete(self, key: str) -> None:
        self._check_leases(self._path(key))
        self._bucket.delete(self._path(key))

    def remove_folder(self, folder: str) -> None:
        # Elsewhere a folder is gone with its last file. In Azure's hierarchical namespace it stays, as an empty blob.
        if self.location.startswith("az://") and self.size(folder) == 0 and self.list(folder) == Listing():
            with suppress(StorageError):  # An empty folder that stays is only litter.
                self.delete(folder)

    def acquire_lock(self, key: str, subject: str, *, also: Sequence[str] = ()) -> WriterLock:
        lease = self._leases[self._root] = Lease(self._bucket, self._path(key), subject, [*map(self._path, also)])
        return lease

    def refuse_if_locked(self, keys: Sequence[str], subject: str) -> None:
        wait_until_free(self._bucket, [*map(self._path, keys)], subject)

    def _leases_over(self, path: str) -> tuple[Lease, ...]:
        held = self._leases.copy().items()
        return tuple(lease for root, lease in held if not lease.released and (not root or path.startswith(f"{root}/")))

    def _check_leases(self, path: str) -> None:
        for lease in self._leases_over(path):
            lease.check()

    def _path(self, key: str) -> str:
        return join(self._root, key)

    def _get(self, key: str, start: int, length: int | None) -> memoryview:
        if not self._path(key):
            raise NotFoundError(f"{self.location} is a bucket, not a file.")
        return self._bucket.get(self._path(key), start, 1 if length == 0 else length)[:length]


def _below(folder: str, sizes: dict[str, int]) -> dict[str, int]:
    prefix = f"{folder}/" if folder else ""
    return {path.removeprefix(prefix): size for path, size in sizes.items() if path.startswith(prefix)}

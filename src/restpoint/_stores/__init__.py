"""Reads and writes bytes by key, on disks, buckets and the Hub. Nothing outside this package touches storage."""

import os
import re

from restpoint._errors import StorageError, UsageError
from restpoint._stores.base import Listing, Store, WriterLock, folders_of, join
from restpoint._stores.hub import HubStore, find_on_hub, hub_store
from restpoint._stores.local import LocalStore

__all__ = [
    "HubStore",
    "Listing",
    "LocalStore",
    "Location",
    "Store",
    "WriterLock",
    "folders_of",
    "hub_store",
    "join",
    "source_at",
    "store_at",
]

Location = str | os.PathLike[str] | Store


def store_at(location: Location) -> Store:
    """Make the store rooted at a path or URL. Nothing is read or created."""
    if isinstance(location, Store):
        return location
    text = os.fspath(location)
    if not text:
        raise UsageError("The location is empty; give a path or a URL.")
    if re.match(r"(s3|gs|az):/(?!/)", text):
        raise UsageError(f"{text} is a URL that has lost a slash, as pathlib does to it. Pass it as a string.")
    scheme, separator, _ = text.partition("://")
    if not separator:
        return LocalStore(text)
    if scheme not in ("s3", "gs", "az"):
        raise UsageError(f"restpoint has no store for {scheme}://. Give a path, or an s3://, gs:// or az:// URL.")
    try:
        from restpoint._stores.cloud import cloud_store
    except ModuleNotFoundError as error:
        raise StorageError(f"{scheme}:// needs {error.name}: pip install 'restpoint[cloud]'") from error
    return cloud_store(text)


def source_at(spec: Location, revision: str | None = None) -> Store:
    """Make the store to read from: a URL or existing path, or else a model on the Hub. It may be rooted at a file."""
    store = store_at(spec)
    store.require_reachable()
    if isinstance(spec, Store) or not isinstance(store, LocalStore) or store.exists():
        if revision:
            raise UsageError(f"A revision is for models on the Hub, and {store.location} is not one.")
        return store
    return find_on_hub(spec if isinstance(spec, str) else store.location, revision)

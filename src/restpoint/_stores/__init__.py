"""Bytes by key. Nothing outside this package touches storage."""

import os

from restpoint._stores.base import Claim, Listing, Store, folders_of, join
from restpoint._stores.local import LocalStore

__all__ = ["Claim", "Listing", "LocalStore", "Location", "Store", "folders_of", "join", "store_at"]

Location = str | os.PathLike[str] | Store


def store_at(location: Location) -> Store:
    """The store rooted at a path or URL. Nothing is read or created."""
    if isinstance(location, Store):
        return location
    text = os.fspath(location)
    if not text:
        raise ValueError("The location is empty; give a path or a URL.")
    scheme, separator, _ = text.partition("://")
    if separator:
        raise ValueError(f"{text}: restpoint has no store for {scheme}://.")
    return LocalStore(text)

"""Finds out what a storage offers by trying it. Each probe writes in a store that its caller deletes afterwards."""

import os

from restpoint._stores import files
from restpoint._stores.base import Store
from restpoint._stores.faults import UNSUPPORTED, reporting
from restpoint._stores.local import LocalStore


def renames(store: LocalStore) -> bool:
    """Tell whether a file can take another's place in one step."""
    for name in ("renamed", "replaced"):
        store.write(name, len(name), [name.encode()])
    return store.rename("renamed", "replaced") and store.read("replaced") == b"renamed"


def has_direct_io(store: LocalStore, page: memoryview) -> bool:
    """Tell whether an aligned page can be written past the page cache."""
    if not hasattr(os, "O_DIRECT"):
        return False
    path = store.locate("direct")
    with reporting("write", path):
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o666), "wb", buffering=0) as file:
                return file.write(page) == len(page)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
    return False


def has_conditional_writes(store: Store) -> bool:
    """Tell whether the storage itself refuses a write that is meant only for a free name."""
    store.write("taken", 5, [b"first"])
    if isinstance(store, LocalStore):
        with reporting("write", store.locate("taken")):
            try:
                files.write_file(store.locate("taken"), [b"second"], new=True)
            except FileExistsError:
                return True
        return False
    from restpoint._stores.cloud import CloudStore  # A disk needs no cloud client.

    return not store.publish("taken", b"second") and isinstance(store, CloudStore) and store.conditional

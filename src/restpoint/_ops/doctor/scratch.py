"""Gives the doctor a folder in the location that it tests, and starts its child processes."""

import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from restpoint._children import module_command
from restpoint._errors import StorageError, UsageError
from restpoint._log import log
from restpoint._stores import LocalStore, Store, folders_of

_LEASE_SECONDS = "4"
"""How long a killed child's lease keeps a bucket locked."""


@contextmanager
def scratch_in(store: Store) -> Iterator[Store]:
    """Yield a new hidden folder in a store. Afterwards, delete it and the folders that were made on the way to it."""
    store.require_reachable()
    parent, name = store.split()
    if isinstance(store, LocalStore) and parent.size(name) is not None:
        raise UsageError(f"{store.location} is a file. Give the folder or bucket in which you will save.")
    scratch = store.child(f".restpoint-doctor-{secrets.token_hex(4)}")
    absent = [scratch]
    while isinstance(above := absent[-1].split()[0], LocalStore) and not above.exists():
        absent.append(above)
    try:
        yield scratch
    finally:
        try:
            empty(scratch)
            for parent, name in (folder.split() for folder in absent):
                parent.remove_folder(name)
        except StorageError as error:
            log.warning("%s If %s exists, you can delete it.", error, scratch.location)


def empty(store: Store) -> None:
    """Delete all that a folder of the doctor's holds."""
    if isinstance(store, LocalStore):
        for folder in store.list().folders:
            store.remove_tree(folder)
    keys = store.walk()
    for key in keys:
        store.delete(key)
    for folder in folders_of(keys):
        store.remove_folder(folder)


@contextmanager
def child_process(module: str, *arguments: str) -> Iterator["subprocess.Popen[str]"]:
    """Run a module of restpoint in a new process, which does not outlive the block."""
    # The child must not take itself for a rank of the job that the doctor was started in.
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    with (
        tempfile.TemporaryDirectory(prefix="restpoint-doctor-") as temporary,
        subprocess.Popen(
            module_command(module, *arguments),
            env=environment | {"RESTPOINT_LEASE_SECONDS": _LEASE_SECONDS, "TMPDIR": temporary},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def cause_of_exit(status: int, errors: str) -> str:
    """Say why a child ended. Python prints an exception last, and a signal leaves no word."""
    if status > 0 and errors.strip():
        return errors.strip().splitlines()[-1]
    return f"the process ended with status {status}"

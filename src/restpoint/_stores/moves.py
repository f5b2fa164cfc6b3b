"""Whole folders on a disk, for putting an export in place in one step. They raise OSError."""

import os
import secrets
import shutil
from collections.abc import Collection
from contextlib import suppress

from restpoint._stores import files
from restpoint._stores.base import FolderMoves


def probe(folder: str) -> FolderMoves:
    """Try both moves on two empty folders of our own."""
    first, second = (os.path.join(folder, f".restpoint-probe-{secrets.token_hex(4)}") for _ in range(2))
    found: FolderMoves = "none"
    with suppress(OSError):  # A refusal is the answer.
        os.mkdir(first)
        os.rename(first, second)
        found = "rename"
        os.mkdir(first)
        files.exchange(first, second)
        found = "exchange"
    for path in (first, second):
        with suppress(OSError):
            os.rmdir(path)
    return found


def move(source: str, target: str, *, exchange: bool) -> None:
    if exchange:
        files.exchange(source, target)
    elif not files.rename_over(source, target):
        raise OSError(f"{source} cannot be renamed here")
    for parent in {os.path.dirname(target), os.path.dirname(source)}:
        files.sync_folder(parent)


def link_tree(source: str, target: str, skip: Collection[str], prefix: str = "") -> None:
    with os.scandir(source) as found:
        items = list(found)
    if not items:
        files.make_folder(target)
    for item in items:
        key, twin = prefix + item.name, os.path.join(target, item.name)
        if key in skip:
            continue
        if item.is_dir(follow_symlinks=False):
            is_new = not os.path.lexists(twin)
            if is_new or (os.path.isdir(twin) and not os.path.islink(twin)):
                link_tree(item.path, twin, skip, f"{key}/")
            if is_new and os.path.isdir(twin):
                with suppress(OSError):  # Not every mount has modes.
                    shutil.copymode(item.path, twin)
        elif not os.path.lexists(twin):
            files.make_folder(target)
            _link_or_copy(item, twin)
    if os.path.isdir(target):
        files.sync_folder(target)


def _link_or_copy(item: os.DirEntry[str], twin: str) -> None:
    if item.is_symlink():
        os.symlink(os.readlink(item.path), twin)
    elif not files.link_new(item.path, twin):
        shutil.copyfile(item.path, twin)
        with files.File(twin, os.O_RDONLY) as file:
            file.sync()
        with suppress(OSError):  # As above.
            shutil.copystat(item.path, twin)

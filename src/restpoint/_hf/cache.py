"""The paths of the Hugging Face Hub's local cache."""

import re
from typing import NamedTuple

_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})(?:/(.+?))?/?$")


class HubSnapshot(NamedTuple):
    """One commit of a Hub repository, or a folder in it."""

    repository: str
    revision: str
    subfolder: str | None


def snapshot_at(path: str) -> HubSnapshot | None:
    """Return the snapshot that a path in the Hub's cache points into, or None for any other path."""
    found = _SNAPSHOT.search(path)
    return HubSnapshot(found[1].replace("--", "/"), found[2], found[3]) if found else None


def snapshots_folder(repository: str) -> str:
    """Return the folder, from the top of the cache, that holds one folder for each cached commit of a repository."""
    return f"models--{repository.replace('/', '--')}/snapshots"

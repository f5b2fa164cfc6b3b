"""Runs, checkpoints and exports on a Modal Volume."""

import os
from typing import TYPE_CHECKING

from restpoint._stores import Store
from restpoint._stores.volume import VolumeStore

if TYPE_CHECKING:
    import modal

__all__ = ["on_volume"]


def on_volume(volume: "modal.Volume", path: str | os.PathLike[str]) -> Store:
    """A location for `Run`, `open`, `export` and the rest. `path` lies where this container mounts the Volume.

    Writes there are committed, data before manifest, and the Volume is reloaded before it is read.
    """
    if not (callable(getattr(volume, "commit", None)) and callable(getattr(volume, "reload", None))):
        raise TypeError(f"on_volume takes a modal.Volume and then a path, not {type(volume).__name__}.")
    if not os.path.isabs(path):
        raise ValueError(f"{os.fspath(path)} is not an absolute path. Give one below the Volume's mount point.")
    return VolumeStore(volume, os.fspath(path))

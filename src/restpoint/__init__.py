"""Save, keep, resume, inspect and export PyTorch training checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING

from restpoint._errors import (
    BusyError,
    CheckpointError,
    DamagedError,
    MismatchError,
    NotFoundError,
    Preempted,
    StorageError,
)
from restpoint._version import __version__ as __version__

if TYPE_CHECKING:
    from restpoint import memory
    from restpoint._adapters.entries.trainable import trainable
    from restpoint._adapters.heads.api import claim, load_head, save_head
    from restpoint._api import Checkpoint, checkpoints, follow, open, save
    from restpoint._data import resumable
    from restpoint._functions import copy, diff, prune
    from restpoint._native.retention import Keep
    from restpoint._run.run import Run

__all__ = [
    "BusyError",
    "Checkpoint",
    "CheckpointError",
    "DamagedError",
    "Keep",
    "MismatchError",
    "NotFoundError",
    "Preempted",
    "Run",
    "StorageError",
    "checkpoints",
    "claim",
    "copy",
    "diff",
    "follow",
    "load_head",
    "memory",
    "open",
    "prune",
    "resumable",
    "save",
    "save_head",
    "trainable",
]

# Loaded on first use, so that importing restpoint does not import torch.
_HOMES = {
    "Checkpoint": "_api",
    "Keep": "_native.retention",
    "Run": "_run.run",
    "checkpoints": "_api",
    "claim": "_adapters.heads.api",
    "copy": "_functions",
    "diff": "_functions",
    "follow": "_api",
    "load_head": "_adapters.heads.api",
    "open": "_api",
    "prune": "_functions",
    "resumable": "_data",
    "save": "_api",
    "save_head": "_adapters.heads.api",
    "trainable": "_adapters.entries.trainable",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("memory", "integrations"):
            return import_module(f"restpoint.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'restpoint' has no attribute {name!r}")
        return getattr(import_module(f"restpoint.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

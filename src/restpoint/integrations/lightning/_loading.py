"""Loads a checkpoint as the dict that Lightning expects, or as a model."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch

from restpoint._errors import DamagedError, NotFoundError
from restpoint._foreign.locate import open_reader
from restpoint._format.reader import Reader
from restpoint._native.pointer import checkpoint_named_by, read_pointer
from restpoint._stores import store_at
from restpoint.integrations.lightning._entries import read_checkpoint
from restpoint.integrations.lightning._versions import load_state, load_stock_file

_Module = TypeVar("_Module")


def load_from_checkpoint(
    cls: type[_Module],
    path: str | os.PathLike[str],
    /,
    *,
    map_location: Any = "cpu",
    strict: bool | None = None,
    **settings: Any,
) -> _Module:
    """Build a model from a checkpoint. Use it in place of `cls.load_from_checkpoint`, which bypasses plugins.

    `settings` override the saved hyperparameters.
    """

    checkpoint = load_checkpoint(os.fspath(path), True, Loader())
    module: Any = load_state(cls, checkpoint, strict=strict, **settings)
    if isinstance(module, torch.nn.Module):
        module.to(map_location)
    return cast(_Module, module)


class Loader(NamedTuple):
    """How a checkpoint becomes the dict that Lightning expects."""

    read: Callable[[Reader], dict[str, Any]] = read_checkpoint
    load_stock: Callable[[str, bool | None], dict[str, Any]] = load_stock_file
    """Loads what Lightning wrote itself."""
    takes_stock_folders: bool = False


def load_checkpoint(path: str, weights_only: bool | None, loader: Loader) -> dict[str, Any]:
    """Load from a pointer file, a checkpoint's folder, a folder of those, or a file that Lightning wrote itself."""
    store, key = store_at(path).split()
    reader: Reader
    if (size := store.size(key)) == 0:
        raise DamagedError(f"{path} is damaged: it is empty.")
    if size is None and loader.takes_stock_folders and is_stock_folder(path):
        return loader.load_stock(path, weights_only)
    if size is None:
        reader, pointer = open_reader(path), None
    elif (pointer := read_pointer(store, key)) is None:
        return loader.load_stock(path, weights_only)
    else:
        reader = checkpoint_named_by(store, key, pointer)
    if not reader.traits.declares_entries:
        raise NotFoundError(f"{path} is a folder that restpoint did not write. Name a .ckpt file.")
    checkpoint = loader.read(reader)
    if pointer is not None and pointer.last_of in checkpoint.get("callbacks", {}):
        checkpoint["callbacks"][pointer.last_of]["last_model_path"] = path
    return checkpoint


def is_stock_folder(path: str) -> bool:
    """Tell whether a path is a sharded checkpoint that Lightning itself wrote."""
    return os.path.isfile(os.path.join(path, "meta.pt"))

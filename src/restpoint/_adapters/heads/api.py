"""The public functions of head files, which hold what `trainable` saves as one safetensors file."""

import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from restpoint._adapters.heads.file import OURS, HeadReader, encode_head, is_head
from restpoint._errors import CheckpointError, DamagedError, NotFoundError
from restpoint._format.blobs import blob_at
from restpoint._format.tensorfile import read_tensor_file
from restpoint._stores import Location, Store, WriterLock, store_at

if TYPE_CHECKING:
    from torch import nn

_locks: dict[tuple[int, str], WriterLock] = {}
"""The locks that `claim` holds, by process as well as by file: a forked child does not hold its parent's."""
_writing = threading.Lock()


@contextmanager
def claim(path: Location) -> Iterator[None]:
    """Lock a head file for this process. Another process that claims or saves it gets a BusyError at once."""
    store, name = _store_and_name(path)
    lock = store.acquire_lock(f".{name}.lock", store.locate(name))
    key = _lock_key(store, name)
    _locks[key] = lock
    try:
        yield
    finally:
        _locks.pop(key, None)
        lock.release()


def save_head(
    path: Location,
    model: "nn.Module",
    *,
    modules: Iterable[str] | None = None,
    label: str | None = None,
    backbone: str | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write what `trainable(model, modules)` would save to one file, atomically and durably.

    Named modules that the model lacks are skipped. Metadata that is not a string is stored as JSON.
    """
    from restpoint._adapters.heads.live import capture_head

    store, name = _store_and_name(path)
    texts = _as_text(metadata or {}, label=label, backbone=backbone)
    head = capture_head(model, modules, texts.get("backbone"))
    if head is None:
        return
    if head.base.name:
        texts.setdefault("backbone", head.base.name)
    data = encode_head(head.tensors, head.buffers, head.base.to_json(), texts)
    with _writing, _locked(store, name) as lock:
        _refuse_other_weights(store, name)
        lock.check()
        store.publish(name, data, replace=True)


def load_head(
    path: Location, model: "nn.Module", *, backbone: str | None = None, check_base: bool = True
) -> dict[str, str]:
    """Load a head into a model, and return its metadata. The model changes only after every check has passed.

    A head that `save_head` wrote is checked against the model's frozen weights. Any head is checked against
    `backbone` if that is given; another tool's is otherwise checked against the name that the model was loaded by.
    """
    from restpoint._adapters.heads.live import restore_head

    reader = HeadReader(*_store_and_name(path))
    restore_head(model, reader, backbone=backbone, check_base=check_base)
    return dict(reader.details["metadata"])


def _store_and_name(path: Location) -> tuple[Store, str]:
    store, name = store_at(path).split()
    if not name:
        raise ValueError(f"{store.location} names no file. Give the head's own path, such as heads/spam.safetensors.")
    return store, name


def _lock_key(store: Store, name: str) -> tuple[int, str]:
    folder = store.location if "://" in store.location else os.path.realpath(store.location)
    return os.getpid(), f"{folder}/{name}"


@contextmanager
def _locked(store: Store, name: str) -> Iterator[WriterLock]:
    """Hold the file's lock, unless a `claim` of this process already does."""
    key = _lock_key(store, name)
    if key in _locks:
        yield _locks[key]
    else:
        with claim(store.child(name)):
            yield _locks[key]


def _as_text(metadata: Mapping[str, Any], **named: str | None) -> dict[str, str]:
    texts = {}
    for key, value in metadata.items():
        if not isinstance(key, str):
            raise TypeError(f"The keys of metadata must be strings, not {key!r}.")
        if key.startswith(OURS):
            raise ValueError(f"metadata[{key!r}]: the keys under {OURS!r} are restpoint's own. Choose another name.")
        try:
            texts[key] = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        except (TypeError, ValueError) as error:
            raise TypeError(f"metadata[{key!r}] is neither a string nor JSON: {error}.") from None
    for key, value in named.items():
        if value is not None and not isinstance(value, str):
            raise TypeError(f"{key} must be a string, not {type(value).__name__}.")
        if value is not None and texts.setdefault(key, value) != value:
            raise ValueError(f"{key} is {value!r}, but metadata[{key!r}] is {texts[key]!r}. Give only one of them.")
    return texts


def _refuse_other_weights(store: Store, name: str) -> None:
    try:
        metadata = read_tensor_file(blob_at(store, name)).metadata
    except (NotFoundError, DamagedError):  # Nothing usable is there to lose.
        return
    if not is_head(metadata) and "label" not in metadata:
        raise CheckpointError(f"{store.locate(name)} holds weights that are not a head. It was kept; use another path.")

"""Notices edits to a tokenizer or processor, without writing its files.

It looks at every attribute, at any depth, since `save_pretrained` may write any of them.
"""

import inspect
import logging
import pickle
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import torch
import xxhash

from restpoint._torch.wrappers import is_instance

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_MOST_OBJECTS = 20_000
_LARGE_MAPPING = 64
_MOST_VALUES = 1 << 16


def settings_of(processor: object) -> object:
    """Return a value that is equal to an earlier one only if the processor has not been edited since."""
    try:
        return _SettingsWalk().visit(processor)
    except Exception:  # It is too large, or a part cannot be read, as a Rust tokenizer with a Python part cannot.
        return object()  # This is equal to nothing, so the processor is written anew at each save.


def _are_constants(items: Collection[Any]) -> bool:
    """Tell whether all items are plain values, or all are tuples of those, as the merges of a BPE tokenizer are."""
    kinds = set(map(type, items))
    return _ATOMS.issuperset(map(type, chain.from_iterable(items)) if kinds == {tuple} else kinds)


class _TooLargeError(Exception):
    """The processor refers to more objects than a stall has time to look at."""


class _SettingsWalk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, object]] = {}

    def visit(self, value: Any) -> object:
        if type(value) in _ATOMS:
            return type(value), value  # True is equal to 1, but is written differently.
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if len(self._seen) > _MOST_OBJECTS:
            raise _TooLargeError
        self._seen[id(value)] = len(self._seen), value  # Holding the value keeps its id from being reused.
        return type(value), self._contents(value)

    def _contents(self, value: Any) -> object:
        if isinstance(value, Mapping):
            # A vocabulary is copied and compared in one go, and not entry by entry.
            if len(value) > _LARGE_MAPPING and _ATOMS.issuperset(map(type, value.values())):
                return dict(value)
            return [(key, self.visit(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | set | frozenset):
            return list(value) if _are_constants(value) else list(map(self.visit, value))
        if isinstance(value, torch.Tensor):
            if value.numel() <= _MOST_VALUES:
                return value.dtype, value.tolist()
            return value.data_ptr(), value.shape, None if value.is_inference() else value._version
        if inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type | logging.Logger):
            return id(value)
        if is_instance(value, "tokenizers", "Tokenizer"):
            # Its vocabulary and merges can be replaced or retrained, and only serializing them shows that.
            return xxhash.xxh3_128_digest(value.to_str().encode())
        if attributes := getattr(value, "__dict__", None):
            # Tokenizing fills the cache of a BPE tokenizer in Python, and that is no edit.
            return [(name, self.visit(item)) for name, item in attributes.items() if name.strip("_") != "cache"]
        try:
            return pickle.dumps(value)  # Arrays, and other objects that keep their state in C. It is never loaded.
        except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
            return id(value)  # A lock or a handle, which shows no state.

"""Looks inside an iterable dataset for what its order depends on, and what no `state_dict` of its own records."""

import copy
import random
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ProxyTypes

import numpy as np
import torch

from restpoint._data.hf_streams import HfStream, is_hf_stream
from restpoint._data.samplers import same
from restpoint._torch.rng import GENERATORS, get_rng_state, set_rng_state

Attributes = dict[str, Any]
"""Pass counters and the states of generators, by their path from the dataset."""

# Only these integers are restored. Another one may describe a cache, which a new process does not have.
_COUNTS_PASSES = re.compile(r"epoch|pass|seed", re.IGNORECASE)
_MOST_ITEMS = 100
"""A longer container holds data, not stages."""
_MOST_OBJECTS = 5000
_HOLD_NO_PARTS = (str, bytes, int, float, bool, *ProxyTypes)


def own_state(value: Any) -> Any:
    """Return a copy of an object's `state_dict`, or None if it has none."""
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return copy.deepcopy(value.state_dict()) if stateful else None


class Pipeline:
    """The parts of an iterable dataset: streams of the `datasets` library, generators, and counters of passes.

    WebDataset's `detshuffle`, for one, adds the number of passes that it has made to its seed. Only what reading the
    dataset has changed is recorded or restored, since the rest may belong to the training loop.
    """

    def __init__(self, dataset: Any) -> None:
        parts = list(_parts(dataset))
        self.streams = [HfStream(part) for _, part in parts if is_hf_stream(part)]
        self.runs_user_code_again = any(stream.runs_user_code_again for stream in self.streams)
        self._generators = {path: part for path, part in parts if _is_generator(part)}
        self._counters = {
            f"{path}.{name}": (part, name)
            for path, part in parts
            for name, value in _attributes(part).items()
            if type(value) is int and _COUNTS_PASSES.search(name)
        }
        self._first = {path: self._get(path) for path in (*self._counters, *self._generators)}
        self._moved: set[str] = set()

    def gap(self, *, drew: bool) -> str | None:
        """Name what the dataset's own state is known to leave out. `drew` says if it has used the global RNGs."""
        for stream in self.streams:
            if gap := stream.gap():
                return gap
            if any(_is_generator(part) for _, part in _parts(stream.user_code())):
                return "the random number generator that one of its functions holds"
        return "the random numbers that its functions have drawn" if drew else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note which counters and generators the enclosed reading changes."""
        before = {path: self._get(path) for path in self._first if path not in self._moved}
        try:
            yield
        finally:
            self._moved.update(path for path, value in before.items() if not same(value, self._get(path)))

    def attributes(self) -> Attributes:
        values = {path: self._get(path) for path in sorted(self._moved)}
        return {path: value for path, value in values.items() if path in self._generators or type(value) is int}

    def attributes_after(self, passes: int) -> Attributes:
        """Work out WebDataset's counters after so many passes, for a position that did not record them."""
        return {
            path: self._first[path] + passes
            for path, (owner, name) in self._counters.items()
            if name == "epoch" and type(owner).__module__.startswith("webdataset.")
        }

    def set_attributes(self, attributes: Attributes) -> None:
        """Set these, and take any other that reading has changed back to its first value."""
        self._moved.update(attributes.keys() & self._first.keys())
        for path in self._moved:
            value = attributes.get(path, self._first[path])
            if path in self._counters:
                owner, name = self._counters[path]
                vars(owner)[name] = value
            else:
                set_rng_state(self._generators[path], value)

    def _get(self, path: str) -> Any:
        if path in self._generators:
            return get_rng_state(self._generators[path], compact=True)
        owner, name = self._counters[path]
        return vars(owner).get(name)


def _is_generator(value: object) -> bool:
    """Tell whether this is a generator with a state of its own. The global ones are seeded for each batch."""
    is_global = any(value is known for known in (random._inst, np.random.mtrand._rand, torch.default_generator))
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom) and not is_global


def _parts(root: object) -> Iterator[tuple[str, Any]]:
    """Yield the objects that `root` holds, nearest first, each with its path."""
    waiting, seen = deque([("", root)]), {id(root): root}
    while waiting:
        path, part = waiting.popleft()
        yield path, part
        for name, inner in _children(part):
            if type(inner) not in _HOLD_NO_PARTS and id(inner) not in seen and len(seen) < _MOST_OBJECTS:
                seen[id(inner)] = inner
                waiting.append((f"{path}.{name}", inner))


def _children(part: Any) -> list[tuple[Any, Any]]:
    if is_hf_stream(part):
        return list(enumerate(HfStream(part).user_code()))
    if isinstance(part, list | tuple):
        return list(enumerate(part)) if len(part) <= _MOST_ITEMS else []
    if isinstance(part, dict):
        return [item for item in part.items() if isinstance(item[0], str | int)] if len(part) <= _MOST_ITEMS else []
    if isinstance(part, partial):
        return [("func", part.func), ("args", part.args), ("keywords", part.keywords)]
    if isinstance(part, MethodType):
        return [("self", part.__self__), ("function", part.__func__)]
    if isinstance(part, FunctionType):
        return list(_variables(part).items())
    return list(_attributes(part).items())


def _variables(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function uses from around it. Of globals, only generators belong to the dataset."""
    used = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    found = {name: value for name, value in used.items() if _is_generator(value)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _attributes(part: object) -> Mapping[str, Any]:
    opaque = isinstance(part, ModuleType | type) or is_hf_stream(part) or _is_generator(part)
    return vars(part) if type(part).__dictoffset__ and not opaque else {}

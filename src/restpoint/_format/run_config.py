"""Turns a training script's configuration into the plain record that a checkpoint keeps, and compares two of them."""

import argparse
import dataclasses
import inspect
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from restpoint._log import distinct
from restpoint._secrets import HIDDEN, is_secret, without_secrets

RunConfig = dict[str, Any]
"""JSON values by name."""

_MOST_VALUES = 20_000
_MOST_LEVELS = 30
_MOST_BITS = 1024
_LONGEST_TEXT = 10_000
_LONGEST_REPR = 500
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class ConfigChange(NamedTuple):
    """One setting that differs between two configs. The values are JSON, or ABSENT."""

    path: str
    old: Any
    new: Any

    def as_json(self) -> dict[str, Any]:
        """Give the path, and the values as `a` and `b`. A side that lacks the setting has no key."""
        sides = {"a": self.old, "b": self.new}
        return {"path": self.path} | {side: value for side, value in sides.items() if value is not ABSENT}

    def __str__(self) -> str:
        if self.old is ABSENT or self.new is ABSENT:
            return f"{self.path} is new: {self.new!r:.200}" if self.old is ABSENT else f"{self.path} is gone"
        return f"{self.path}: {self.old!r:.200} -> {self.new!r:.200}"


ABSENT: Any = object()


def record_of(config: object, unwrap: Callable[[Any], Any] = lambda value: value) -> RunConfig:
    """Make the record of a config, without its secrets. A value that is not plain data becomes text.

    `unwrap` is applied to each value first. Raises TypeError only if `config` itself has no named settings.
    """
    if _settings_in(config := unwrap(config)) is None:
        raise TypeError(
            "config must be a mapping, an argparse.Namespace, a dataclass, or an OmegaConf or pydantic object; got a "
            f"{type(config).__name__}."
        )
    record: RunConfig = _Recorder(unwrap).value(config)
    return record


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[ConfigChange]:
    """Yield each setting that differs, by its dotted path. A list counts as one setting."""
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name, ABSENT), new.get(name, ABSENT)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from changes_between(before, after, f"{prefix}{name}.")
        elif before != after:
            yield ConfigChange(prefix + name, before, after)


def _settings_in(value: Any) -> dict[Any, Callable[[], Any]] | None:
    """Give a function that reads each of an object's settings, since reading one can fail, as OmegaConf's ??? does."""
    if isinstance(value, Mapping):
        return {key: partial(value.__getitem__, key) for key in value}
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, argparse.Namespace | SimpleNamespace):
        names = list(vars(value))
    elif any(kind.__module__.startswith("pydantic.") and kind.__name__ == "BaseModel" for kind in type(value).__mro__):
        names = [name for name, _ in value]
    else:
        return None
    return {name: partial(getattr, value, name) for name in names}


class _Recorder:
    """Walks one config, within a bound on its size."""

    def __init__(self, unwrap: Callable[[Any], Any]) -> None:
        self._unwrap = unwrap
        self._left = _MOST_VALUES
        self._path: list[int] = []

    def value(self, value: Any) -> Any:
        self._left -= 1
        if isinstance(value, Enum):
            value = value.value if isinstance(value.value, str) else value.name
        if getattr(type(value), "shape", None) is not None and value.shape == () and hasattr(value, "item"):
            value = value.item()
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            return f"<int of {value.bit_length():,} bits>"
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value) if math.isfinite(value) else str(value)
        if isinstance(value, str | os.PathLike):
            return _text(os.fsdecode(value), _LONGEST_TEXT)
        settings = _settings_in(value)
        if settings is None and (not isinstance(value, Sequence | Set) or isinstance(value, bytes | bytearray | range)):
            return _text(_spelled(value), _LONGEST_REPR)
        size = len(value if settings is None else settings)
        if self._path and (id(value) in self._path or len(self._path) > _MOST_LEVELS or size > self._left):
            return f"<{type(value).__name__} of {size:,} items>"
        self._path.append(id(value))
        try:
            return self._items(value) if settings is None else self._settings(settings)
        finally:
            self._path.pop()

    def _settings(self, settings: Mapping[Any, Callable[[], Any]]) -> dict[str, Any]:
        names = distinct(_text(str(key), _LONGEST_REPR) for key in settings)
        return {name: self._read(name, read) for name, read in zip(names, settings.values(), strict=True)}

    def _items(self, items: Any) -> list[Any]:
        values = list(items) if isinstance(items, Set) else items
        found: list[Any] = []
        for index in range(len(values)):
            # In a list of arguments, the word before a value is its name.
            flag = found[-1] if found and isinstance(found[-1], str) and re.fullmatch(r"--[\w-]+", found[-1]) else ""
            found.append(self._read(flag, partial(values.__getitem__, index)))
        return sorted(found, key=repr) if isinstance(items, Set) else found

    def _read(self, name: str, read: Callable[[], Any]) -> Any:
        try:
            value = self.value(self._unwrap(read()))
        except Exception as error:  # The user's own code has failed, and a record must never fail a run.
            return f"<could not be read: {type(error).__name__}>"
        return HIDDEN if is_secret(name, value) else value


def _spelled(value: Any) -> str:
    is_code = inspect.isclass(value) or inspect.isroutine(value)
    return f"{value.__module__}.{value.__qualname__}" if is_code else repr(value)


def _text(text: str, most: int) -> str:
    """Make text fit to record: valid Unicode, without secrets, and without addresses that differ at each start."""
    text = without_secrets(_ADDRESS.sub("", text[: 2 * most])).encode(errors="backslashreplace").decode()
    return text if len(text) <= most else f"{text[:most]}..."

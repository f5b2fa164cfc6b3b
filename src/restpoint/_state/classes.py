"""Finds the class of a saved enum, named tuple or tensor subclass among those that are defined, with no import."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cached_property
from typing import Any

import torch

from restpoint._format.tree import fields_of


class KnownClasses:
    """The classes that a live tree shows, and behind them all that the process has defined."""

    def __init__(self, live: Any) -> None:
        self._live = live

    def find(self, base: type, module: str, name: str, counterpart: Any) -> Any:
        """Return the subclass of `base` that was saved under this name, or None if there is not exactly one.

        `counterpart` is the live value in the saved one's place. Its class may have moved to another module since.
        """
        if isinstance(counterpart, base) and type(counterpart).__qualname__ == name:
            return type(counterpart)
        shown = [kind for kind in self._shown if issubclass(kind, base) and kind.__qualname__ == name]
        if len(shown) == 1:
            return shown[0]
        if "<locals>" in name:
            found = {kind for kind in _descendants(base) if (kind.__module__, kind.__qualname__) == (module, name)}
            return found.pop() if len(found) == 1 else None
        scope: Any = sys.modules.get(module)
        for part in name.split("."):
            scope = getattr(scope, "__dict__", {}).get(part)  # A lazy module would import what getattr asks for.
        return scope if isinstance(scope, type) and issubclass(scope, base) else None

    @cached_property
    def _shown(self) -> set[type]:
        return set(_classes_in(self._live))


def _classes_in(value: Any) -> Iterator[type]:
    if isinstance(value, Enum | torch.Tensor) or fields_of(type(value)):
        yield type(value)
    if isinstance(value, Mapping):
        value = list(value.items())
    for item in value if isinstance(value, list | tuple | deque | set | frozenset) else ():
        yield from _classes_in(item)


def _descendants(base: type) -> Iterator[type]:
    kind: type
    for kind in type.__subclasses__(base):
        yield kind
        yield from _descendants(kind)

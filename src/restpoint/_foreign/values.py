"""Trees as a foreign file holds them: their tensors, their numbers, and a bounded form for `show`."""

import math
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._format.tensors import StoredTensor
from restpoint._trees import leaves, tree_map

_SHOWN_VALUES = 2000
_SHOWN_ITEMS = 200
_SHOWN_DEPTH = 8
_SHOWN_TEXT = 2000


class Deferred:
    """A value that takes a read of its own: DCP stores each one apart."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self.read = read


def resolved(tree: Any) -> Any:
    """Copy a tree, reading each Deferred value in it."""
    return tree_map(lambda value, _: value.read() if isinstance(value, Deferred) else value, tree)


def tensors_in(tree: Any, name: str) -> dict[str, StoredTensor]:
    """Find the tensors in a tree, under their dotted paths. A tree that is itself a tensor gets `name`."""
    return {
        ".".join(str(key)[-_SHOWN_TEXT:] for key in path)[-_SHOWN_TEXT:] or name: tensor
        for path, tensor in leaves(tree, StoredTensor)
    }


def number_in(value: Any) -> float | None:
    """Give the number in a value, however it was saved, or None. An int stays an int."""
    if isinstance(value, Deferred):
        value = value.read()
    if isinstance(value, StoredTensor) and value.count == 1 and value.dtype.kind in ("int", "float"):
        value = value.read().item()
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    return value if type(value) is float or (type(value) is int and abs(value) < 1 << 63) else None


def count_in(value: Any) -> int | None:
    """Give the whole, non-negative number in a value, or None."""
    number = number_in(value)
    return int(number) if number is not None and 0 <= number < 1 << 63 and number == int(number) else None


def plain(tree: Any) -> Any:
    """Make a tree fit for JSON, cut short where it is large. A Placeholder becomes its name, with what it holds."""
    left = _SHOWN_VALUES

    def show(value: Any, depth: int) -> Any:
        nonlocal left
        left -= 1
        if left < 0 or depth > _SHOWN_DEPTH:
            return "..."
        if isinstance(value, Deferred):
            value = value.read()
        if isinstance(value, Placeholder):
            content = value.items or value.fields or value.elements or value.arguments
            return {repr(value): show(content, depth + 1)} if content and not value.is_tensor else repr(value)
        if isinstance(value, dict):
            pairs = islice(value.items(), min(_SHOWN_ITEMS, max(left, 0)))
            shown = {str(show(key, depth + 1)): show(item, depth + 1) for key, item in pairs}
            return shown if len(shown) == len(value) else shown | {"...": f"{len(value) - len(shown):,} more"}
        if isinstance(value, list | tuple | set | frozenset):
            items = [show(item, depth + 1) for item in islice(value, min(_SHOWN_ITEMS, max(left, 0)))]
            return items if len(items) == len(value) else [*items, f"... {len(value) - len(items):,} more"]
        return _scalar(value)

    return show(tree, 0)


def _scalar(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        return f"<array {value.dtype} {list(value.shape)}>"
    if isinstance(value, bytes | bytearray):
        return f"<{len(value):,} bytes>"
    if isinstance(value, str):
        text = value if len(value) <= _SHOWN_TEXT else value[:_SHOWN_TEXT] + "..."
        return text.encode(errors="backslashreplace").decode()
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value) if isinstance(value, float | complex | StoredTensor) else f"<{type(value).__name__}>"

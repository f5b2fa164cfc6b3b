"""Trees as a foreign file holds them: their tensors, their numbers, and a bounded form for `show`."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._format.tensors import StoredTensor

_SHOWN_VALUES = 2000
_SHOWN_ITEMS = 200
_SHOWN_DEPTH = 8
_SHOWN_TEXT = 2000


class Deferred:
    """A value that takes a read of its own: DCP stores each one apart."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self.read = read


def resolved(tree: Any) -> Any:
    if isinstance(tree, Deferred):
        return tree.read()
    if type(tree) is dict:
        return {key: resolved(value) for key, value in tree.items()}
    return [resolved(item) for item in tree] if type(tree) is list else tree


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no container, under its path."""
    if not isinstance(tree, dict | list | tuple):
        yield path, tree
        return
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if not isinstance(value, int | float | str):
            yield from leaves(value, f"{path}.{key}"[-_SHOWN_TEXT:] if path else str(key))


def tensors_in(tree: Any, name: str) -> dict[str, StoredTensor]:
    """`name` is for a tree that is itself a tensor."""
    return {path or name: value for path, value in leaves(tree) if isinstance(value, StoredTensor)}


def number_in(value: Any) -> float | None:
    """A number, however it was saved. An int stays one."""
    if isinstance(value, Deferred):
        value = value.read()
    if isinstance(value, StoredTensor) and value.count == 1 and value.dtype.kind in ("int", "float"):
        value = value.read().item()
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    return value if type(value) is float or (type(value) is int and abs(value) < 1 << 63) else None


def count_in(value: Any) -> int | None:
    number = number_in(value)
    return int(number) if number is not None and 0 <= number < 1 << 63 and number == int(number) else None


def plain(tree: Any) -> Any:
    """JSON-ready, and cut short where it is large. A Placeholder becomes its name, with what it holds."""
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

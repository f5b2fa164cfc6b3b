"""Trees as a foreign file holds them: their tensors, their numbers, and their form for `show`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._format.tensors import StoredTensor
from restpoint._log import distinct
from restpoint._trees import leaves, tree_map

_NAME_LIMIT = 2000
# A few bytes of pickle can refer to one value so often that it would take years to print.
_SIZE_LIMIT = 500_000_000
_SIZE_OF_A_VALUE = 100
_DEPTH_LIMIT = 120
_REPEAT_LIMIT = 50_000
_PAST_THE_LIMIT = "<past the limit of what is shown>"


class Deferred:
    """A value that takes a read of its own: DCP stores each one apart."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self.read = read


def resolved(tree: Any) -> Any:
    """Copy a tree, reading each Deferred value in it."""
    return tree_map(lambda value, _: value.read() if isinstance(value, Deferred) else value, tree)


def tensors_in(tree: Any, name: str) -> dict[str, StoredTensor]:
    """Find the tensors in a tree, under their dotted paths. A tree that is itself a tensor gets `name`."""
    found = list(leaves(tree, StoredTensor))
    names = (".".join(str(key)[-_NAME_LIMIT:] for key in path)[-_NAME_LIMIT:] or name for path, _ in found)
    return dict(zip(distinct(names), (tensor for _, tensor in found), strict=True))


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
    """Make a whole tree fit for JSON. A Placeholder becomes its name, with what it holds."""
    return _Unfolding().show(tree)


class _Unfolding:
    """Turns a graph of objects into a tree. What holds itself is only named the second time."""

    def __init__(self) -> None:
        self._left = _SIZE_LIMIT
        self._repeats_left = _REPEAT_LIMIT
        self._seen: dict[int, Any] = {}
        self._path: set[int] = set()

    def show(self, value: Any, in_object: bool = False) -> Any:
        if isinstance(value, Deferred):
            value = value.read()
        self._left -= _SIZE_OF_A_VALUE + (len(value) if isinstance(value, str) else 0)
        if self._left < 0 or len(self._path) > _DEPTH_LIMIT:
            return _PAST_THE_LIMIT
        content: Any
        if isinstance(value, Placeholder):
            name, content = repr(value), value.items or value.fields or value.elements or value.arguments
            if not content or value.is_tensor:
                return name
        elif isinstance(value, dict | list | tuple | set | frozenset):
            name, content = f"<{type(value).__name__}>", value
        else:
            return _scalar(value)
        # The unpickler has bounded how far plain containers unfold, but not what lies inside an object.
        if id(value) in self._path or (in_object and not self._may_show(value, len(content))):
            return name
        self._path.add(id(value))
        shown = self._container(value, in_object) if content is value else {name: self.show(content, True)}
        self._path.remove(id(value))
        return shown

    def _may_show(self, value: Any, size: int) -> bool:
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            return True
        self._repeats_left -= size
        return self._repeats_left >= 0

    def _container(self, value: Any, in_object: bool) -> Any:
        is_dict = isinstance(value, dict)
        keys, items = [], []
        for item in value:
            keys.append(str(self.show(item, in_object)) if is_dict else "")
            items.append(self.show(value[item] if is_dict else item, in_object))
            if self._left < 0:
                break
        return dict(zip(distinct(keys), items, strict=True)) if is_dict else items


def _scalar(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        return f"<array {value.dtype} {list(value.shape)}>"
    if isinstance(value, bytes | bytearray):
        return f"<{len(value):,} bytes>"
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value) if isinstance(value, float | complex | StoredTensor) else f"<{type(value).__name__}>"

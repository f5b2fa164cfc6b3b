"""Finds where two checkpoints differ, bit for bit, in any entry of any rank."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.tensors import StoredTensor, same_bits

_ABSENT = object()


class ComparedItem(NamedTuple):
    """A tensor or plain value in a checkpoint."""

    entry: str
    path: tuple[str, ...] = ()
    role: str = ""

    def __str__(self) -> str:
        return "/".join((self.entry, *self.path))

    def matches(self, pattern: str) -> bool:
        """Tell whether a pattern names this item, or something that contains it."""
        return fnmatchcase(str(self), pattern) or fnmatchcase(str(self), f"{pattern}/*")


def differences(first: Reader, second: Reader) -> list[ComparedItem]:
    """List the tensors and values that differ between two checkpoints, or that only one of them has."""
    known: dict[Hashable, bool] = {}

    def same_tensors(a: StoredTensor, b: StoredTensor) -> bool:
        """Compare two tensors. Ranks and tied names share most of them, so each pair is read only once."""
        key = _identity(a), _identity(b)
        if key not in known:
            known[key] = same_bits(a, b)
        return known[key]

    items: dict[ComparedItem, None] = {}
    for rank in range(max(first.ranks, second.ranks)):
        ours, theirs = first.entries_of_rank(rank), second.entries_of_rank(rank)
        for name, entry in {**ours, **theirs}.items():
            sides = [_contents(side[name]) if name in side else _ABSENT for side in (ours, theirs)]
            items |= {
                ComparedItem(name, path, entry.role): None for path in _unequal(sides[0], sides[1], (), same_tensors)
            }
    return list(items)


def _identity(tensor: StoredTensor) -> Hashable:
    """Identify a tensor by its type and by where its bytes lie."""
    return tensor.dtype, tensor.shape, tuple((str(chunk.blob), *chunk[2:], chunk.region) for chunk in tensor.chunks)


def _contents(entry: StoredEntry) -> Any:
    value = entry.value()
    if entry.role == "weights":
        return {**entry.tensors, **(value if isinstance(value, Mapping) else {"": value})}
    return dict(entry.tensors) if value is None and entry.tensors else value


def _unequal(
    a: Any, b: Any, path: tuple[str, ...], same_tensors: Callable[[StoredTensor, StoredTensor], bool]
) -> Iterator[tuple[str, ...]]:
    if type(a) is not type(b):
        yield path
    elif isinstance(a, Placeholder):  # An object in another tool's pickle.
        parts = [{name: getattr(side, name) for name in Placeholder.__slots__} for side in (a, b)]
        yield from _unequal(parts[0], parts[1], path, same_tensors)
    elif isinstance(a, Mapping):
        for key in {**a, **b}:
            yield from _unequal(a.get(key, _ABSENT), b.get(key, _ABSENT), (*path, str(key)), same_tensors)
    elif isinstance(a, list | tuple | deque) and len(a) == len(b):
        for index, (left, right) in enumerate(zip(a, b, strict=True)):
            yield from _unequal(left, right, (*path, str(index)), same_tensors)
    elif not (same_tensors(a, b) if isinstance(a, StoredTensor) else _same_values(a, b)):
        yield path


def _same_values(a: Any, b: Any) -> bool:
    if isinstance(a, float | complex | np.ndarray | np.generic):  # By bits, so that NaN equals NaN.
        a, b = np.asarray(a), np.asarray(b)
        return bool((a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes())
    if isinstance(a, list | tuple | deque):
        return False  # Their lengths differ.
    return bool(a == b)

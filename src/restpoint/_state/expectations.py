"""What the live objects must hold once a restore has ended. `_restore/read_back.py` checks it."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from restpoint._format.tensors import StoredTensor
from restpoint._format.tree import Tagged
from restpoint._torch.tensors import flattened, local

ABSENT = object()
"""Stands for the live value where the object has none."""
_SCALARS = (int, float, bool, str, type(None))


class Expected(NamedTuple):
    """A stored tensor or plain value, and what the object holds in its place."""

    label: str
    saved: Any
    live: Any
    strict: bool = True
    """Whether a tensor that differs is an error. A plain value that differs is always a warning."""


class Converted(NamedTuple):
    """Stored tensors that a module's load hooks took under other names or shapes, and the live ones left to fill."""

    entry: str
    saved: Mapping[str, StoredTensor]
    live: Mapping[str, torch.Tensor]


def expected_in(label: str, saved: Any, live: Any, *, strict: bool) -> Iterator[Expected]:
    """Pair each value of a saved tree with the one at the same place of a live tree."""
    if isinstance(saved, Tagged) and saved.tag == "own shard":
        saved, live = saved.content[-1], local(live)
    if isinstance(saved, Tagged):
        if saved.tag == "parameter":
            saved = saved.content[0]
        elif saved.tag == "named tuple":
            saved = saved.content[-1]
        elif saved.tag == "object":
            saved, live = saved.content[-1], getattr(live, "__dict__", ABSENT)
        elif saved.tag == "tensor subclass":
            saved, (live, _) = saved.content[2], flattened(live) or (ABSENT, None)
        else:
            return
    if isinstance(saved, StoredTensor):
        yield Expected(label, saved, live, strict)
    elif isinstance(saved, dict):
        items = live if isinstance(live, Mapping) else {}
        for key, item in saved.items():
            if not isinstance(key, StoredTensor | Tagged):
                yield from expected_in(f"{label}.{key}", item, items.get(key, ABSENT), strict=strict)
    elif isinstance(saved, list | tuple | deque):
        for index, (item, part) in enumerate(zip(saved, chain(_items_of(live), repeat(ABSENT)), strict=False)):
            if not _is_same_plain_value(item, part):
                yield from expected_in(f"{label}.{index}", item, part, strict=strict)
    elif isinstance(saved, int | float | str | np.ndarray):
        yield Expected(label, saved, live, strict)


def _is_same_plain_value(saved: Any, live: Any) -> bool:
    """Tell quickly, for the items of a long sequence, whether a closer look is needless."""
    kind = type(saved)
    if kind is not type(live):
        return False
    if kind is tuple:
        return len(saved) == len(live) and all(map(_is_same_plain_value, saved, live))
    return saved is live if kind is np.ndarray else kind in _SCALARS and bool(saved == live)


def _items_of(live: Any) -> Iterable[Any]:
    is_sequence = hasattr(live, "__len__") and not isinstance(live, Mapping) and getattr(live, "ndim", 1) != 0
    return list(live) if is_sequence else ()

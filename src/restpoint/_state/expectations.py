"""What the live objects must hold once a restore has ended. `_restore/read_back.py` checks it."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from restpoint._format.tensors import StoredTensor
from restpoint._format.tree import Tagged
from restpoint._torch.tensors import flattened, local

ABSENT = object()
"""Stands for the live value where the object has none."""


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
    if isinstance(saved, dict):
        items = live if isinstance(live, Mapping) else {}
        for key, item in saved.items():
            if not isinstance(key, StoredTensor | Tagged):
                yield from expected_in(f"{label}.{key}", item, items.get(key, ABSENT), strict=strict)
    elif isinstance(saved, list | tuple | deque):
        parts = [] if live is ABSENT or not hasattr(live, "__len__") or isinstance(live, Mapping) else _listed(live)
        for index, item in enumerate(saved):
            part = parts[index] if index < len(parts) else ABSENT
            if not (type(item) is type(part) and isinstance(item, int | float | str) and item == part):
                yield from expected_in(f"{label}.{index}", item, part, strict=strict)
    elif isinstance(saved, StoredTensor | int | float | str):
        yield Expected(label, saved, live, strict)


def _listed(live: Any) -> list[Any]:
    return list(live) if getattr(live, "ndim", 1) else []

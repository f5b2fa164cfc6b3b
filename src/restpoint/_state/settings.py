"""Lists the settings and plain values in an object's state, so that two starts of a script can be compared."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum
from pathlib import PurePath

import numpy as np
import torch

_MOST_ITEMS = 1000
"""A larger container holds data, such as a history or a vocabulary, rather than settings."""
_MOST_LEVELS = 8
_NOT_PLAIN = object()


def flat_settings(value: object, path: str) -> dict[str, object]:
    """Return the plain values inside `value`, by dotted path from `path`. Each is equal to itself after JSON.

    A list, tuple or set of plain values counts as one value. Tensors, arrays and other objects are left out.
    """
    return dict(_walk(value, path, _MOST_LEVELS))


def _walk(value: object, path: str, levels: int) -> Iterator[tuple[str, object]]:
    if (plain := _scalar(value)) is not _NOT_PLAIN:
        yield path, plain
        return
    if not isinstance(value, Mapping | Sequence | Set) or isinstance(value, bytes | bytearray):
        return
    if not levels or len(value) > _MOST_ITEMS:
        return
    if isinstance(value, Mapping):
        items = [(key, item) for key, item in value.items() if _scalar(key) is not _NOT_PLAIN]
    elif all(_scalar(item) is not _NOT_PLAIN for item in value):
        scalars = [_scalar(item) for item in value]
        yield path, sorted(scalars, key=repr) if isinstance(value, Set) else scalars
        return
    else:
        items = [] if isinstance(value, Set) else list(enumerate(value))
    for key, item in items:
        yield from _walk(item, f"{path}.{key}", levels - 1)


def _scalar(value: object) -> object:
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    return str(value) if isinstance(value, PurePath | torch.dtype | torch.device) else _NOT_PLAIN

"""A running checksum of a stream's samples, by which a resume tells whether it has read the same ones again.

It is taken for every batch, so it looks at a bounded number of values, spread over a few of the samples.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from restpoint._data.seeds import derive

_SAMPLES = 2
_FIELDS = 16
_VALUES = 32
_DEPTH = 4
_PLAIN = (int, float, bool, type(None))


def extend_digest(digest: int | None, samples: list[Any]) -> int | None:
    """Add a batch's samples to a checksum. Return None if they hold nothing that could tell them from others."""
    if digest is None:
        return None
    found = [field for sample in _spread(samples, _SAMPLES) for field in islice(_fields(sample, _DEPTH), _FIELDS)]
    return derive(digest, len(samples), repr(found)) if found else None


def _spread(values: Any, most: int) -> Any:
    return values[:: -(-len(values) // most) or 1]


def _fields(value: Any, depth: int) -> Iterator[object]:
    """Yield plain values that stand for the parts of a sample, and that read the same in every process."""
    if type(value) in _PLAIN:
        yield value
    elif isinstance(value, str | bytes):
        yield len(value), _spread(value, 8 * _VALUES)
    elif isinstance(value, torch.Tensor):
        if value.is_cpu and value.layout == torch.strided and not (value.is_nested or value.is_quantized):
            yield tuple(value.shape), _spread(value.detach().flatten(), _VALUES).tolist()
    elif isinstance(value, np.ndarray | np.generic):
        if not value.dtype.hasobject:
            yield value.shape, _spread(value.flat, _VALUES).tobytes()
    elif depth and isinstance(value, list | tuple):
        yield from _items(value, depth - 1)
    elif depth and (isinstance(value, Mapping) or (is_dataclass(value) and hasattr(value, "__dict__"))):
        # WebDataset says in these where the sample was read from, which may change between hosts.
        for key, item in islice((value if isinstance(value, Mapping) else vars(value)).items(), _VALUES):
            if key not in ("__url__", "__local_path__"):
                yield from _fields(item, depth - 1)


def _items(values: Sequence[Any], depth: int) -> Iterator[object]:
    chosen = _spread(values, _VALUES)
    if set(map(type, chosen)).issubset(_PLAIN):
        yield len(values), list(chosen)
    else:
        for item in chosen:
            yield from _fields(item, depth)

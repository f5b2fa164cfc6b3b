"""Tensors whose values are computed on demand, and the tests that apply to them and to stored tensors alike."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from restpoint._format.dtypes import Array, DType
from restpoint._format.tensors import Shape, StoredTensor, same_bits, tiles


@dataclass(frozen=True, eq=False)
class ComputedTensor:
    """A tensor that is computed when its turn comes to be written, so that only one is in memory at a time."""

    dtype: DType
    shape: Shape
    compute: Callable[[], Array]


AnyTensor = StoredTensor | ComputedTensor


def is_castable(dtype: DType) -> bool:
    """Tell whether values of this dtype can be cast. One-byte floats cannot: they mean nothing without their scales."""
    return dtype.kind == "float" and dtype.size > 1


def same_values(a: AnyTensor, b: AnyTensor) -> bool:
    """Tell whether two tensors hold the same numbers, whatever their dtypes. A computed tensor equals only itself."""
    if a is b:
        return True
    if not isinstance(a, StoredTensor) or not isinstance(b, StoredTensor) or a.shape != b.shape:
        return False
    if a.dtype == b.dtype:
        return same_bits(a, b)
    return all(
        np.array_equal(a.read(region).astype(np.float64), b.read(region).astype(np.float64))
        for region in tiles(a.shape, 8)
    )

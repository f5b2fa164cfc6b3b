"""Reaches a CPU tensor's memory by its address. `Tensor.numpy` is slower, and forbids resizing the storage for good.

A view from here is valid only while the tensor keeps its storage, so let no user's code run while one is in use.
"""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from restpoint._format.dtypes import Array
from restpoint._torch.tensors import FORMAT_DTYPES, PLAIN_TYPES, as_bits


def flat_memory(tensor: Any) -> memoryview | None:
    """View the bytes of a plain CPU tensor that holds its values in row-major order. Return None for anything else."""
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    if tensor.is_nested or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    address = tensor.data_ptr()
    return memoryview(_byte_array(tensor.nbytes).from_address(address)).cast("B") if address else None


def bits_in_place(tensor: torch.Tensor) -> Array:
    """View a CPU tensor of any strides as an array of unsigned integers of the same width."""
    start, stop = extent(tensor)
    if not start:
        return as_bits(tensor)
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    memory = _byte_array(stop - start).from_address(start)
    memory.owner = tensor
    return np.ndarray(tensor.shape, FORMAT_DTYPES[tensor.dtype].bits, memory, strides=strides)


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the address of a tensor's first byte, and the one after its last. Both are 0 if it is empty."""
    size = tensor.nbytes
    if not size:
        return 0, 0
    if not tensor.is_contiguous():
        steps = ((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        size = (1 + sum(steps)) * tensor.element_size()
    return (start := tensor.data_ptr()), start + size


@lru_cache(maxsize=256)
def _byte_array(size: int) -> Any:
    return ctypes.c_ubyte * size

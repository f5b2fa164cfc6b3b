"""Seeds that follow from a position, and lending the global RNGs to code that loads data."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

_WORD = 0xFFFFFFFF


def derive(*parts: int | str | bytes) -> int:
    """63 bits that depend on every part, alike in every process."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def seed_globals(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators."""
    random.seed(seed)
    # These two are one algorithm and take 32 bits, so equal seeds would give them equal numbers.
    np.random.seed(seed >> 31)
    torch.default_generator.manual_seed(seed & _WORD)


class Loan:
    """Whatever is done to the global RNGs inside `with loan():` is undone on leaving."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        python, cpu = random.getstate(), torch.default_generator.get_state()
        numpy: Any = np.random.get_state(legacy=False)
        # Swapping NumPy's generator is a hundred times quicker than setting its state, but drops its spare normal.
        bits = np.random.get_bit_generator()
        np.random.set_bit_generator(self._bits)
        try:
            yield
        finally:
            np.random.set_bit_generator(bits)
            if numpy["has_gauss"]:
                np.random.set_state(numpy)
            random.setstate(python)
            torch.default_generator.set_state(cpu)

"""Derives seeds from a position, and forks the global RNGs for the code that loads data."""

import ctypes
import random
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_WORD = 0xFFFFFFFF
_TwisterState = ctypes.c_char * (624 * 4 + 4)
"""MT19937's key and position."""


def derive(*parts: int | str | bytes) -> int:
    """Derive a seed of 63 bits that depends on every part, and is the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def seed_globals(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators."""
    random.seed(seed)
    # These two are one algorithm and take 32 bits, so equal seeds would give them equal numbers.
    np.random.seed(seed >> 31)
    torch.default_generator.manual_seed(seed & _WORD)


def seeded_generator(seed: int) -> torch.Generator:
    """Make a generator for torch's loader and samplers, which draw on the default device and need one that is there."""
    return torch.Generator(torch.empty(()).device).manual_seed(seed)


def global_states() -> object:
    """Return a value that changes whenever one of the generators of `seed_globals` is drawn from."""
    bits = get_bit_generator()
    is_twister = type(bits) is np.random.MT19937  # Asking for its state takes several times as long as the rest.
    numpy = _TwisterState.from_address(bits.ctypes.state_address).raw if is_twister else repr(bits.state)
    return random.getstate(), numpy, torch.default_generator.get_state().numpy().tobytes()


class ForkedRng:
    """A context manager that undoes, on leaving, whatever was done to the global RNGs inside it.

    Without workers this happens for every batch. Getting and setting NumPy's state would be most of the cost, so
    its bit generator is swapped instead.
    """

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)

    def __enter__(self) -> None:
        bits = get_bit_generator()
        self._saved = random.getstate(), torch.default_generator.get_state(), bits, _spare_normal(bits)
        set_bit_generator(self._bits)

    def __exit__(self, *_: object) -> None:
        python, cpu, bits, spare = self._saved
        del self._saved
        set_bit_generator(bits)
        if spare is not None:
            np.random.set_state({**bits.state, "has_gauss": 1, "gauss": spare})
        random.setstate(python)
        torch.default_generator.set_state(cpu)


def _spare_normal(bits: np.random.BitGenerator) -> float | None:
    """Return the normal that NumPy has held back from a pair, which swapping its bit generator would drop."""
    if type(bits) is not np.random.MT19937:
        state: Any = np.random.get_state(legacy=False)
        return float(state["gauss"]) if state["has_gauss"] else None
    memory = _TwisterState.from_address(bits.ctypes.state_address)
    before = memory.raw
    normal = np.random.standard_normal()
    if memory.raw == before:
        return normal
    memory.raw = before
    return None

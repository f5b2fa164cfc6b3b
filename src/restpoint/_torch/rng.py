"""Gets and sets the state of a random number generator of Python, NumPy or torch."""

import random
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def get_rng_state(generator: Any, *, compact: bool = False) -> Any:
    """Return the state of one of `GENERATORS`, or of the modules `random` and `numpy.random`.

    By default it has the generator's own form. `compact` gives the form of a generator entry, in which Python's 625
    numbers are one array, which is far quicker to encode, and NumPy's state is a dict.
    """
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        state = generator.getstate()
        return (state[0], np.array(state[1], np.uint32), state[2]) if compact else state
    return generator.get_state(legacy=False) if compact else generator.get_state()


def set_rng_state(generator: Any, state: Any) -> None:
    """Set a generator to a state from `get_rng_state`, in either form."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        is_compact = isinstance(state, tuple) and len(state) == 3 and isinstance(state[1], np.ndarray)
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]) if is_compact else state)
    else:
        generator.set_state(state)

"""What `Run.steps` returns, and how to tell why a loop over it was left."""

import dis
import inspect
from collections.abc import Callable, Iterator
from types import FrameType

# The instructions at which a `for` statement drops its iterator in good order. None of them runs the loop's body.
_ORDERLY = {dis.opmap[name] for name in ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR") if name in dis.opmap}


class Steps:
    """Each `for` gets a generator that nothing else holds, so leaving the loop closes it there and then."""

    def __init__(self, generate: Callable[[], Iterator[int]], remaining: Callable[[], int]) -> None:
        self._generate = generate
        self._remaining = remaining
        self._manual: Iterator[int] | None = None

    def __iter__(self) -> Iterator[int]:
        manual, self._manual = self._manual, None
        return manual or self._generate()

    def __next__(self) -> int:
        self._manual = self._manual or self._generate()
        return next(self._manual)

    def __len__(self) -> int:
        return self._remaining()


def left_in_order(frame: FrameType | None) -> bool:
    """Whether `break` or `return` closed a generator, rather than an exception. `frame` is the one that closed it.

    Python tells the generator nothing, but the loop's frame still stands at the instruction that dropped it.
    """
    while frame is not None:
        if frame.f_code.co_code[frame.f_lasti] in _ORDERLY:
            return True
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # Else a wrapper, such as tqdm's, being closed too.
            return False
        frame = frame.f_back
        if frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER":
            return False  # It was running, not being closed, so it has raised.
    return False

"""Tells how the user's loop over `Run.steps` was left.

Python tells a generator that it is being closed, but not why. The loop's frame, however, still stands at the
instruction that dropped the generator. An instruction that is not known here counts as an exception, so a Python with
other bytecode can only skip a save with a warning, and never save a half-updated step.
"""

import dis
import inspect
from enum import Enum, auto
from types import FrameType
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from restpoint._run.step_state import StepEvent

_DROPS = ("POP_TOP", "POP_ITER")


class LoopExit(Enum):
    BREAK = auto()
    """By `break` or `return`, which may come anywhere in the body."""
    RAN_OUT = auto()
    """A wrapper such as `islice` or `zip` ended the loop, so the body either ran whole or did not begin."""
    UNKNOWN = auto()
    """By an exception, as far as can be told."""


class LoopSite(NamedTuple):
    """The `for` statement that asked for a step. It holds the frame's id, since the frame would keep the loop alive."""

    frame: int
    offset: int


def how_left(frame: FrameType | None) -> LoopExit:
    """Tell why a generator is being closed. `frame` is the one that closed it."""
    while frame is not None:
        name = _instruction(frame)
        if name in ("FOR_ITER", "END_FOR") or (name in _DROPS and _instruction(frame, -1) == "END_FOR"):
            return LoopExit.RAN_OUT
        if name in _DROPS:
            return LoopExit.BREAK
        if not _is_generator(frame):
            break
        frame = frame.f_back  # A wrapper, such as tqdm's, is being closed too.
        if frame is not None and _instruction(frame) == "FOR_ITER":
            break  # The wrapper was running, not being closed, so it has raised.
    return LoopExit.UNKNOWN


def loop_site(frame: FrameType | None) -> LoopSite | None:
    """Find the statement that is asking for a step, beyond any generators that wrap the loop."""
    while frame is not None and _is_generator(frame):
        frame = frame.f_back
    return None if frame is None else LoopSite(id(frame), frame.f_lasti)


def breaks_next(frame: FrameType, site: LoopSite | None) -> bool:
    """Tell whether the call that `frame` is making is followed at once by a `break` out of the loop at `site`.

    An iterator that the script holds in a variable is not closed when its loop is left, so only this shows the break.
    """
    if site is None or site.frame != id(frame):
        return False
    instructions = [found for found in dis.get_instructions(frame.f_code) if found.opname != "NOP"]
    following = [found.opname for found in instructions if found.offset > frame.f_lasti][:2]
    loops = [found for found in instructions if found.opname == "FOR_ITER"]
    around = [loop.offset for loop in loops if loop.offset < frame.f_lasti < loop.argval]
    # The first drops the call's result, and the second the innermost loop's iterator.
    return len(following) == 2 and all(name in _DROPS for name in following) and around[-1:] == [site.offset]


class StepActivity:
    """Watches what the body of a step does, to tell a step that trained from one that was only handed out."""

    def __init__(self) -> None:
        self._ever_stepped = False
        self._hook = register_optimizer_step_post_hook(self._optimizer_stepped)
        self.reset()

    def reset(self) -> None:
        """Start watching a new step."""
        self._stepped = False
        self._autograd_nodes = _autograd_nodes()

    def event_for(self, left: LoopExit) -> StepEvent:
        """Say what leaving the loop in this way means for the step."""
        if left is LoopExit.UNKNOWN:
            return StepEvent.FAIL
        # `zip(steps, batches)` takes a step's number before it finds that no batch is left, and `islice` does not.
        # A forward pass tells them apart. In a loop that has never stepped an optimizer, nothing does.
        began = _autograd_nodes() != self._autograd_nodes or not self._ever_stepped
        return StepEvent.PAUSE if self._stepped or (left is LoopExit.RAN_OUT and began) else StepEvent.BREAK

    def close(self) -> None:
        self._hook.remove()

    def _optimizer_stepped(self, *_: object) -> None:
        self._stepped = self._ever_stepped = True


def _autograd_nodes() -> int:
    """Count the operations that autograd has recorded on this thread."""
    return int(torch._C._autograd._get_sequence_nr())


def _instruction(frame: FrameType, shift: int = 0) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti + 2 * shift]]


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)

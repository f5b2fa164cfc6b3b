"""The processes that save one run together. The classes here serve a single process, for which all calls are free."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from typing_extensions import Self

_M = TypeVar("_M")
_R = TypeVar("_R")

TIMEOUT = 600.0


class ControlFlags(NamedTuple):
    """What a rank asks of all ranks at the end of a step."""

    save: bool = False
    stop: bool = False
    due: bool = False
    """The time between saves has passed."""
    signal: int = 0
    failed: bool = False
    """A save has failed in the background."""


class Channel:
    """A series of exchanges that every rank makes in the same order, each from one thread."""

    def scatter(self, message: _M, decide: Callable[[list[_M]], Sequence[_R]]) -> _R:
        """Gather every rank's message, call `decide` on rank 0, and give each rank the reply at its index."""
        return decide([message])[0]

    def gather_broadcast(self, message: _M, decide: Callable[[list[_M]], _R]) -> _R:
        """Gather every rank's message, call `decide` on rank 0, and give all ranks its result."""
        return self.scatter(message, lambda messages: [decide(messages)] * len(messages))

    def on_rank0(self, act: Callable[[], _R]) -> _R:
        """Call `act` on rank 0 once all ranks have come, and give all of them its result."""
        return self.gather_broadcast(None, lambda _: act())

    def on_every_rank(self, act: Callable[[], _R]) -> _R:
        """Call `act` on each rank, and return its own result. If it fails on any rank, all ranks raise."""
        with self.propagate_errors():
            result = act()
            self.on_rank0(list)
        return result

    def heartbeat(self, count: int = 0) -> None:
        """Show that this rank is still at work, so that the others keep waiting. Raise if one has failed."""

    def fail(self, error: BaseException) -> None:
        """Make the other ranks raise this error at their next exchange on this channel."""

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Pass an error in this block to `fail`. The others see it only if an exchange on this channel follows."""
        yield


class ProcessGroup:
    """The ranks of one job. This class is a group of one; `DistributedGroup` has more."""

    rank = 0
    size = 1
    local_size = 1
    """How many ranks share this host's memory."""

    @property
    def is_rank0(self) -> bool:
        """Whether this is the rank that locks, commits, prunes and logs."""
        return self.rank == 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Pass on the error with which this rank leaves, so that no other waits for it."""
        if error is not None:
            self.fail(error)

    def channel(self, *, background: bool = False) -> Channel:
        """Open a new channel, for use on this thread or in the `background`. Every rank opens them in one order."""
        return Channel()

    def all_reduce_flags(self, flags: ControlFlags) -> ControlFlags:
        """Return what all ranks do at the end of this step. A flag that is not granted yet must be set again."""
        return flags

    def forget_stop(self) -> None:
        """Drop a `stop` flag that is still on its way, because a new loop begins."""

    def fail(self, error: BaseException) -> None:
        """Leave the group. The other ranks raise this error as soon as they need this rank on the training thread."""

"""The processes that save one run together. Alone, the same calls work and cost nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

_M = TypeVar("_M")
_R = TypeVar("_R")

TIMEOUT = 600.0


class ControlFlags(NamedTuple):
    """What a rank wants at the end of a step."""

    save: bool = False
    stop: bool = False
    due: bool = False
    """The time between saves has passed."""
    signal: int = 0
    failed: bool = False


class Channel:
    """A series of exchanges that every rank makes in the same order, each from one thread."""

    def scatter(self, message: _M, decide: Callable[[list[_M]], Sequence[_R]]) -> _R:
        """Rank 0 calls `decide` with every rank's message, and each rank gets the reply at its index."""
        return decide([message])[0]

    def gather_broadcast(self, message: _M, decide: Callable[[list[_M]], _R]) -> _R:
        """The same, with one reply for all."""
        return self.scatter(message, lambda messages: [decide(messages)] * len(messages))

    def on_rank0(self, act: Callable[[], _R]) -> _R:
        """Rank 0 acts once all have come, and all get the result."""
        return self.gather_broadcast(None, lambda _: act())

    def heartbeat(self, count: int = 0) -> None:
        """Show that this rank is still at work, so that the others keep waiting. Raises if one has failed."""

    def fail(self, error: BaseException) -> None:
        """Have the other ranks raise this at their next exchange."""

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """An error in here is raised by the other ranks too, at their next exchange."""
        yield


class ProcessGroup:
    rank = 0
    size = 1
    local_size = 1
    """How many ranks share this host's memory."""

    @property
    def is_rank0(self) -> bool:
        """Whether this is the rank that claims, commits, prunes and logs."""
        return self.rank == 0

    def channel(self) -> Channel:
        """A new channel. Every rank opens them in the same order, from the training thread."""
        return Channel()

    def all_reduce_flags(self, flags: ControlFlags) -> ControlFlags:
        """What all ranks do at the end of this step. A wish that is not granted yet must be made again."""
        return flags

    def forget_stop(self) -> None:
        """A new loop begins, to which a wish to stop the last one does not apply."""

    def close(self) -> None:
        pass


def join_group(timeout: float = TIMEOUT) -> ProcessGroup:
    """The ranks of torch.distributed's default group, if there is one. All of them must call this."""
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        from restpoint._dist.distributed import DistributedGroup

        return DistributedGroup(timeout)
    return ProcessGroup()


def local_group() -> ProcessGroup:
    """This process's rank and the number of ranks, with no contact with the others."""
    import torch.distributed as dist

    group = ProcessGroup()
    if dist.is_available() and dist.is_initialized():
        group.rank, group.size = dist.get_rank(), dist.get_world_size()
    return group

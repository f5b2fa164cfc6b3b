"""The processes that save one run together. Alone, the same calls work and cost nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

_M = TypeVar("_M")
_R = TypeVar("_R")

TIMEOUT = 600.0


class Wishes(NamedTuple):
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

    def agree(self, message: _M, decide: Callable[[list[_M]], _R]) -> _R:
        """The same, with one reply for all."""
        return self.scatter(message, lambda messages: [decide(messages)] * len(messages))

    def lead(self, act: Callable[[], _R]) -> _R:
        """Rank 0 acts once all have come, and all get the result."""
        return self.agree(None, lambda _: act())

    def beat(self, count: int = 0) -> None:
        """Show that this rank is still at work, so that the others keep waiting. Raises if one has failed."""

    def fail(self, error: BaseException) -> None:
        """Have the other ranks raise this at their next exchange."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in here is raised by the other ranks too, at their next exchange."""
        yield


class Team:
    rank = 0
    size = 1
    local_size = 1
    """How many ranks share this host's memory."""

    @property
    def leads(self) -> bool:
        """Whether this is the rank that claims, commits, prunes and logs."""
        return self.rank == 0

    def channel(self) -> Channel:
        """A new channel. Every rank opens them in the same order, from the training thread."""
        return Channel()

    def vote(self, wishes: Wishes) -> Wishes:
        """What all ranks do at the end of this step. A wish that is not granted yet must be made again."""
        return wishes

    def forget_stop(self) -> None:
        """A new loop begins, to which a wish to stop the last one does not apply."""

    def close(self) -> None:
        pass


def join_team(timeout: float = TIMEOUT) -> Team:
    """The ranks of torch.distributed's default group, if there is one. All of them must call this."""
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        from restpoint._ranks.distributed import DistributedTeam

        return DistributedTeam(timeout)
    return Team()


def place_in_team() -> Team:
    """This process's rank and the number of ranks, with no contact with the others."""
    import torch.distributed as dist

    team = Team()
    if dist.is_available() and dist.is_initialized():
        team.rank, team.size = dist.get_rank(), dist.get_world_size()
    return team

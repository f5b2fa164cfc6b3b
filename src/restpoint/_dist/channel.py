"""Exchanges between ranks through torch.distributed's key-value store.

They use no collective, so they are safe on any thread beside training, and a wait that times out
can tell which rank did not come.
"""

import pickle
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from restpoint._dist.group import Channel
from restpoint._errors import (
    BusyError,
    CheckpointError,
    DamagedError,
    MismatchError,
    NotFoundError,
    StorageError,
    UsageError,
)
from restpoint._log import listed

_M = TypeVar("_M")
_R = TypeVar("_R")
_FAILED = "failed"
_LEFT = "left"
_HEARTBEAT = "heartbeat"
_RELAYED = "_restpoint_relayed"
"""The attribute of an error that came from another rank, and so names its origin already."""
_KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (BusyError, DamagedError, MismatchError, NotFoundError, StorageError, UsageError, TypeError, ValueError)
}
"""The errors that keep their type on the way to another rank. Any other arrives as a CheckpointError."""


class StoreChannel(Channel):
    """A channel under one prefix of the store. `timeout` is how long to wait while no rank shows any progress.

    A `background` channel goes on after a rank has left with an error, since that rank still finishes its save.
    """

    def __init__(
        self, store: Any, prefix: str, rank: int, size: int, timeout: float, *, background: bool = False
    ) -> None:
        self._store = under(prefix, store)
        self._shared = store
        self._rank = rank
        self._size = size
        self._timeout = timeout
        self._failures = [(self._store, _FAILED)] if background else [(self._store, _FAILED), (store, _LEFT)]
        self._silence = timeout
        """For how long a rank has been silent when this channel gives it up."""
        self._round = 0
        self._last_beat = 0.0

    def scatter(self, message: _M, decide: Callable[[list[_M]], Sequence[_R]]) -> _R:
        self._round += 1
        asks = [f"{self._round}/ask/{rank}" for rank in range(1, self._size)]
        answers = [f"{self._round}/answer/{rank}" for rank in range(1, self._size)]
        with self.propagate_errors():
            if self._rank:
                self._store.set(asks[self._rank - 1], _pack(message))
                self._await_keys([answers[self._rank - 1]], asks)
                reply: _R = _unpack(self._store.get(answers[self._rank - 1]))
                self._store.delete_key(answers[self._rank - 1])
                return reply
            self._await_keys(asks, asks)
            replies = decide([message, *map(_unpack, self._store.multi_get(asks))])
            packed = {key: _pack(reply) for key, reply in {id(reply): reply for reply in replies[1:]}.items()}
            self._store.multi_set(answers, [packed[id(reply)] for reply in replies[1:]])
            for key in asks:
                self._store.delete_key(key)
            return replies[0]

    def roll_call(self, silence: float) -> None:
        """Raise CheckpointError with the ranks that do not call this too, after a wait of `silence` seconds."""
        self._silence = silence
        self.on_rank0(list)

    def heartbeat(self, count: int = 0) -> None:
        if time.monotonic() - self._last_beat > min(1.0, self._timeout / 10):
            self._last_beat = time.monotonic()
            self._shared.add(_HEARTBEAT, 1)
            self._raise_if_failed()

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise CheckpointError(
                f"Rank {self._rank} lost its connection to the other ranks; rank 0 or its launcher is gone: "
                f"{str(error).splitlines()[0]}"
            ) from error
        except BaseException as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        _publish(self._store, _FAILED, error, f"On rank {self._rank}: ")

    def _await_keys(self, keys: list[str], asks: list[str]) -> None:
        def have_come() -> bool:
            if self._store.check(keys):
                return True
            self._raise_if_failed(unless=keys)
            return False

        if not self._wait(have_come):
            self._give_up([rank for rank, key in enumerate(asks, 1) if not self._store.check([key])] or [0])

    def _wait(self, is_done: Callable[[], bool]) -> bool:
        """Poll until `is_done`. Return False if no rank has shown any progress for the timeout."""
        pause, beats, since = 0.0001, None, time.monotonic()
        while not is_done():
            if pause > 0.005 and beats != (beats := self._shared.add(_HEARTBEAT, 0)):
                since = time.monotonic()
            if time.monotonic() - since > self._timeout:
                return False
            time.sleep(pause)
            # Quick at first, as a stall waits on it; slower for a long wait, as every rank polls the one store.
            pause = min(pause * 1.3, max(0.006, self._size / 4000))
        return True

    def _give_up(self, absent: list[int]) -> NoReturn:
        who = f"Rank {absent[0]}" if len(absent) == 1 else f"Ranks {listed(absent, 10)}"
        error = CheckpointError(
            f"{who} gave no sign of life for {self._silence:g} s: dead, hung, or not making the same calls as the "
            "others. No checkpoint was committed without it, and the earlier ones are whole. If it was only busy, "
            "set a longer timeout, which the Trainer calls ddp_timeout."
        )
        _publish(self._store, _FAILED, error)
        raise error

    def _raise_if_failed(self, unless: list[str] | None = None) -> None:
        for store, key in self._failures:
            # A rank may fail after it has answered; that failure belongs to a later exchange.
            if store.check([key]) and not (unless and self._store.check(unless)):
                name, _, text = store.get(key).decode(errors="replace").partition("\n")
                error = _KINDS.get(name, CheckpointError)(text)
                vars(error)[_RELAYED] = True
                raise error


def publish_departure(store: Any, rank: int, error: BaseException) -> None:
    """Make the other ranks raise this error in any channel under `store`, but for those in the background."""
    _publish(store, _LEFT, error, f"On rank {rank}: ")


def _publish(store: Any, key: str, error: BaseException, prefix: str = "") -> None:
    """Publish a failure, unless one is there already. If the store is gone, the others notice that."""
    kind = next((kind.__name__ for kind in type(error).__mro__ if _KINDS.get(kind.__name__) is kind), "")
    prefix = "" if hasattr(error, _RELAYED) else prefix
    text = f"{kind}\n{prefix}{str(error) or type(error).__name__}"
    with suppress(dist.DistError):
        store.compare_set(key, "", text.encode(errors="backslashreplace").decode())


def under(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


# These bytes go only between the ranks of one job, as in torch's own object collectives. None is ever stored.
def _pack(value: object) -> bytes:
    return zlib.compress(pickle.dumps(value), 1)


def _unpack(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))

"""The exchange of control flags at the end of each step. It costs a rank two requests to the key-value store."""

import struct
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from restpoint._dist.channel import StoreChannel
from restpoint._dist.group import ControlFlags
from restpoint._errors import CheckpointError

# Each round has one counter in the store, with three fields.
_ARRIVED = 1
_HAS_FLAGS = 1 << 20
_HAS_LEFT = 1 << 40
_ROLL_CALL = 5.0
_RECORD = struct.Struct(f"<I{len(ControlFlags._fields)}B")
"""A rank and its flags. The rank makes it unique: a FileStore drops an append of just what its key holds already."""


class FlagChannel(StoreChannel):
    """Rounds in which each rank posts its flags, and later reads those of all ranks."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        super().__init__(store, "flags", rank, size, timeout)

    def post(self, flags: ControlFlags) -> None:
        """Begin the next round with this rank's flags. Call `collect` for the round before it first."""
        self._round += 1
        with self.propagate_errors():
            if any(flags):
                self._store.append(f"{self._round}/flags", _RECORD.pack(self._rank, *flags))
            self._is_complete(self._store.add(str(self._round), _ARRIVED + _HAS_FLAGS * any(flags)))
            if self._rank == 0 and self._round > 2:  # Every rank has posted the round after that one.
                self._store.delete_key(str(self._round - 2))
                self._store.delete_key(f"{self._round - 2}/flags")

    def collect(self) -> list[ControlFlags]:
        """Wait until all ranks have posted this round, and return the flags of those that have set any."""
        counter = 0

        def is_complete() -> bool:
            nonlocal counter
            counter = int(self._store.get(str(self._round)))
            return self._is_complete(counter)

        with self.propagate_errors():
            if self._round and not self._wait(is_complete):
                # The counter does not say who is missing, so those who are left find that out.
                patience = min(self._timeout, _ROLL_CALL)
                StoreChannel(self._shared, "roll call", self._rank, self._size, patience).roll_call(self._timeout)
                raise CheckpointError(f"A rank has not ended its step within {self._timeout:g} s.")
            data = self._store.get(f"{self._round}/flags") if counter >= _HAS_FLAGS else b""
        return [ControlFlags(*record[1:]) for record in _RECORD.iter_unpack(data)]

    def leave(self) -> None:
        """Say that this rank will not post another round, because it has failed."""
        with suppress(dist.DistError):
            self._store.add(str(self._round + 1), _HAS_LEFT)

    def _is_complete(self, counter: int) -> bool:
        if counter >= _HAS_LEFT:
            self._raise_if_failed()
        return counter % _HAS_FLAGS == self._size

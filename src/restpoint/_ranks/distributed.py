"""A team of torch.distributed ranks."""

import os
import socket
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from restpoint._errors import CheckpointError
from restpoint._ranks.channel import StoreChannel
from restpoint._ranks.team import Channel, Team, Wishes

_SIGNALS = 32
_ROLL_CALL = 5.0


class DistributedTeam(Team):
    """Has a gloo group of its own, so that nothing here can come between the training group's collectives."""

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._timeout = timeout
        # Ranks may be hours apart between two steps, as when one evaluates; the training group's timeout rules that.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        # A restarted job may find the store of its last attempt, keys and all.
        token = torch.tensor(list(uuid.uuid4().bytes), dtype=torch.uint8, device="cpu")
        dist.broadcast(token, 0, group=self._group)
        store = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore(f"restpoint/{bytes(token.tolist()).hex()}", store)
        self._channels = 0
        self._ballot: tuple[Any, torch.Tensor] | None = None
        self._granted = Wishes()
        host = socket.gethostname()
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or self.channel().scatter(host, _neighbours)

    def channel(self) -> Channel:
        self._channels += 1
        return StoreChannel(self._store, str(self._channels), self.rank, self.size, self._timeout)

    def vote(self, wishes: Wishes) -> Wishes:
        """Each step casts a ballot without waiting, and reads the last step's, which has long been counted.

        So one rank's wish is granted a step later, on all ranks at the same step. Only a rank that asks to
        save or stop waits for this step's count: if all asked, as they usually do, it is granted at once.
        """
        granted = Wishes() if self._ballot is None else _wishes(self._count(), 1, self._granted)
        ballot = torch.zeros(4 + _SIGNALS, dtype=torch.int32, device="cpu")
        marks = ballot.numpy()
        marks[:4] = [
            wishes.save and not granted.save,
            wishes.stop,
            wishes.due and not granted.due,
            wishes.failed,
        ]
        marks[4 + wishes.signal] = wishes.signal > 0
        self._ballot = dist.all_reduce(ballot, group=self._group, async_op=True), ballot
        self._granted = Wishes()
        if wishes.save or wishes.stop:
            self._granted = _wishes(self._count(), self.size, Wishes())._replace(due=False, signal=0, failed=False)
        return granted._replace(save=granted.save or self._granted.save, stop=granted.stop or self._granted.stop)

    def close(self) -> None:
        # After a failure a ballot may be open for good, and destroying its group would wait for it.
        if dist.is_initialized() and (self._ballot is None or self._ballot[0].is_completed()):
            with suppress(ValueError):  # The script has already destroyed its groups.
                dist.destroy_process_group(self._group)

    def _count(self) -> list[int]:
        assert self._ballot is not None
        work, ballot = self._ballot
        try:
            work.wait()
        except RuntimeError as error:
            # The connection broke. Those who are left find out who is not.
            StoreChannel(self._store, "roll call", self.rank, self.size, min(self._timeout, _ROLL_CALL)).lead(list)
            raise CheckpointError(f"The ranks lost contact: {error}") from error
        return ballot.tolist()


def _wishes(counts: list[int], quorum: int, done: Wishes) -> Wishes:
    save, stop, due, failed = (count >= quorum for count in counts[:4])
    signal = next((number for number, count in enumerate(counts[4:]) if count), 0)
    return Wishes(save and not done.save, stop, due, signal, failed)


def _neighbours(hosts: list[str]) -> list[int]:
    counts = {host: hosts.count(host) for host in set(hosts)}
    return [counts[host] for host in hosts]

"""The process group of a torch.distributed job."""

import ctypes
import os
import socket
import time
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from restpoint._dist.channel import StoreChannel, under
from restpoint._dist.group import Channel, ControlFlags, ProcessGroup
from restpoint._errors import CheckpointError
from restpoint._log import listed

_SIGNALS = 32
_ROLL_CALL = 5.0


class DistributedGroup(ProcessGroup):
    """The default group's ranks, on a gloo group of our own that cannot come between the training's collectives."""

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._timeout = timeout
        store = dist.distributed_c10d._get_default_store()
        self._store = under(f"restpoint/{_meet(store, self.rank, self.size, timeout)}", store)
        meeting = under("gloo", self._store)
        self._group: Any = dist.ProcessGroupGloo(meeting, self.rank, self.size, timedelta(seconds=timeout))
        self._channels = 0
        self._reduction: tuple[Any, torch.Tensor] | None = None
        self._granted = ControlFlags()
        host = socket.gethostname()
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or self.channel().scatter(host, _neighbours)

    def channel(self) -> Channel:
        self._channels += 1
        return StoreChannel(self._store, str(self._channels), self.rank, self.size, self._timeout)

    def all_reduce_flags(self, flags: ControlFlags) -> ControlFlags:
        """Start this step's all-reduce without waiting, and read the last step's, which has long finished.

        So one rank's flag takes effect a step later, on all ranks at the same step. Only a rank that asks to
        save or stop waits for this step's result: if all asked, as they usually do, it is granted at once.
        """
        granted = ControlFlags() if self._reduction is None else _flags_from(self._await_counts(), 1, self._granted)
        counts = torch.zeros(4 + _SIGNALS, dtype=torch.int32, device="cpu")
        marks = counts.numpy()
        marks[:4] = [
            flags.save and not granted.save,
            flags.stop and not granted.stop,
            flags.due and not granted.due,
            flags.failed,
        ]
        marks[4 + flags.signal] = flags.signal > 0
        self._reduction = self._group.allreduce([counts]), counts
        self._granted = ControlFlags()
        if flags.save or flags.stop:
            self._granted = _flags_from(self._await_counts(), self.size, ControlFlags())._replace(
                due=False, signal=0, failed=False
            )
        return granted._replace(save=granted.save or self._granted.save, stop=granted.stop or self._granted.stop)

    def forget_stop(self) -> None:
        self._granted = self._granted._replace(stop=True)

    def close(self) -> None:
        if self._reduction is not None and not self._reduction[0].is_completed():
            # After a failure an all-reduce may stay open. The group's destructor would wait for it, so never run that.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        self._group = self._reduction = None

    def _await_counts(self) -> list[int]:
        assert self._reduction is not None
        work, counts = self._reduction
        try:
            work.wait()
        except RuntimeError as error:
            # A connection broke or timed out. Those who are left find out who is not.
            StoreChannel(self._store, "roll call", self.rank, self.size, min(self._timeout, _ROLL_CALL)).on_rank0(list)
            raise CheckpointError(f"The ranks lost contact: {error}") from error
        return counts.tolist()


def _meet(store: Any, rank: int, size: int, timeout: float) -> str:
    """Agree with the other ranks on a token that is new.

    A restarted job may find the store of its last attempt, keys and all. So each rank leaves a fresh
    token of its own, and trusts only the answer that is addressed to that.
    """
    own, deadline = uuid.uuid4().hex, time.monotonic() + timeout
    if rank:
        store.set(f"restpoint/hello/{rank}", own)
    absent = [0] if rank else list(range(1, size))
    while absent:
        if rank and store.check([f"restpoint/welcome/{own}"]):
            token: str = store.get(f"restpoint/welcome/{own}").decode()
            store.set(f"restpoint/{token}/here/{rank}", "1")
            return token
        if not rank:
            absent = [other for other in absent if not store.check([f"restpoint/{own}/here/{other}"])]
            for other in absent:
                if store.check([hello := f"restpoint/hello/{other}"]):
                    store.set(f"restpoint/welcome/{store.get(hello).decode()}", own)
        if absent and time.monotonic() > deadline:
            raise CheckpointError(
                f"Rank {listed(absent, 10)} did not come within {timeout:g} s. Under torch.distributed, every rank "
                "must enter the Run, or call restpoint.save; restpoint itself lets only rank 0 commit."
            )
        time.sleep(0.005)
    return own


def _flags_from(counts: list[int], quorum: int, done: ControlFlags) -> ControlFlags:
    save, stop, due, failed = (count >= quorum for count in counts[:4])
    signal = next((number for number, count in enumerate(counts[4:]) if count), 0)
    return ControlFlags(save and not done.save, stop and not done.stop, due, signal, failed)


def _neighbours(hosts: list[str]) -> list[int]:
    counts = {host: hosts.count(host) for host in set(hosts)}
    return [counts[host] for host in hosts]

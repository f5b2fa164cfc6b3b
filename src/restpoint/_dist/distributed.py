"""The process group of a torch.distributed job."""

import os
import socket
import time
import uuid
from collections import Counter
from typing import Any

import torch.distributed as dist

from restpoint._dist.channel import StoreChannel, publish_departure, under
from restpoint._dist.flags import FlagChannel
from restpoint._dist.group import Channel, ControlFlags, ProcessGroup
from restpoint._errors import CheckpointError
from restpoint._log import listed


class DistributedGroup(ProcessGroup):
    """The default group's ranks. They talk only through its key-value store, which every backend has reached."""

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._timeout = timeout
        store = dist.distributed_c10d._get_default_store()
        self._store = under(f"restpoint/{_meet(store, self.rank, self.size, timeout)}", store)
        self._channels = 0
        self._flags = FlagChannel(self._store, self.rank, self.size, timeout)
        self._granted = ControlFlags()
        neighbours = self.channel().scatter(socket.gethostname(), _neighbours)
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or neighbours

    def channel(self, *, background: bool = False) -> Channel:
        self._channels += 1
        prefix = str(self._channels)
        return StoreChannel(self._store, prefix, self.rank, self.size, self._timeout, background=background)

    def all_reduce_flags(self, flags: ControlFlags) -> ControlFlags:
        """Post this step's flags without waiting, and read the last step's, which have long been there.

        So one rank's flag takes effect a step later, on all ranks at the same step. Only a rank that asks to
        save or stop waits for this step's result: if all asked, as they usually do, it is granted at once.
        """
        granted = _set_by(1, self._flags.collect(), self._granted)
        self._flags.post(
            flags._replace(
                save=flags.save and not granted.save,
                stop=flags.stop and not granted.stop,
                due=flags.due and not granted.due,
            )
        )
        self._granted = ControlFlags()
        if flags.save or flags.stop:
            by_all = _set_by(self.size, self._flags.collect(), ControlFlags())
            self._granted = ControlFlags(save=by_all.save, stop=by_all.stop)
        return granted._replace(save=granted.save or self._granted.save, stop=granted.stop or self._granted.stop)

    def forget_stop(self) -> None:
        self._granted = self._granted._replace(stop=True)

    def fail(self, error: BaseException) -> None:
        publish_departure(self._store, self.rank, error)
        self._flags.leave()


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


def _set_by(quorum: int, posted: list[ControlFlags], done: ControlFlags) -> ControlFlags:
    """Return the flags that at least `quorum` ranks have set, without the save or stop that is `done` already."""
    counts = Counter(name for flags in posted for name, value in flags._asdict().items() if value)
    save, stop, due, failed = (counts[name] >= quorum for name in ("save", "stop", "due", "failed"))
    signal = min((flags.signal for flags in posted if flags.signal), default=0)
    return ControlFlags(save and not done.save, stop and not done.stop, due, signal, failed)


def _neighbours(hosts: list[str]) -> list[int]:
    counts = Counter(hosts)
    return [counts[host] for host in hosts]

"""Reading as it is on NFS or Lustre: each stream is slow, and a host's DDP ranks all need the same bytes."""

import multiprocessing
import os
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist

import restpoint
from benchmarks.harness import Figures, evict, files_in, interleave, quiet, ratio, scratch, table, timed
from benchmarks.throttled import each_stream_at
from restpoint._restore import fill

RATE = 25e6
RANKS = 4


def new_state() -> dict:
    return {"model": torch.nn.ParameterList(torch.zeros(2_000_000) for _ in range(24))}


def throttled(location: Path, size: int) -> None:
    def one_stream() -> None:
        buffer = bytearray(4 << 20)
        with (location / "model.safetensors").open("rb") as file:
            for start in range(0, size, len(buffer)):
                os.preadv(file.fileno(), [buffer], start)

    def rate(work) -> Figures:
        evict(location)
        with each_stream_at(RATE):
            return {"MB/s": size / 1e6 / timed(work)}

    state = new_state()
    works = {"one stream": one_stream, "restpoint": lambda: restpoint.open(location).restore(state)}
    rows = interleave({name: partial(rate, work) for name, work in works.items()}, rounds=3, warmup=0)
    table(f"A restore of {size / 1e6:.0f} MB, where each stream gets {RATE / 1e6:.0f} MB/s", rows)
    ratio("the time, to one stream's", 1 / rows["restpoint"]["MB/s"], 1 / rows["one stream"]["MB/s"], 1 / 3)


def bytes_from_disk(location: Path, rank: int) -> list[int]:
    """Restore as one of the ranks, with and without the page cache, and count what the kernel fetched for it."""
    quiet()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{location}.meeting", rank=rank, world_size=RANKS)
    state, counts = new_state(), []
    restpoint.open(location).restore(state)  # Imports come from the disk too.
    for shares in (fill._has_replicas, lambda target: False):
        dist.barrier()
        evict(location)
        dist.barrier()
        before = psutil.Process().io_counters().read_bytes
        with mock.patch.object(fill, "_has_replicas", shares):
            restpoint.open(location).restore(state)
        counts.append(psutil.Process().io_counters().read_bytes - before)
    dist.barrier()
    return counts


def ranks(location: Path, size: int) -> None:
    with multiprocessing.get_context("fork").Pool(RANKS) as pool:
        counts = pool.map(partial(bytes_from_disk, location), range(RANKS), chunksize=1)
    names = ("restpoint", "restpoint, if each rank read for itself")
    rows = {name: {"times the checkpoint": sum(its) / size} for name, *its in zip(names, *counts, strict=True)}
    table(f"What {RANKS} DDP ranks of one host read from the disk together", rows)


if __name__ == "__main__":
    quiet()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    with scratch() as folder:
        restpoint.save(folder / "checkpoint", new_state())
        total = sum(file.stat().st_size for file in files_in(folder / "checkpoint"))
        ranks(folder / "checkpoint", total)
        throttled(folder / "checkpoint", total)

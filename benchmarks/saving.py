"""Saving GPT-2 124M with AdamW, beside the peers and the machine's limits."""

import gc
import json
import os
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil

from benchmarks import peers
from benchmarks.harness import MANY_ROUNDS, Figures, interleave, ratio, scratch, table, timed
from benchmarks.peers import OTHERS, OURS, Peer, train_step


def cpu_seconds() -> float:
    children = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
    return time.process_time() + children


def one_save(peer: Peer) -> Figures:
    peer.prepare()
    cpu, start = cpu_seconds(), time.perf_counter()
    peer.save()
    stall = time.perf_counter() - start
    peer.wait()
    figures = {"stall s": stall, "durable s": time.perf_counter() - start, "CPU s": cpu_seconds() - cpu}
    peer.discard()
    return figures


def first_save(kind: type[Peer], state: dict, folder: Path) -> Figures:
    """A new saver, one save's worth of training, and its first save."""
    with closing(kind(state, folder / f"first-{time.monotonic_ns()}")) as peer:
        for _ in range(3):
            train_step(state, peer.lock())
        stall = one_save(peer)["stall s"]
    gc.collect()
    return {"first stall s": stall}


def saves(state: dict, folder: Path) -> None:
    bare = peers.Bare(state, folder / "bare")
    contenders = {name: kind(state, folder / name) for name, kind in (OURS | OTHERS).items()}

    def bare_write() -> Figures:
        seconds = timed(bare.write)
        bare.discard()
        return {"durable s": seconds}

    cases = {name: partial(one_save, peer) for name, peer in contenders.items()}
    rows = interleave(
        cases | {"bare copy": lambda: {"stall s": timed(bare.copy)}, "bare write": bare_write}, MANY_ROUNDS
    )
    for peer in contenders.values():
        peer.close()
    contenders.clear()
    cases = {name: partial(first_save, kind, state, folder) for name, kind in (OURS | OTHERS).items()}
    for name, figures in interleave(cases, rounds=3, warmup=0).items():
        rows[name] |= figures
    table("Saving", rows)
    if path := os.environ.get("BENCH_JSON"):
        Path(path).write_text(json.dumps(rows))

    def best(column: str) -> float:
        return min(rows[name][column] for name in OTHERS)

    plain, overlap = rows["restpoint"], rows["restpoint, overlap"]
    ratio("stall with overlap, to the best peer's", overlap["stall s"], best("stall s"), 1)
    ratio("stall, to the bare copy", plain["stall s"], rows["bare copy"]["stall s"], 1.1)
    ratio("stall, to DCP's", plain["stall s"], rows["DCP async_save"]["stall s"], 1)
    ratio("first stall with overlap, to the best peer's", overlap["first stall s"], best("first stall s"), 1)
    ratio("until durable, to the bare write", plain["durable s"], rows["bare write"]["durable s"], 1.1)
    ratio("until durable, to the best peer's", plain["durable s"], best("durable s"), 1)
    ratio("CPU-seconds, to the best peer's", plain["CPU s"], best("CPU s"), 0.5)


if __name__ == "__main__":
    with scratch() as folder:
        saves(peers.trained_gpt2(), folder)

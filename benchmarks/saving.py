"""Saving and restoring GPT-2 124M with AdamW, beside the peers and the machine's limits."""

import gc
import json
import os
import statistics
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import restpoint
from benchmarks import peers
from benchmarks.harness import (
    MANY_ROUNDS,
    Figures,
    evict,
    interleave,
    keep_freed_memory,
    quiet,
    ratio,
    ready_free_memory,
    scratch,
    table,
    timed,
)
from benchmarks.peers import OTHERS, OURS, Peer, train_step

STEPS_A_SAVE, SAVES = 10, 5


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


def stretch(peer: Peer) -> Figures:
    """Ten steps after a save, against the steps on either side, since a shared machine's pace drifts."""

    def step() -> None:
        train_step(peer.state, peer.lock())

    def work() -> None:
        peer.save()
        for _ in range(STEPS_A_SAVE):
            step()
        peer.wait()

    paces = [timed(step) for _ in range(3)]
    peer.prepare()
    seconds = timed(work)
    paces += [timed(step) for _ in range(3)]
    peer.discard()
    usual = STEPS_A_SAVE * statistics.median(paces)
    return {"lost s": SAVES * (seconds - usual), "usual s": SAVES * usual}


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
    idle = Peer(state, folder / "idle")
    stretches = interleave({n: partial(stretch, p) for n, p in (contenders | {"idle": idle}).items()}, warmup=0)
    rows["no saves"] = {"lost s": stretches["idle"]["lost s"]}
    for name, peer in contenders.items():
        rows[name]["lost s"] = stretches[name]["lost s"]
        peer.close()
    contenders.clear()
    cases = {name: partial(first_save, kind, state, folder) for name, kind in (OURS | OTHERS).items()}
    for name, figures in interleave(cases, rounds=3, warmup=0).items():
        rows[name] |= figures
    table(f"Saving (lost: over 50 steps with 5 saves, which take {stretches['idle']['usual s']:.0f} s without)", rows)
    if path := os.environ.get("BENCH_JSON"):
        Path(path).write_text(json.dumps(rows))

    def best(column: str) -> float:
        return min(rows[name][column] for name in OTHERS)

    plain, overlap = rows["restpoint"], rows["restpoint, overlap"]
    ratio("stall with overlap, to DCP's", overlap["stall s"], rows["DCP async_save"]["stall s"], 0.05)
    ratio("stall, to the bare copy", plain["stall s"], rows["bare copy"]["stall s"], 1.15)
    ratio("stall, to DCP's", plain["stall s"], rows["DCP async_save"]["stall s"], 1)
    ratio("first stall with overlap, to the best peer's", overlap["first stall s"], best("first stall s"), 1)
    ratio("until durable, to the bare write", plain["durable s"], rows["bare write"]["durable s"], 1.1)
    ratio("until durable, to the best peer's", plain["durable s"], best("durable s"), 1)
    ratio("CPU-seconds, to the best peer's", plain["CPU s"], best("CPU s"), 0.5)
    ratio("time lost with overlap, to the best peer's", overlap["lost s"], best("lost s"), 1)


def restores(state: dict, folder: Path) -> None:
    """Each fills the live model and optimizer from files that are not in the page cache."""
    ours = restpoint.save(folder / "ours", state)
    saved = {
        kind: kind(state, folder / f"restore-{kind.__name__}")
        for kind in (peers.Safetensors, peers.TorchSave, peers.DcpSync)
    }
    for peer in saved.values():
        peer.save()

    def with_safetensors() -> None:
        loaded = safetensors.torch.load_file(saved[peers.Safetensors].path / "state.safetensors")
        for name, tensor in peers.flat_tensors(state).items():
            tensor.copy_(loaded[name])

    def with_torch() -> None:
        for name, loaded in torch.load(saved[peers.TorchSave].path / "state.pt").items():
            state[name].load_state_dict(loaded)

    def cold(work) -> Figures:
        evict(folder)
        ready_free_memory()
        return {"seconds": timed(work)}

    works = {
        "restpoint, every byte checked": lambda: restpoint.open(ours.location).restore(state),
        "safetensors": with_safetensors,
        "torch.load": with_torch,
        "DCP load": lambda: dcp.load(saved[peers.DcpSync].state_dicts(), checkpoint_id=saved[peers.DcpSync].path),
    }
    rows = interleave({name: partial(cold, work) for name, work in works.items()}, MANY_ROUNDS)
    table("Cold restore", rows)
    ratio("to safetensors", rows["restpoint, every byte checked"]["seconds"], rows["safetensors"]["seconds"], 1)


def main() -> None:
    quiet()
    keep_freed_memory()
    state = peers.gpt2()
    train_step(state)
    for part in (saves, restores):
        with scratch() as folder:
            part(state, folder)


if __name__ == "__main__":
    main()

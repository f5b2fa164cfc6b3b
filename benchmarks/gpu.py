"""Saving and restoring a GPT-2 of 1.1B parameters with AdamW on a GPU, beside the peers and the link's limit.

It needs about 20 GB on the GPU, 50 GB of host memory and 15 GB of disk. `--device cpu --tiny` tries it out anywhere.
"""

import argparse
import gc
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

import restpoint
from benchmarks import peers
from benchmarks.harness import ROUNDS, Figures, evict, interleave, quiet, ratio, scratch, table, timed
from benchmarks.peers import OTHERS, OURS, Peer, synchronize, train_step
from restpoint._device import devices_of

LARGE = {"n_layer": 20, "n_embd": 2048, "n_head": 16}
TINY = {"n_layer": 1, "n_embd": 16, "n_head": 2}
CONTENDERS = OURS | {name: OTHERS[name] for name in ("DCP async_save", "torch-checkpointing")}


def two_saves(kind: type[Peer], state: dict, folder: Path) -> Figures:
    """A new saver's first and second save. Only one saver exists at a time, since each pins a copy of the state."""
    gc.collect()
    with closing(kind(state, folder / f"run-{time.monotonic_ns()}")) as peer:

        def step() -> None:
            train_step(state, peer.lock(), tokens=512)
            synchronize(state)

        def save() -> Figures:
            pace = min(timed(step) for _ in range(2))
            peer.count_step()
            start = time.perf_counter()
            stall = timed(peer.save)
            lost = stall + timed(step) - pace
            peer.wait()
            durable = time.perf_counter() - start
            peer.discard()
            return {"stall s": stall, "lost with the next step s": lost, "durable s": durable}

        first, second = save(), save()
    return second | {"first stall s": first["stall s"]}


def limits(state: dict, folder: Path) -> Figures:
    with closing(peers.Bare(state, folder / "bare")) as bare:
        figures = {"stall s": timed(bare.copy), "durable s": timed(bare.write)}
        bare.discard()
    return figures


def cold_restore(state: dict, folder: Path) -> float:
    """Restore after one more step, and check that this undoes it."""

    def sums() -> list[int]:
        return [int(tensor.reshape(-1).view(torch.int32).sum()) for tensor in peers.flat_tensors(state).values()]

    restpoint.save(folder, state)
    saved = sums()
    train_step(state)
    evict(folder)
    seconds = timed(lambda: restpoint.open(folder).restore(state))
    if sums() != saved:
        sys.exit("The restored state differs from the saved one.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="use a model of 1M parameters")
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device, so no GPU test has run, and neither can the benchmark.")
    quiet()
    state = peers.gpt2(device, **(TINY if options.tiny else LARGE))
    train_step(state)
    with scratch() as folder:
        cases = {name: partial(two_saves, kind, state, folder) for name, kind in CONTENDERS.items()}
        rows = interleave(cases | {"bare copy and write": partial(limits, state, folder)}, min(ROUNDS, 3), warmup=0)
        rows["restpoint"]["cold restore s"] = cold_restore(state, folder / "restored")
    size = sum(tensor.nbytes for tensor in peers.flat_tensors(state).values())
    table(f"{size / 1e9:.3g} GB on {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}", rows)
    plain, bare = rows["restpoint"], rows["bare copy and write"]
    ratio("stall, to the bare copy", plain["stall s"], bare["stall s"], 1.1)
    for column in ("stall s", "lost with the next step s"):
        ours, theirs = rows["restpoint, overlap"][column], rows["torch-checkpointing"][column]
        ratio(f"{column.removesuffix(' s')} with overlap, to torch-checkpointing's", ours, theirs, 1)
    ratio("until durable, to the bare write", plain["durable s"], bare["durable s"], 1.1)
    if any(used and not used.has_fast_path for used in devices_of(state["model"].parameters())):
        sys.exit("The fast copy failed its check, so these figures are the plain copy's. Run `restpoint doctor`.")


if __name__ == "__main__":
    main()

"""Memory, and how costs grow: with the state's size, its number of tensors, and the run's length."""

import statistics
import sys
from functools import partial
from pathlib import Path

import psutil
import torch

import restpoint
from benchmarks.harness import Figures, evict, interleave, memory_of, quiet, ratio, scratch, table, timed, whole_process


def module_of(tensors: int, size: int) -> torch.nn.Module:
    return torch.nn.ParameterList(torch.full((size // 4,), 0.5) for _ in range(tensors))


def measure(tensors: int, size: int, **options: object) -> Figures:
    state, figures = {"model": module_of(tensors, size)}, {}
    with scratch() as folder:

        def saves() -> None:
            with restpoint.Run(folder, state, keep=1, progress=False, **options) as run:

                def one() -> Figures:
                    stall = timed(run.save)
                    return {"stall s": stall, "durable s": stall + timed(run.wait)}

                figures.update(interleave({"save": one}, rounds=3)["save"])

        figures["save MB"] = memory_of(saves)
        evict(folder)
        restore = partial(restpoint.open(folder).restore, state)
        figures["restore MB"] = memory_of(lambda: figures.update({"restore s": timed(restore)}))
    return {"state MB": tensors * size / 1e6, **figures}


def long_run(folder: Path, saves: int, state: dict, keep: restpoint.Keep | int) -> tuple[list[float], list[float]]:
    seconds, resident = [], []
    with restpoint.Run(folder, state, keep=keep, every=1, progress=False) as run:
        for step in range(saves):
            run.log(loss=1 / (step + 1), step=step + 1)
            seconds.append(timed(lambda: (run.advance(), run.wait())))
            resident.append(psutil.Process().memory_info().rss / 1e6)
    return seconds, resident


def main() -> None:
    quiet()
    measure(1, 4)  # Imports are not the state's memory.
    rows = {
        "0.8 GB": measure(100, 8_000_000),
        "8 GB": measure(1000, 8_000_000, snapshot_memory="9GB"),
        "8 GB, through 1 GB": measure(1000, 8_000_000, snapshot_memory="1GB"),
        "2,000 small tensors": measure(2000, 4096),
        "20,000 small tensors": measure(20_000, 4096),
    }
    table("Size", rows)
    ratio("a save's extra memory, to the state", rows["0.8 GB"]["save MB"], rows["0.8 GB"]["state MB"], 1.1)

    with scratch() as folder:
        _, resident = long_run(folder / "flat", 100, {"model": module_of(100, 1_000_000)}, 2)
        print(f"\n- resident memory from save 2 to save 100, of a 100 MB state: {resident[-1] - resident[1]:+.1f} MB")
        rows = {}
        for count in (100, 1000):
            run = folder / str(count)
            seconds, _ = long_run(run, count, {"model": module_of(150, 4096)}, restpoint.Keep(every=1))
            listing = interleave({"ls": partial(whole_process, [sys.executable, "-m", "restpoint", "ls", run])})["ls"]
            rows[f"{count:,} checkpoints"] = {
                "a save, ms": 1000 * statistics.median(seconds[-50:]),
                "ls s": listing["seconds"],
            }
        table("Length of the run", rows)


if __name__ == "__main__":
    main()

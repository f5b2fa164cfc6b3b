"""Saving to storage that throttles each stream, beside one stream of plain writes under the same throttle."""

import os
import shutil
import tempfile
from pathlib import Path

import torch

import restpoint
from benchmarks.harness import Figures, interleave, quiet, ratio, table, timed
from benchmarks.throttled import each_stream_at

RATE = 100e6
SIZE = 256 << 20


def main(folder: Path) -> None:
    state = {"model": torch.nn.ParameterList(torch.rand(SIZE // 64) for _ in range(16))}
    data = memoryview(bytes(SIZE))

    def one_stream() -> None:
        descriptor = os.open(folder / "bytes", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for start in range(0, SIZE, 64 << 20):
            os.write(descriptor, data[start : start + (64 << 20)])
        os.fsync(descriptor)
        os.close(descriptor)

    def save(memory: int | None) -> Figures:
        with restpoint.Run(folder / "run", state, snapshot_memory=memory, progress=False) as run:
            seconds = timed(lambda: (run.save(), run.wait()))
        restpoint.open(folder / "run").verify()
        shutil.rmtree(folder / "run")
        return {"MB/s": SIZE / 1e6 / seconds}

    cases = {
        "one stream": lambda: {"MB/s": SIZE / 1e6 / timed(one_stream)},
        "restpoint": lambda: save(None),
        "restpoint, with a buffer of a quarter of the state": lambda: save(SIZE // 4),
    }
    with each_stream_at(RATE):
        rows = interleave(cases, rounds=3)
    table(f"Saving {SIZE / 1e6:.0f} MB, at {RATE / 1e6:.0f} MB/s for each stream", rows)
    for name in list(rows)[1:]:
        ratio(f"{name}, time to one stream's", rows["one stream"]["MB/s"], rows[name]["MB/s"], 1 / 3)


if __name__ == "__main__":
    quiet()
    # In memory if possible, so that the throttle is the limit and not the disk.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as path:
        main(Path(path))

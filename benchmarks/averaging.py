"""`restpoint export --average` beside loading and summing with torch, as whole processes.

The models have random weights. BENCH_AVERAGE_GB sets the size of the large one; it needs three times that on the disk.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import restpoint
from benchmarks import harness
from benchmarks.export import measure

LARGE_GB = float(os.environ.get("BENCH_AVERAGE_GB", "2"))
MANY = 40

VERIFY = "import sys, restpoint; [checkpoint.verify() for checkpoint in restpoint.checkpoints(sys.argv[1])]"
SCRIPT = """
import os, sys, torch
from safetensors.torch import load_file, save_file
out, *files = sys.argv[1:]
total = {name: tensor.clone() for name, tensor in load_file(files[0]).items()}
for file in files[1:]:
    for name, tensor in load_file(file).items():
        total[name] += tensor
for tensor in total.values():
    tensor /= len(files)
os.mkdir(out)
save_file(total, f"{out}/model.safetensors")
"""


def write_run(location: Path, model: object, count: int) -> None:
    with restpoint.Run(location, {"model": model}, every=1, progress=False) as run:
        for _ in run.steps(count):
            for parameter in model.parameters():
                parameter.data += 0.01


def gpt2(**sizes: int) -> object:
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.1, 0.1)
    return model


def ours(folder: Path, count: int) -> partial[harness.Figures]:
    command = ["-m", "restpoint", "export", folder / "run", folder / "out", "--no-processor", "--average", count]
    return partial(measure, folder, *command, "--max-shard-size", "500MB")  # Memory must not grow with the files.


def beside_torch(folder: Path) -> harness.Figures:
    """Compare on a run of five. A save bypasses the page cache, so checkpoints are cold until they are read."""
    files = sorted((folder / "run").glob("checkpoint-*/model.safetensors"))
    script = partial(measure, folder, "-c", SCRIPT, folder / "out", *files)

    def cold(case: Callable[[], harness.Figures]) -> harness.Figures:
        harness.evict(folder / "run")
        harness.ready_free_memory(3 << 30)
        return case()

    def warm() -> harness.Figures:
        for file in files:
            with file.open("rb", buffering=0) as handle:
                while handle.read(1 << 20):
                    pass
        harness.ready_free_memory(1 << 30)
        return script()

    cases = {
        "restpoint, cold": partial(cold, ours(folder, 5)),
        "torch, cold": partial(cold, script),
        "torch, warm": warm,
    }
    verify = partial(harness.whole_process, [sys.executable, "-c", VERIFY, folder / "run"])
    cases["only verifying the five, cold"] = partial(cold, verify)
    rows = harness.interleave(cases, rounds=min(3, harness.ROUNDS), warmup=0)
    harness.table("The mean of five checkpoints of GPT-2. Only restpoint checks, hashes and fsyncs", rows)
    for name in ("torch, cold", "torch, warm"):
        harness.ratio(f"time, to {name}", rows["restpoint, cold"]["seconds"], rows[name]["seconds"], 0.5)
    return rows["restpoint, cold"]


def main() -> None:
    harness.quiet()
    with harness.scratch() as folder:
        write_run(folder / "run", gpt2(), 5)
        average = beside_torch(folder)

    rows = {}
    large = {"n_embd": 2048, "n_head": 32, "n_layer": max(1, round((LARGE_GB * 1000 - 420) / 201))}
    small = {"n_embd": 256, "n_head": 4, "n_layer": 1}
    for name, sizes, count in ((f"2 of {LARGE_GB:g} GB", large, 2), (f"{MANY} of 56 MB", small, MANY)):
        with harness.scratch() as folder:
            write_run(folder / "run", gpt2(**sizes), count)
            rows[name] = ours(folder, count)()
    harness.table("The mean of larger checkpoints, and of more; one round", rows)
    harness.ratio("peak memory, to 600 MB", max(row["peak MB"] for row in (average, *rows.values())), 600, 1)


if __name__ == "__main__":
    main()

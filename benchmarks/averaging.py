"""`restpoint export --average` beside loading and summing with torch, as whole processes.

The models have random weights. BENCH_AVERAGE_GB sets the size of the large one; it needs three times that on the disk.
"""

import os
from functools import partial
from pathlib import Path

import restpoint
from benchmarks import harness
from benchmarks.export import measure

LARGE_GB = float(os.environ.get("BENCH_AVERAGE_GB", "2"))
MANY = 40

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
    return partial(measure, folder, *command)


def main() -> None:
    harness.quiet()
    with harness.scratch() as folder:
        write_run(folder / "run", gpt2(), 5)
        files = sorted((folder / "run").glob("checkpoint-*/model.safetensors"))
        cases = {
            "restpoint export --average 5": ours(folder, 5),
            "load_file, sum in torch, save_file": partial(measure, folder, "-c", SCRIPT, folder / "out", *files),
        }
        rows = harness.interleave(cases, rounds=min(3, harness.ROUNDS))
    harness.table("The mean of five checkpoints of GPT-2 (warm cache). Only restpoint hashes and fsyncs", rows)
    average, script = rows.values()
    harness.ratio("time, to torch's", average["seconds"], script["seconds"], 0.5)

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

"""`restpoint export` of a ZeRO-3 checkpoint beside DeepSpeed's zero_to_fp32.py, as whole processes.

DeepSpeed writes the checkpoint on 2 ranks, after one step of a GPT-2 in bfloat16. BENCH_ZERO_GB sets its size on the
disk, of which a third is the weights.
"""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

import restpoint
from benchmarks import harness

SIZE_GB = float(os.environ.get("BENCH_ZERO_GB", "2"))
RANKS = 2


def write(rank: int, folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    sys.stdout = sys.stderr  # DeepSpeed logs there.
    import deepspeed
    import torch
    import transformers

    harness.quiet()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would take minutes to compile.
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    layers = max(1, round((SIZE_GB * 1000 / 12 - 39.4) / 7.09))
    config = transformers.GPT2Config(n_layer=layers, architectures=["GPT2LMHeadModel"])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    buckets = dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size", "sub_group_size"), 10_000_000)
    settings = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        config=settings | {"zero_optimization": {"stage": 3, **buckets}},
    )
    tokens = torch.tensor([[1, 2]])
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(folder / "saved")
    if rank == 0:
        config.save_pretrained(folder / "saved")


def measure(folder: Path, *command: object) -> harness.Figures:
    shutil.rmtree(folder / "out", ignore_errors=True)
    harness.evict(folder / "saved")
    figures = harness.whole_process([sys.executable, *command])
    assert restpoint.diff(folder / "saved", folder / "out").equal
    return figures


def main() -> None:
    import torch.multiprocessing

    os.environ["DS_ACCELERATOR"] = "cpu"
    with harness.scratch() as folder:
        torch.multiprocessing.spawn(write, (folder,), RANKS)
        size = sum(file.stat().st_size for file in harness.files_in(folder / "saved")) / 1e9
        paths = folder / "saved", folder / "out"
        commands = {
            "restpoint export": ("-m", "restpoint", "export", *paths, "--no-processor"),
            "zero_to_fp32.py": (folder / "saved" / "zero_to_fp32.py", *paths),
            "zero_to_fp32.py --safe_serialization": (
                folder / "saved" / "zero_to_fp32.py",
                *paths,
                "--safe_serialization",
            ),
        }
        cases = {name: partial(measure, folder, *command) for name, command in commands.items()}
        rows = harness.interleave(cases, rounds=min(3, harness.ROUNDS), warmup=0)
    harness.table(f"Export of a ZeRO-3 checkpoint of {size:.1f} GB, from a cold cache", rows)
    ours, *theirs = rows.values()
    harness.ratio("time, to zero_to_fp32.py's best", ours["seconds"], min(row["seconds"] for row in theirs), 0.5)
    harness.ratio("peak memory, to 600 MB", ours["peak MB"], 600, 1)


if __name__ == "__main__":
    main()

"""show, verify and diff as whole processes on a 5 GB checkpoint of each format, beside a cold read of its files."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

import restpoint
from benchmarks.harness import ROUNDS, Figures, evict, files_in, interleave, ratio, scratch, table, timed, whole_process

GIGABYTES = float(os.environ.get("BENCH_GB", "5"))
COMMAND = [sys.executable, "-m", "restpoint"]
Weights = dict[str, torch.Tensor]


def weights() -> Weights:
    """Shaped like a language model in bfloat16: large matrices, and as many small vectors."""
    matrix = torch.randn(2048, 4096).bfloat16()
    layers = range(round(GIGABYTES * 1e9 / matrix.nbytes))
    return {f"layers.{n}.{name}": t.clone() for n in layers for name, t in (("weight", matrix), ("bias", matrix[0]))}


def transformers(path: Path, state: Weights) -> None:
    path.mkdir()
    save_torch_state_dict(dict(state), path, max_shard_size="2GB")
    (path / "config.json").write_text('{"model_type": "llama"}')


def lightning(path: Path, state: Weights) -> None:
    torch.save({"state_dict": state, "global_step": 1, "pytorch-lightning_version": "2.6"}, path)


def accelerate(path: Path, state: Weights) -> None:
    """A third is the model, and the rest its optimizer's moments."""
    path.mkdir()
    names = list(state)
    third = len(names) // 3
    save_file({name: state[name] for name in names[:third]}, path / "model.safetensors")
    moments = {n: {"exp_avg": state[names[third + n]], "exp_avg_sq": state[names[2 * third + n]]} for n in range(third)}
    torch.save({"state": moments, "param_groups": [{"params": list(moments)}]}, path / "optimizer.bin")
    torch.save({"torch_manual_seed": torch.get_rng_state()}, path / "random_states_0.pkl")


def ours(path: Path, state: Weights) -> None:
    model = torch.nn.ParameterDict({name.replace(".", "_"): tensor for name, tensor in state.items()})
    restpoint.save(path, {"model": model})


WRITERS: dict[str, Callable[[Path, Weights], object]] = {
    "restpoint": ours,
    "Transformers": transformers,
    "Lightning": lightning,
    "Accelerate": accelerate,
    "DCP": lambda path, state: dcp.save({"model": state}, checkpoint_id=path, no_dist=True),
}


def cold_read(path: Path) -> Figures:
    buffer = bytearray(8 << 20)

    def read() -> None:
        for file in files_in(path):
            with file.open("rb", buffering=0) as handle:
                while handle.readinto(buffer):
                    pass

    evict(path)
    return {"seconds": timed(read)}


def cold(path: Path, *arguments: object) -> Figures:
    evict(path)
    return whole_process([*COMMAND, *arguments])


def measure(path: Path) -> Figures:
    show = interleave({"show": lambda: cold(path, "show", path)}, warmup=0)["show"]
    cases = {"read": lambda: cold_read(path), "verify": lambda: cold(path, "verify", path)}
    passes = interleave(cases, rounds=max(1, ROUNDS // 3), warmup=0)
    return {
        "show s": show["seconds"],
        "show MB": show["peak MB"],
        "cold read s": passes["read"]["seconds"],
        "verify s": passes["verify"]["seconds"],
        "verify MB": passes["verify"]["peak MB"],
    }


def main() -> None:
    state, rows = weights(), {}
    with scratch() as folder:
        for name, write in WRITERS.items():
            write(folder / name, state)
            rows[name] = measure(folder / name)
            if name in ("restpoint", "Accelerate"):
                shutil.rmtree(folder / name)
        compared = cold(folder, "diff", folder / "Transformers", folder / "DCP")
    table(f"Inspecting {GIGABYTES:g} GB, as whole processes with a cold cache", rows)
    for name, row in rows.items():
        ratio(f"{name}: verify against a cold read", row["verify s"], row["cold read s"], 1.5)
    table("diff", {"Transformers against DCP": compared})


if __name__ == "__main__":
    main()

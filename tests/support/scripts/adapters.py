"""What the child processes of the adapter tests run."""

import importlib.util
import os
import signal
from pathlib import Path

import torch
from torch import nn

import restpoint
from support import processes
from support.adapters import Classifier, adam, fit_one_batch, lora


def hold_claim(path, held, release):
    with restpoint.claim(path):
        held.set()
        release.wait(120)


def save_head_and_die_at_rename(path):
    os.replace = lambda *_: os._exit(9)
    restpoint.save_head(path, Classifier(head_seed=7), label="second")


def _join(rank, ranks, folder):
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=ranks)


def sharded_fingerprints(rank, ranks, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    from restpoint._adapters.fingerprints.live import take_fingerprints

    _join(rank, ranks, folder)
    mesh = init_device_mesh("cpu", (ranks,))
    torch.manual_seed(0)
    whole = {
        "rows": torch.randn(7, 9),
        "columns": torch.randn(5, 9, 3),
        "one": torch.randn(1, 40),
        "all": torch.randn(33),
    }
    placements = {"rows": Shard(0), "columns": Shard(1), "one": Shard(0), "all": Replicate()}
    shared = {name: distribute_tensor(tensor, mesh, [placements[name]]) for name, tensor in whole.items()}
    assert take_fingerprints(shared) == take_fingerprints(whole)
    torch.distributed.destroy_process_group()


def train_on_ranks(rank, ranks, folder, kind, engine, name, stop):
    """Trains to step 4, or leaves after `stop`. A norm of the base trains too."""
    from torch.distributed.fsdp import fully_shard

    _join(rank, ranks, f"{folder}/{name}-{stop}")
    model = lora() if kind == "lora" else Classifier()
    late = model.base_model.model.transformer.ln_f if kind == "lora" else model.encoder[4]
    late.requires_grad_(True)
    wrapped = fully_shard(model) if engine == "fsdp" else nn.parallel.DistributedDataParallel(model)
    optimizer = adam(model)
    state = {"model": wrapped if kind == "lora" else restpoint.trainable(wrapped), "optimizer": optimizer}
    with restpoint.Run(f"{folder}/{name}", state, every=2, progress=False) as run:
        for step in run.steps(4):
            fit_one_batch(wrapped.train(), optimizer)
            if step == stop:
                run.stop()
    if kind == "head" and (engine == "fsdp" or rank == 0):
        restpoint.save_head(f"{folder}/{name}.safetensors", wrapped)
    torch.distributed.destroy_process_group()


def load_example(name):
    spec = importlib.util.spec_from_file_location(name, processes.ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def finetune_until_killed(location, steps):
    """Runs the LoRA example, and gets SIGKILL within a step once a checkpoint is committed."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def die(*_):
        if list(Path(location).glob("checkpoint-*/restpoint.json")):
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(die)
    load_example("lora_finetune").main([location, "--steps", str(steps), "--every", "3"])

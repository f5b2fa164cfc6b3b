"""Scripts in which something happens to one rank only. Start them with `ranks.launch`."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import restpoint


def source_on_rank_0_only(folder, option):
    source = Path(folder) / ("source" if dist.get_rank() == 0 else "missing")
    with restpoint.Run(Path(folder) / "run", {"model": nn.Linear(2, 2)}, timeout="20s", **{option: source}):
        pass


def trainer_signalled_in_its_last_step(folder):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    from support.scripts.with_trainer import Interrupt, fit

    callbacks = [Interrupt(2, signal.SIGUSR1)] if dist.get_rank() == 1 else []
    fit(folder, *callbacks, resume=True, max_steps=2, save_strategy="no")


def mirrored_training(location, mirror, signalled_at):
    """Train a sharded model for six steps, and return the step that it began at and this rank's last weights."""
    torch.manual_seed(0)
    model = fully_shard(nn.Linear(4, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    with restpoint.Run(location, {"model": model, "optimizer": optimizer}, mirror=mirror, progress=False) as run:
        first = run.step
        for step in run.steps(6):
            model(torch.randn(2, 4) + dist.get_rank()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == signalled_at and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
    return first, model.weight.to_local().tolist()


def without_gloo(location):
    """Any new gloo group would fail to find its interface, as between hosts that reach each other only with NCCL."""
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(RuntimeError, match="absent0"):
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    with restpoint.Run(location, {"model": nn.Linear(2, 2)}, progress=False) as run:
        for step in run.steps(9):
            if step == 2 and dist.get_rank() == 1:
                run.stop()
    return run.step


class _Fragile:
    def __init__(self, where=None):
        self.where, self.calls = where, 0

    def break_at(self, where):
        if where == self.where:
            raise RuntimeError("broken on purpose")

    def state_dict(self):
        self.calls += 1
        self.break_at({1: "binding", 2: "settings"}.get(self.calls, ""))
        return {}

    def load_state_dict(self, state):
        self.break_at("loading")


def fail_on_one_rank(folder, where, failing):
    """Return this rank's error. The failing rank stays until the others have theirs, which no timeout gives them."""
    with restpoint.Run(folder / "run", {"thing": _Fragile()}, progress=False) as run:
        run.advance()
    thing = _Fragile(where if dist.get_rank() == failing else None)
    try:
        with restpoint.Run(folder / "run", {"thing": thing}, every=2, progress=False, timeout="1h") as run:
            for step in run.steps(10**9 if where == "step" else 2):
                thing.break_at("step" if step == 3 else "")
            thing.break_at("leaving")
    except Exception as error:
        dist.barrier()
        return error


def stall_in_a_step(location):
    try:
        with restpoint.Run(location, {}, progress=False, timeout="2s") as run:
            for step in run.steps(9):
                if step == 3 and dist.get_rank() == 1:
                    dist.barrier()
                    os._exit(0)
    except restpoint.CheckpointError as error:
        dist.barrier()
        return error


def count_keys(location):
    store, counts = dist.distributed_c10d._get_default_store(), []
    with restpoint.Run(location, {}, progress=False) as run:
        for step in run.steps(60):
            if step in (10, 50):
                dist.barrier()
                counts.append(store.num_keys())
                dist.barrier()
    return counts

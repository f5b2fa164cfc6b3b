"""Scripts for real gloo ranks, which meet through a file."""

import errno
import faulthandler
import os
import pickle
import signal
import threading
import traceback
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import restpoint
from support import processes


def launch(folder, size, target, *args, **options):
    """What each rank returned or raised; or its exit code, if it died."""
    meeting = Path(folder) / f"meeting-{uuid.uuid4().hex}"
    meeting.mkdir()
    ranks = [processes.start(_rank, meeting, rank, size, target, args, options) for rank in range(size)]
    codes = [processes.finish(process) for process in ranks]
    results = [meeting / str(rank) for rank in range(size)]
    return [
        pickle.loads(path.read_bytes()) if path.exists() else code for path, code in zip(results, codes, strict=True)
    ]


def _rank(meeting, rank, size, target, args, options):
    faulthandler.dump_traceback_later(170, exit=True)  # A rank that hangs then shows where.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{meeting}/store", rank=rank, world_size=size)
    try:
        result = target(*args, **options)
    except BaseException as error:
        traceback.print_exc()
        result = error
    (meeting / str(rank)).write_bytes(pickle.dumps(result))
    os._exit(0)


class Net(nn.Module):
    """Five rows shard unevenly, and the head has fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(3, 5), nn.BatchNorm1d(5)
        self.up, self.down, self.head = nn.Linear(5, 6), nn.Linear(6, 4), nn.Linear(4, 1)

    def forward(self, x):
        x = nn.functional.dropout(self.norm(self.first(x)), 0.2)
        return self.head(self.down(self.up(x).relu()))


def build(kind):
    torch.manual_seed(0)
    model, size = Net(), dist.get_world_size()
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        for part in (model.up, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (size,)))
    elif kind == "tp":
        parallelize_module(model, init_device_mesh("cpu", (size,)), plan)
    elif kind == "2d":
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    elif kind == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("replicate", "shard")))
    replica, replicas = {"tp": (0, 1), "2d": (dist.get_rank() // 2, size // 2)}.get(kind, (dist.get_rank(), size))
    torch.manual_seed(replica)
    samples = range(36)
    loader = DataLoader(samples, batch_size=2, sampler=DistributedSampler(samples, replicas, replica))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    return {"model": model, "optimizer": optimizer, "data": restpoint.resumable(loader), "seen": []}


def whole(state):
    def gather(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    model = getattr(state["model"], "module", state["model"])
    moments = state["optimizer"].state
    return {
        name: [gather(parameter), *(gather(moments[parameter][key]) for key in sorted(moments[parameter]))]
        for name, parameter in model.named_parameters()
    }


def train_rank(location, kind, total, *, event=None, **options):
    """`event` is (rank, step, what happens to that rank in that step)."""
    state = build(kind)
    with restpoint.Run(location, state, progress=False, **{"every": 2, **options}) as run:
        resumed, batches, start = whole(state), state["data"].forever(), run.step
        state["seen"].clear() if options.get("resume_from") else None
        for step in run.steps(total):
            batch = next(batches)
            state["seen"] += batch.tolist()
            state["model"](batch[:, None] / 36 + torch.randn(2, 3)).square().mean().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            run.log(step_number=step)
            if event and event[0] in (dist.get_rank(), "all") and event[1] == step:
                EVENTS[event[2]](run)
    return {"start": start, "resumed": resumed, "end": whole(state), "seen": state["seen"], "step": run.step}


def _in_the_next_write(action):
    def arm(run):
        from restpoint._stores import LocalStore

        run.wait()
        LocalStore.write = lambda *args, **options: action()

    return arm


def _fill_disk():
    raise restpoint.StorageError(f"Could not write: the disk is full ({os.strerror(errno.ENOSPC)}).")


def _hang():
    threading.Timer(6, os._exit, [9]).start()
    threading.Event().wait()


EVENTS = {
    "sigterm": lambda run: signal.raise_signal(signal.SIGTERM),
    "save": lambda run: run.save(),
    "stop": lambda run: run.stop(),
    "hour passes": lambda run: setattr(run._schedule, "_last_time", -1e9),
    "dies in save": _in_the_next_write(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "disk fills": _in_the_next_write(_fill_disk),
    "hangs in save": _in_the_next_write(_hang),
}


def two_loops(location, stoppers, at):
    with restpoint.Run(location, {}) as run:
        for step in run.steps(3):
            if step == at and dist.get_rank() in stoppers:
                run.stop()
        return list(run.steps(6))


def at_own_location(folder):
    return train_rank(Path(folder) / f"host-{dist.get_rank()}", "ddp", 1)


def language_model():
    import transformers

    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=31))


def save_language_model(folder):
    from restpoint._save import plan

    plan._LEAST_SHARD = 1000
    restpoint.save(Path(folder) / "ddp", {"model": nn.parallel.DistributedDataParallel(language_model())})
    restpoint.save(Path(folder) / "fsdp", {"model": fully_shard(language_model(), mesh=init_device_mesh("cpu", (2,)))})


def save_odd(location, what):
    state = {"model": nn.Linear(2, 2)}
    if what == "overlapped zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        parameters = state["model"].parameters()
        state["optimizer"] = ZeroRedundancyOptimizer(parameters, torch.optim.Adam, overlap_with_ddp=True)
    if what == "one rank's value":
        state["extra"] = object() if dist.get_rank() else 1
    if what == "one rank's entry" and dist.get_rank():
        state["extra"] = 1
    with restpoint.Run(location, state):
        pass


def save_and_restore_unlike_models(location):
    torch.manual_seed(0)
    saved, fresh = nn.Embedding(9, 99), nn.Embedding(9, 99)
    saved.weight.data[5] = dist.get_rank()
    restpoint.save(location, {"model": saved}).restore({"model": fresh})
    return torch.equal(saved.weight, fresh.weight)

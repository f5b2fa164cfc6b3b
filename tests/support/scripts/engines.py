"""One small model under each of torch's engines. Start these with `ranks.launch`.

An engine is a name, such as "fsdp1", or for pipeline stages the layers of each, such as "01|23".
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

import restpoint
from support.scripts.ranks import EVENTS

FSDP1 = {
    "fsdp1": {},
    "fsdp1 orig": {"use_orig_params": True},
    "fsdp1 grad_op": {"use_orig_params": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    "fsdp1 no_shard": {"sharding_strategy": ShardingStrategy.NO_SHARD},
    "fsdp1 hybrid": {"use_orig_params": True, "sharding_strategy": ShardingStrategy.HYBRID_SHARD},
    "fsdp1 bf16": {"mixed_precision": MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)},
}


class Block(nn.Module):
    """Its sizes divide by no number of ranks. It has a buffer and extra state, and its kernel is not row-major."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.calls = nn.Linear(5, 7), nn.Linear(7, 5), 0
        self.kernel = nn.Parameter(torch.randn(5, 3, 2).permute(2, 0, 1))
        self.register_buffer("shift", torch.randn(5))

    def forward(self, x):
        self.calls += 1
        return x + self.down(nn.functional.dropout(self.up(x).tanh(), 0.1)) + self.kernel.sum((0, 2)) * self.shift

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Stack(nn.Module):
    def __init__(self, row_major):
        super().__init__()
        self.layers = nn.ModuleDict({str(number): Block() for number in range(4)})
        self.register_buffer("scale", torch.tensor(0.5))  # Every stage has it.
        for layer in self.layers.values() if row_major else ():
            layer.kernel.data = layer.kernel.data.contiguous()

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x) * self.scale
        return x


def _groups(model):
    named = list(model.named_parameters())
    groups = [{"params": [p for name, p in named if "bias" not in name]}]
    return [*groups, {"params": [p for name, p in named if "bias" in name], "weight_decay": 0.0}]


def _stage(model, layout, rename):
    """Keep this rank's layers, with FSDP2 inside if a stage has several ranks, and return the function of a step."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    stages = layout.split("|")
    mesh = init_device_mesh("cpu", (len(stages), dist.get_world_size() // len(stages)), mesh_dim_names=("pp", "dp"))
    index = mesh["pp"].get_local_rank()
    model.layers = nn.ModuleDict({str(n) if rename else key: model.layers[key] for n, key in enumerate(stages[index])})
    for part in (*model.layers.values(), model) if mesh["dp"].size() > 1 else ():
        fully_shard(part, mesh=mesh["dp"])
    example = torch.zeros(2, 5, requires_grad=index > 0), torch.zeros(2, 5, requires_grad=True)
    stage = PipelineStage(model, index, len(stages), torch.device("cpu"), *example, group=mesh["pp"].get_group())
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    return lambda x: schedule.step(*[x] * (index == 0), target=-x)


def build(engine, seed=0, *, rename=False, one_group=False):
    """Return the state, and the function that does a forward and backward pass."""
    torch.manual_seed(seed)
    model, size = Stack(row_major=engine not in FSDP1), dist.get_world_size()
    make, backward = torch.optim.AdamW, lambda x: (model(x).float() + x).square().mean().backward()
    if "|" in engine:
        backward = _stage(model, engine, rename)
    elif engine in FSDP1:
        options = {"auto_wrap_policy": ModuleWrapPolicy([Block]), "device_id": torch.device("cpu"), **FSDP1[engine]}
        if engine == "fsdp1 hybrid":
            options["device_mesh"] = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicate", "shard"))
        model = FullyShardedDataParallel(model, **options)
    elif engine == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    elif engine.startswith("zero"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def make(groups, **settings):
            return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, None, engine == "zero buckets", **settings)

        model = nn.parallel.DistributedDataParallel(model)
    else:
        assert engine == "plain"
    optimizer = make(list(model.parameters()) if one_group else _groups(model), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    torch.manual_seed(seed + dist.get_rank())
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, backward


def _whole(value):
    value = value.full_tensor() if isinstance(value, DTensor) else value
    return value.detach().float().tolist() if isinstance(value, torch.Tensor) else value


def held(state):
    """Return this rank's whole weights, moments and rates by name, as the engine's own calls give them."""
    model, optimizer = state["model"], state["optimizer"]
    if isinstance(model, FullyShardedDataParallel):
        # Offloading takes `cpu()` for a copy, so on a CPU it would give every moment the last one's values.
        config = FullOptimStateDictConfig(offload_to_cpu=False)
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config):
            moments = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"] if optimizer.state else {}
    else:
        model, inner = getattr(model, "module", model), getattr(optimizer, "optim", optimizer)
        moments = {name: inner.state[p] for name, p in model.named_parameters() if p in inner.state}
    found = {name: _whole(value) for name, value in model.state_dict().items()}
    found |= {f"{name} {key}": _whole(value) for name, fields in moments.items() for key, value in fields.items()}
    return found | {"rate": optimizer.param_groups[0]["lr"]}


def _engine_in_use(state):
    """Describe what really trains, for a test to compare with what it asked for."""
    model, first = state["model"], next(state["model"].parameters())
    shards = first.device_mesh.size() if isinstance(first, DTensor) else 1
    kinds = type(model).__name__, type(state["optimizer"]).__name__
    return *kinds, shards, len(model.layers if hasattr(model, "layers") else model.module.layers), dist.get_world_size()


def train(location, engine, total, *, seed=0, rename=False, one_group=False, event=None, **options):
    """Train up to a step, and return what this rank held on entering and at the end. `event` is `train_rank`'s."""
    state, backward = build(engine, seed, rename=rename, one_group=one_group)
    with restpoint.Run(location, state, **{"every": 2, "keep": None, "progress": False, **options}) as run:
        start, entered = run.step, held(state) if run.step or options.get("init") else None
        for step in run.steps(total):
            backward(torch.randn(4, 5))
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            state["scheduler"].step()
            if event and event[:2] == (dist.get_rank(), step):
                EVENTS[event[2]](run)
    return {"start": start, "entered": entered, "end": held(state), "engine": _engine_in_use(state)}


def train_and_resume(folder, engine, **options):
    """Train for four steps, and then do the last two again in other objects, from the checkpoint."""
    unbroken = train(folder / "unbroken", engine, 4, overlap=True, **options)
    source = folder / "unbroken/checkpoint-2"
    return unbroken, train(folder / "resumed", engine, 4, seed=7, resume_from=source, **options)


def restore_alone(location, engine, **options):
    """Restore without a Run, in which the ranks do not meet."""
    state, _ = build(engine, seed=7, **options)
    restpoint.open(location).restore(state)
    return held(state)


def evaluate_then_restore(location, engine):
    """Return the outputs of a fresh model after a restore, and of one that had run a forward pass before it."""
    outputs = []
    for evaluates in (False, True):
        model = build(engine, seed=7)[0]["model"].eval()
        with torch.no_grad():
            if evaluates:
                model(torch.ones(2, 5))
            restpoint.open(location).restore({"model": model})
            torch.manual_seed(0)  # Its dropout is always on.
            outputs.append(model(torch.ones(2, 5)).tolist())
    return outputs

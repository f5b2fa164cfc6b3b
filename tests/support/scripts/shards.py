"""Scripts for ranks that hold a model in other ways than FSDP2 and DDP do: a toy engine, stages and experts."""

import logging
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import restpoint
from restpoint import _binders
from restpoint._format.tensors import Region
from restpoint._state.entry import Entry
from restpoint._state.weights import weights_state
from restpoint._torch.shards import GlobalTensor

SHAPE = (7, 10)
WHOLE = {"weight": torch.arange(70.0).reshape(SHAPE), "moment": -torch.arange(70.0).reshape(SHAPE)}
# A pinwheel around a centre, which no grid gives, and a cut of the flattened tensor as ZeRO makes it.
PINWHEEL = [((0, 0), (2, 7)), ((0, 7), (5, 3)), ((5, 3), (2, 7)), ((2, 0), (5, 3)), ((2, 3), (3, 4))]
FLAT = [((0, 0), (2, 10)), ((2, 0), (1, 4)), ((2, 4), (1, 6)), ((3, 0), (4, 10))]
REGIONS = {
    "one": [PINWHEEL],
    "two": [PINWHEEL[0::2], PINWHEEL[1::2]],
    "three": [FLAT[:2], FLAT[2:], []],
    "shared centre": [PINWHEEL[0::2], [*PINWHEEL[1::2], PINWHEEL[4]]],
    "gap": [PINWHEEL[:2], PINWHEEL[2:4]],
    "nothing": [[]],
}


class ToyEngine:
    """Keeps this rank's parts of a weight and of its moment end to end in flat buffers."""

    def __init__(self, layout, *, trained):
        regions = [Region(*region) for region in REGIONS[layout][dist.get_rank()]]
        sizes = [region.shape[0] * region.shape[1] for region in regions]
        self.parts = {}
        for name, whole in WHOLE.items():
            flat = torch.full((sum(sizes),), 999.0).split(sizes)
            self.parts[name] = [(region, run.view(region.shape)) for region, run in zip(regions, flat, strict=True)]
            for region, part in self.parts[name] if trained else ():
                part.copy_(whole[region.slices])

    def tensor(self, name):
        return GlobalTensor(SHAPE, torch.float32, self.parts[name])


class ToyEntry(Entry):
    role = "weights"

    @classmethod
    def bind(cls, name, value, app_state):
        return cls(name, value) if isinstance(value, ToyEngine) else None

    def __init__(self, name, engine):
        super().__init__(name)
        self.engine = engine

    def capture(self):
        tensors = {"weight": self.engine.tensor("weight")}
        options = {"layout": "module", "weight_files": "model.safetensors", "aliases": {}, "buffers": (), "details": {}}
        return weights_state(self, tensors, {}, **options)

    def plan_restore(self, saved, plan):
        plan.match(self.name, saved.tensors, {"weight": self.engine.tensor("weight")})


def _toy_state(engine):
    _binders.BINDERS.insert(0, ToyEntry.bind)
    return {"model": engine, "moments": {"weight": engine.tensor("moment")}}


def save_toy(location, layout, *, diverge=False):
    engine = ToyEngine(layout, trained=True)
    if diverge and dist.get_rank():
        engine.parts["weight"][-1][1][-1, -1] += 1
    restpoint.save(location, _toy_state(engine))


def restore_toy(location, layout):
    """Return each part's name, region and values."""
    engine = ToyEngine(layout, trained=False)
    restpoint.open(location).restore(_toy_state(engine))
    return [(name, region, part.tolist()) for name, parts in engine.parts.items() for region, part in parts]


def on_submesh(location, *, differ_from=None, outer="outer"):
    """Train three steps on a mesh of one rank's own, and return the local weights on entering and at the end.

    The ranks are replicas until step `differ_from`, at which one value of rank 1 changes.
    """
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=(outer, "inner"))["inner"]
    sharded = fully_shard(nn.Linear(4, 200), mesh=mesh)
    model = nn.ModuleList([sharded, parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel())])

    def weights():
        return [parameter.to_local().tolist() for parameter in model.parameters()]

    def train(step):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.to_local().add_(step)
            sharded.weight.to_local()[-1, -1] += step == differ_from and dist.get_rank() == dist.get_world_size() - 1

    train(0)
    with restpoint.Run(location, {"model": model}, every=1, keep=None, progress=False) as run:
        entering = weights()
        for step in run.steps(3):
            train(step)
    return entering, weights()


def _warnings():
    """Return a list that receives restpoint's warnings from now on."""
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("restpoint").addHandler(handler)
    return warnings


def train_replicated(location, drift):
    model, warnings = distribute_module(nn.Linear(4, 200), init_device_mesh("cpu", (2,))), _warnings()
    with restpoint.Run(location, {"model": model}, every=1, keep=None, progress=False) as run:
        for _ in run.steps(3):
            model.weight.data.to_local()[-1, -1] += drift * dist.get_rank()
    return [warning for warning in warnings if "replicas" in warning]


class Expert(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.routed = 0

    def get_extra_state(self):
        return {"routed": self.routed}

    def set_extra_state(self, state):
        self.routed = state["routed"]


def train_experts(location):
    expert, keep = Expert(), restpoint.Keep(lowest={"loss": 1}, full=1)
    with restpoint.Run(location, {"model": expert}, every=1, keep=keep, progress=False) as run:
        for step in run.steps(3):
            expert.routed = 100 * dist.get_rank() + step
            expert.weight.data.fill_(expert.routed)
            run.log(loss=step)


def strip_and_restore_buffers(location):
    """Return this rank's statistics as the first checkpoint has them, once that is weights-only."""
    norm, keep = nn.BatchNorm1d(2), restpoint.Keep(last=2, full=1)
    with restpoint.Run(location, {"model": norm}, every=1, keep=keep, progress=False) as run:
        for step in run.steps(2):
            norm.running_mean.fill_(100 * dist.get_rank() + step)
    dist.barrier()
    restpoint.open(location, step=1).restore({"model": norm})
    return norm.running_mean.unique().item()


def restore_expert(location):
    """Return the expert's one weight value, its extra state, and the warnings."""
    expert, warnings = Expert(), _warnings()
    restpoint.open(location).restore({"model": expert})
    return expert.weight.unique().item(), expert.routed, warnings


def resume_under_ddp(location, how):
    """Make the ranks differ far into a tensor, in a way that DDP does not mend, and tell if a restore keeps that."""

    def halve_the_rows_used(table, inputs):
        table.weight.data[inputs[0]] /= 2

    def build():
        torch.manual_seed(0)
        table = nn.Embedding(100, 64, max_norm=1.0 if how == "max_norm" else None)
        if how == "hook":
            table.register_forward_pre_hook(halve_the_rows_used)
        group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()] if how == "stages" else None
        model = nn.parallel.DistributedDataParallel(table, process_group=group)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    def tensors(state):
        weight = state["model"].module.weight
        return torch.stack([weight, state["optimizer"].state[weight]["momentum_buffer"]])

    saved, fresh = build(), build()
    with saved["model"].no_sync() if how in ("local steps", "averaged") else nullcontext():
        saved["model"](torch.tensor([10 + dist.get_rank()])).sum().backward()
    saved["optimizer"].step()
    if how == "averaged":  # As in post-local SGD, which leaves each rank its own momentum.
        dist.all_reduce(saved["model"].module.weight.data.div_(2))
    restpoint.save(location, saved).restore(fresh)
    return torch.equal(tensors(saved), tensors(fresh))


def grown_embedding(location, rows, seed, grow):
    """Train a sharded embedding for one step more, and return its weights and moments as it resumed, and after.

    Its rate depends on its rows, and must take effect on every rank.
    """
    torch.manual_seed(seed)
    model = fully_shard(nn.Embedding(rows, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=rows / 1000)
    state, options = {"model": model, "optimizer": optimizer}, {"config": {"rows": rows}, "apply_edits": True}

    def whole():
        moment = optimizer.state[model.weight].get("exp_avg") if optimizer.state else None
        return model.weight.full_tensor().tolist(), None if moment is None else moment.full_tensor().tolist()

    with restpoint.Run(location, state, grow=grow, progress=False, **options) as run:
        assert optimizer.param_groups[0]["lr"] == rows / 1000
        resumed = whole()
        model(torch.arange(rows)).square().sum().backward()
        optimizer.step()
        run.advance()
    return resumed, whole()

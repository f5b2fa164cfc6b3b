"""Jobs that use a DeepSpeed engine in less usual ways, or put a fault in its way."""

import itertools
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import restpoint
from restpoint._engines.deepspeed import internals, partition_state
from support import zero
from support.comparing import stored_state
from support.faults import Faults
from support.scripts.with_deepspeed import Net, build, counters, held, step, train, warnings_of_restpoint
from support.training import quiet_run


class Blockwise(torch.optim.Optimizer):
    """Keeps one number for each block of four elements, as 8-bit optimizers do."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                sizes = torch.stack([block.abs().max() for block in parameter.grad.reshape(-1).split(4)])
                sizes = self.state[parameter]["absmax"] = self.state[parameter].get("absmax", 1) + sizes
                scale = sizes.repeat_interleave(4)[: parameter.numel()].view_as(parameter)
                parameter -= group["lr"] * parameter.grad / scale


def fused_adam(groups, lr):
    """DeepSpeed's FusedAdam, with its kernel written in torch, since that takes minutes to compile."""
    from deepspeed.ops.adam import fused_adam

    def kernel(_, __, tensors, lr, beta1, beta2, eps, step, *others):
        assert type(step) is int
        for grad, weight, first, second in zip(*tensors, strict=True):
            first.lerp_(grad, 1 - beta1)
            second.lerp_(grad.square(), 1 - beta2)
            weight -= lr * first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + eps)

    with patch.object(fused_adam, "FusedAdamBuilder") as builder:
        builder().load().multi_tensor_adam = kernel
        return fused_adam.FusedAdam(groups, lr)


def cpu_adam(groups, lr):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(groups, lr)


def with_cpu_adam(folder, setup):
    """Enough steps for the kernel's running powers of the betas to differ from `pow`."""
    unbroken = train(folder / "unbroken", setup, 16, kind=cpu_adam)
    train(folder / "run", setup, 13, kind=cpu_adam)
    return unbroken, train(folder / "run", setup, 16, 1, kind=cpu_adam)


def from_deepspeeds_own(folder, old, new):
    """DeepSpeed saves three steps, and a run goes on in that very folder. The first engine takes two more too."""
    state = build(old)
    for _ in range(3):
        step(state)
    state["model"].save_checkpoint(folder)
    saved = held(state)
    for _ in range(2):
        step(state)
    return saved, (counters(state["model"]), state["model"].get_lr()), train(folder, new, 5, 1)


def under_other_names(folder):
    """The script names the optimizer and the scheduler itself, and has a second engine that only infers."""
    import deepspeed

    ends = []
    for seed, total in ((0, 2), (1, 2)):
        engine = build("stage 3, bf16", seed)["model"]
        torch.manual_seed(seed + 10)
        teacher = deepspeed.initialize(model=Net().eval(), config=zero.config(3))[0]
        with torch.no_grad():
            teacher(torch.ones(2, 5, dtype=torch.int64))  # This leaves its small parameters gathered.
        state = {"adam": engine.optimizer, "student": engine, "teacher": teacher, "lr": engine.lr_scheduler}
        with quiet_run(folder, state) as run:
            for _ in run.steps(total):
                step({"model": engine})
        with torch.no_grad():
            ends.append(held({"model": engine}) | {"taught": teacher(torch.ones(2, 5, dtype=torch.int64))})
    return ends, list(restpoint.open(folder)._reader.entries)


def with_an_edited_rate(folder):
    train(folder, "stage 3", 2)
    state = build("stage 3", kind=lambda groups, lr: torch.optim.AdamW(groups, lr=lr / 10))
    with quiet_run(folder, state, apply_edits=True):
        return state["model"].get_lr()


def from_weights_alone(folder, setup):
    """Starts from a plain model's weights, and gives the outputs of both."""
    torch.manual_seed(5)
    model, tokens = Net(), torch.arange(10).view(2, 5)
    restpoint.save(folder / "weights", {"model": model})
    engine = build(setup)["model"]
    with quiet_run(folder / "run", {"model": engine}, init=folder / "weights"), torch.no_grad():
        return [(torch.manual_seed(0), one(tokens))[1] for one in (engine, model.bfloat16())]


def then(folder, first, second, first_kind=None, **options):
    """Three steps in one setup, and a fourth in another. `options` are for the second."""
    kind = first_kind or options.get("kind", torch.optim.AdamW)
    return train(folder, first, 3, kind=kind), train(folder, second, 4, 1, **options)


def with_wrong_offsets(folder):
    """The fragments of two parameters of one size are taken for each other's, as a new DeepSpeed might cause."""
    train(folder, "stage 2, bf16", 2)
    find = internals._joined_fragment
    state = build("stage 2, bf16", 1)
    model = state["model"].module
    swap = {model.conv.bias: model.norm.bias, model.norm.bias: model.conv.bias}

    def swapped(parameter, *others):
        return find(swap.get(parameter, parameter), *others)._replace(parameter=parameter)

    with patch.object(internals, "_joined_fragment", swapped):
        restpoint.open(folder).restore(state)


def with_moments_lost_in_loading(folder):
    train(folder, "stage 3", 2)
    with patch.object(partition_state, "_zero_between", lambda buffer, filled: dist.get_rank() and buffer.zero_()):
        train(folder, "stage 3", 3)


def with_an_attribute_gone(folder, setup, attribute):
    state = build(setup)
    wrapper = state["model"].optimizer
    with pytest.MonkeyPatch.context() as undo:
        undo.delattr(wrapper if attribute in vars(wrapper) else type(wrapper), attribute)
        restpoint.save(folder, state)


def saving(folder, setup, arrange):
    """What restpoint says when it saves the state that a function of `ARRANGEMENTS` makes of an engine."""
    with warnings_of_restpoint() as said:
        restpoint.save(folder, ARRANGEMENTS[arrange](build(setup)["model"]))
    return "\n".join(said)


def _in_mid_accumulation(engine):
    engine.backward(engine(torch.ones(2, 5, dtype=torch.int64)))
    engine.step()
    return {"model": engine}


def _loaded_too_late(engine):
    torch.manual_seed(9)
    engine.module.conv.load_state_dict(Net().conv.state_dict())
    return {"model": engine}


def _offloaded(engine):
    engine.offload_states(pin_memory=False)
    return {"model": engine}


def _pipeline(_):
    import deepspeed

    model = deepspeed.PipelineModule([torch.nn.Linear(2, 2) for _ in range(2)], num_stages=2)
    return {"model": deepspeed.initialize(None, model, torch.optim.AdamW(model.parameters()), config=zero.config(0))[0]}


def _experts(_):
    from deepspeed.moe.layer import MoE

    model = MoE(2, torch.nn.Linear(2, 2), num_experts=2, ep_size=2)
    return {"model": zero.initialize(model, torch.optim.AdamW(model.parameters()), 0)}


ARRANGEMENTS = {
    "mid-accumulation": _in_mid_accumulation,
    "loaded too late": _loaded_too_late,
    "module": lambda engine: {"model": engine.module},
    "optimizer": lambda engine: {"optimizer": engine.optimizer},
    "nested": lambda engine: {"model": torch.nn.ModuleList([engine])},
    "offloaded": _offloaded,
    "experts": _experts,
    "pipeline": _pipeline,
}


def after_a_flipped_bit(folder, setup):
    unbroken = train(folder, setup, 4, every=2)
    if dist.get_rank() == 0:
        file = folder / "checkpoint-4/state/rank-00001.safetensors"
        data = file.read_bytes()
        file.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    dist.barrier()
    return unbroken, train(folder, setup, 4, 1, every=2)


def fault_sweep(folder, setup, rank, stride):
    """Fail one rank's Nth call to the system in the save of step 2, and all later ones. Then train on to step 3."""
    train(folder / "whole", setup, 3, every=1)
    train(folder / "start", setup, 1)
    expected, outcomes = {n: stored_state(folder / f"whole/checkpoint-{n}") for n in (1, 2, 3)}, []
    state = build(setup, 1)  # One engine serves them all, so it is also restored when it has optimizer state.

    def go_on(location, total, faults=None):
        with quiet_run(location, state, every=1) as run:
            try:
                for _ in run.steps(total):
                    step(state)
                    if faults:
                        faults.armed = dist.get_rank() == rank
                run.wait()
            finally:
                if faults:
                    run._checkpointer._saver.background.submit(partial(setattr, faults, "armed", False)).result()

    for first in itertools.count(1, stride):
        location, error = folder / str(first), None
        if dist.get_rank() == 0:
            shutil.copytree(folder / "start", location)
        dist.barrier()
        with pytest.MonkeyPatch.context() as undo:
            faults = Faults(undo, location, first, fatal=True)
            try:
                go_on(location, 2, faults)
            except restpoint.StorageError as raised:
                error = raised
        hit = torch.tensor(int(bool(faults.hit)))
        dist.all_reduce(hit)
        if not hit:
            return outcomes
        newest = restpoint.open(location)
        is_whole = stored_state(location) == expected[newest.step]
        dist.barrier()
        go_on(location, 3)
        outcomes.append((error is not None, newest.step, is_whole, stored_state(location) == expected[3]))

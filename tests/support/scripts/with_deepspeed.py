"""Jobs on real DeepSpeed engines, and on the other engines that their checkpoints move to."""

import logging
import os
import signal
import traceback
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import restpoint
from restpoint._torch.tensors import read_tensor
from support import zero
from support.comparing import same
from support.scripts import ranks

EVENTS = ranks.EVENTS | {"killed": lambda run: (run.wait(), os.kill(os.getpid(), signal.SIGKILL))}
MOMENTS = ("exp_avg", "exp_avg_sq")
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
FP16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 2}
OVERFLOWS = (1, 2, 4)
"""The steps that overflow in fp16. The first uses up the hysteresis, and each other halves the scale."""
SETUPS = {
    "stage 0": {"stage": 0, "gradient_clipping": 0},  # Its clipping fails on a scalar parameter.
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2, "gradient_clipping": 0},
    "stage 3": {"stage": 3},
    **{f"stage {stage}, bf16": {"stage": stage, "bf16": True} for stage in range(4)},
    **{f"stage {stage}, fp16": {"stage": stage, "fp16": FP16} for stage in (0, 2, 3)},
    "stage 1, bf16 with fp32 gradients": {"stage": 1, "bf16": True, "data_types": {"grad_accum_dtype": "fp32"}},
    "stage 2, offload": {"stage": 2, "bf16": True, "zero": OFFLOAD},
    "stage 2, round robin": {"stage": 2, "gradient_clipping": 0, "zero": {"round_robin_gradients": True}},
    "stage 2, aligned": {"stage": 2, "bf16": True, "zero": {"parameter_alignment": True}},
    "stage 2, accumulation": {"stage": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0.5},
    "stage 3, offload": {"stage": 3, "bf16": True, "zero": OFFLOAD | {"offload_param": {"device": "cpu"}}},
    "stage 3, sub-groups": {"stage": 3, "bf16": True, "zero": {"sub_group_size": 20}},
    "stage 3, its own scheduler": {
        "stage": 3,
        "own_scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 9}},
    },
}


class Net(nn.Module):
    """Odd sizes, a tie, a frozen layer, a scalar, three axes, and a buffer that differs between ranks."""

    def __init__(self, words=11):
        super().__init__()
        self.embed, self.conv, self.frozen = nn.Embedding(words, 7), nn.Conv1d(7, 7, 3, padding=1), nn.Linear(7, 7)
        self.norm, self.head = nn.LayerNorm(7), nn.Linear(7, words)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens):
        self.seen += tokens.sum()
        x = self.conv(self.embed(tokens).mT).mT
        x = self.norm(nn.functional.dropout(self.frozen(x), 0.2)) * self.gain
        return nn.functional.cross_entropy(self.head(x).float().mT, tokens.roll(1, 1))


def build(setup, seed=0, *, model=None, kind=torch.optim.AdamW):
    """The state of a job under DeepSpeed, or under "fsdp" or "plain". `seed` must not matter after a resume."""
    torch.manual_seed(seed)
    model = Net() if model is None else model()
    if setup == "fsdp":
        whole = {parameter for parameter in model.parameters() if not parameter.ndim}
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), ignored_params=whole)
    groups = [[p for name, p in model.named_parameters() if name.endswith("bias") == bias] for bias in (False, True)]
    groups = [{"params": group, "weight_decay": decay} for group, decay in zip(groups, (0.1, 0), strict=True)]
    optimizer = kind([group for group in groups if any(p.requires_grad for p in group["params"])], lr=0.05)
    options = dict(SETUPS.get(setup, {}) if isinstance(setup, str) else setup)
    own = options.pop("own_scheduler", None)
    scheduler = None if own else torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    # The other engines would not keep the scalar alike on ranks with different data.
    torch.manual_seed(100 * seed + dist.get_rank() * bool(options))
    if not options:
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if not own:
        return {"model": zero.initialize(model, optimizer, scheduler=scheduler, **options)}
    import deepspeed

    config = zero.config(**options, scheduler=own)
    return {"model": deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]}


def language_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def step(state, loss_of=lambda model, tokens: model(tokens)):
    model = state["model"]
    for _ in range(model.gradient_accumulation_steps() if is_engine(model) else 1):
        loss = loss_of(model, torch.randint(11, (2, 5)))
        if is_engine(model):
            model.backward(loss * 1e30 if model.fp16_enabled() and model.global_steps + 1 in OVERFLOWS else loss)
            model.step()
        else:
            loss.backward()
            for name in ("optimizer", "scheduler"):
                state[name].step()
            state["optimizer"].zero_grad()
    return loss.item()


def is_engine(model):
    return type(model).__name__ == "DeepSpeedEngine"


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def held(state, form=whole):
    """The weights and moments, as the engine's own functions give them."""
    model = state["model"]
    if is_engine(model) and model.zero_optimization_stage():
        return _held_by_zero(model, form)
    masters, optimizer = {}, state.get("optimizer")
    if is_engine(model) and hasattr(model.optimizer, "fp32_groups_flat"):
        return _held_in_flat_groups(model, form)
    if is_engine(model):
        model, optimizer = model.module, model.basic_optimizer
        if hasattr(wrapper := state["model"].optimizer, "fp32_groups"):
            masters = dict(zip(sum(wrapper.fp16_groups, []), sum(wrapper.fp32_groups, []), strict=True))  # noqa: RUF017
    found = {}
    for name, parameter in model.named_parameters():
        found[name] = form(masters.get(parameter, parameter))
        fields = optimizer.state.get(masters.get(parameter, parameter), {})
        found |= {f"{name}/{key}": form(fields[key]) for key in MOMENTS if key in fields}
    return found


def _held_in_flat_groups(engine, form):
    names = {parameter: name for name, parameter in engine.module.named_parameters()}
    found = {name: form(parameter) for parameter, name in names.items()}
    for parameters, flat in zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups_flat, strict=True):
        for ending, joined in {"": flat, **{f"/{k}": engine.basic_optimizer.state[flat][k] for k in MOMENTS}}.items():
            pieces = engine.unflatten(joined, parameters)
            found |= {names[p] + ending: form(piece) for p, piece in zip(parameters, pieces, strict=True)}
    return found


def _held_by_zero(engine, form):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    found, keys = {}, [key for key in MOMENTS if any(key in one for one in engine.optimizer.optimizer.state.values())]
    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()  # DeepSpeed links only the first group by itself.
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            found[name] = form(safe_get_full_fp32_param(parameter))
            found |= {f"{name}/{key}": form(safe_get_full_optimizer_state(parameter, key)) for key in keys}
        else:
            with deepspeed.zero.GatheredParameters([parameter]):
                found[name] = form(parameter)
    return found


def counters(engine):
    scaler = getattr(engine.optimizer, "loss_scaler", None) or getattr(engine.optimizer, "loss_scale_config", None)
    names = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
    return {name: getattr(engine, name) for name in names} | {"scale": scaler and scaler.cur_scale}


@contextmanager
def warnings_of_restpoint():
    handler, said = BufferingHandler(1000), []
    handler.setLevel(logging.WARNING)
    logging.getLogger("restpoint").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("restpoint").removeHandler(handler)
        said += [record.getMessage() for record in handler.buffer]


def train(folder, setup, total, seed=0, *, model=None, kind=torch.optim.AdamW, loss_of=None, event=None, **options):
    """Train up to a step. `event` is a step, and what of `EVENTS` happens to the last rank at its end."""
    state, losses = build(setup, seed, model=model, kind=kind), {}
    with warnings_of_restpoint() as said, restpoint.Run(folder, state, progress=False, **options) as run:
        start = held(state) if run.step or "init" in options else None
        for number in run.steps(total):
            losses[number] = step(state, loss_of) if loss_of else step(state)
            if event and number == event[0] and dist.get_rank() == dist.get_world_size() - 1:
                EVENTS[event[1]](run)
    found = {"start": start, "end": held(state), "losses": losses, "said": "\n".join(said)}
    if not is_engine(state["model"]):
        return found | {"counters": None}
    return found | {"counters": counters(state["model"]), "rates": state["model"].get_lr()}


def unbroken_and_resumed(folder, setup, seed=1, **options):
    """Six steps; and three, followed by three more in an engine that starts from other weights."""
    unbroken = train(folder / "unbroken", setup, 6, **options)
    return unbroken, train(folder / "run", setup, 3, **options), train(folder / "run", setup, 6, seed, **options)


def in_turn(jobs):
    """Run jobs, each a function with its arguments and its keywords. An error is a result like any other."""
    results = {}
    for name, (job, args, options) in jobs.items():
        try:
            results[name] = job(*args, **options)
        except Exception as error:
            traceback.print_exc()
            results[name] = error
    return results


def stored(location):
    """A checkpoint's weights and moments, under the names that `held` gives them."""
    checkpoint = restpoint.open(location)
    found = {name: tensor for name, tensor in checkpoint.weights().items() if name not in ("seen", "head.weight")}
    for name, fields in checkpoint._reader.entries["optimizer"].value()["state"].items():
        found |= {f"{name.removeprefix('model.')}/{key}": read_tensor(fields[key]) for key in MOMENTS}
    return found


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    assert [name for name in found if not same(found[name], wanted[name])] == []


def result(results, name):
    """What one job of `in_turn` returned on each rank."""
    return zero.succeeded([by_name[name] for by_name in results])

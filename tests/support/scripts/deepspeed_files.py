"""Has the real DeepSpeed write every variant of its checkpoints, each beside the live values that it was saved from."""

import os
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from support import foreign as made
from support import zero

SAVED_AT, LAST_STEP = 3, 5
MOMENTS = ("exp_avg", "exp_avg_sq")
VARIANTS = {
    "zero0": {"stage": 0},
    "zero0-bf16": {"stage": 0, "bf16": True},
    "zero0-bf16-fused": {"stage": 0, "bf16": True},
    "zero1": {"stage": 1},
    "zero1-bf16-wide-gradients": {"stage": 1, "bf16": True, "data_types": {"grad_accum_dtype": "fp32"}},
    "zero2": {"stage": 2, "zero": {"round_robin_gradients": True, "parameter_alignment": True}},
    "zero2-bf16": {"stage": 2, "bf16": True},
    "zero2-elastic": {"stage": 2, "zero": {"elastic_checkpoint": True}},
    "zero2-fp16": {"stage": 2, "fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2}},
    "zero3": {"stage": 3, "zero": {"sub_group_size": 20}},
    "zero3-bf16": {"stage": 3, "bf16": True},
}


class Net(nn.Module):
    """Has a tied weight, a module under two names, a frozen layer, buffers, and shapes that three ranks split badly."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 5)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.mix = nn.Bilinear(5, 5, 5)
        self.norms = nn.Sequential(nn.LayerNorm(5), nn.Tanh(), nn.LayerNorm(5))
        self.again = self.mix
        self.out = nn.Linear(5, 11, bias=False)
        self.out.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("shift", torch.randn(5))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        self.calls += 1
        hidden = self.frozen(self.embed(tokens))
        hidden = hidden + self.shift.to(hidden.dtype)
        hidden = self.mix(hidden, hidden.tanh())
        return nn.functional.cross_entropy((self.out(self.norms(hidden)) * self.gain).float(), tokens)


def training_state(seed=0, model=None):
    """The model with AdamW in two groups. The norms learn so slowly that their 16-bit copies stay alike."""
    model = Net(seed) if model is None else model
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = [
        {"params": [parameter for name, parameter in trained.items() if "norms" not in name]},
        {"params": [parameter for name, parameter in trained.items() if "norms" in name], "lr": 1e-4},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def batch(step):
    """The same on every rank, so that one plain process can go on as the ranks do."""
    return torch.randint(11, (6,), generator=torch.Generator().manual_seed(step))


def steps_on_starting(name):
    """DeepSpeed's 16-bit optimizers for stage 0 take a step with zero gradients when they are made."""
    return int("zero0-bf16" in name)


def start(name, seed=0, model=None):
    import deepspeed

    state = training_state(seed, model)
    options = VARIANTS[name] | {"gradient_clipping": 0}
    with (
        # DeepSpeed takes these paths only for its compiled Adam, and only on a GPU.
        mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW if "fused" in name else ()),
        mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True),
    ):
        stage = options.pop("stage")
        return zero.initialize(state["model"], state["optimizer"], stage, scheduler=state["scheduler"], **options)


def train(engine, last):
    while engine.global_steps < last:
        engine.backward(engine(batch(engine.global_steps + 1)))
        engine.step()


def live_values(engine):
    """The whole masters and moments, as DeepSpeed's own getters give them."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    module, optimizer = engine.module, engine.optimizer
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    if engine.zero_optimization_stage():
        getattr(optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
        masters = {id(p): safe_get_full_fp32_param(p) for p in trained.values()}
        moments = {n: {key: safe_get_full_optimizer_state(p, key) for key in MOMENTS} for n, p in trained.items()}
    else:
        parts = _unsharded_values(optimizer)
        masters = {id(p): parts[p]["master"] for p in trained.values()}
        moments = {name: {key: parts[p][key] for key in MOMENTS} for name, p in trained.items()}
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        weights = {n: masters.get(id(t), t).detach().clone() for n, t in module.state_dict(keep_vars=True).items()}
    moments = {name: {key: value.clone() for key, value in own.items()} for name, own in moments.items()}
    return {"weights": weights, "moments": moments}


def _unsharded_values(optimizer):
    inner = getattr(optimizer, "optimizer", optimizer)
    working = getattr(optimizer, "fp16_groups", [group["params"] for group in inner.param_groups])
    found = {}
    for group, parameters in zip(inner.param_groups, working, strict=True):
        for key in ("master", *MOMENTS):
            values = [master.detach() if key == "master" else inner.state[master][key] for master in group["params"]]
            parts = torch.cat([value.flatten() for value in values]).split([p.numel() for p in parameters])
            for parameter, part in zip(parameters, parts, strict=True):
                found.setdefault(parameter, {})[key] = part.view(parameter.shape)
    return found


def converted_by_deepspeed(folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return {name: t.detach().clone() for name, t in get_fp32_state_dict_from_zero_checkpoint(str(folder)).items()}


def _record(name, expected, *, converted=None):
    if dist.get_rank() == 0:
        if converted:
            expected["zero_to_fp32"] = converted_by_deepspeed(converted)
        torch.save(expected, f"{name}.expected")
    dist.barrier()


def _write_variant(name):
    engine = start(name)
    train(engine, SAVED_AT - 1)
    if name in ("zero2", "zero3"):
        engine.save_checkpoint(name)
    train(engine, SAVED_AT)
    engine.save_checkpoint(name, client_state={"epoch": 1, "args": {"lr": 0.01}})
    expected = live_values(engine)
    if name == "zero2-fp16":
        expected["loss_scale"] = engine.optimizer.loss_scaler.cur_scale
    if name == "zero3":
        engine.save_checkpoint("without-frozen", exclude_frozen_parameters=True)
    train(engine, LAST_STEP)
    expected["later"] = live_values(engine)["weights"]
    _record(name, expected, converted=name if VARIANTS[name]["stage"] and "wide" not in name else None)


def _write_unoptimized():
    """ZeRO-3 saves a parameter nowhere if it needs a gradient and is in no optimizer."""
    model = Net()
    optimizer = torch.optim.AdamW(model.embed.parameters())
    zero.initialize(model, optimizer, 3).save_checkpoint("unoptimized")


def _write_unknown_variants():
    import deepspeed
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_groups
    from deepspeed.pipe import PipelineModule

    size = dist.get_world_size()
    model = nn.Sequential(nn.Linear(2, 2), MoE(2, nn.Linear(2, 2), num_experts=size, ep_size=size))
    groups = split_groups({"params": list(model.parameters()), "name": "all"})
    zero.initialize(model, torch.optim.AdamW(groups), 1).save_checkpoint("moe")

    model = PipelineModule([nn.Linear(2, 2) for _ in range(size)], num_stages=size)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=zero.config(0)
    )
    engine.save_checkpoint("pipeline")

    alone = [dist.new_group([rank]) for rank in range(size)][dist.get_rank()]
    groups = {"model": dist.group.WORLD, "data": alone}
    answers = {"group": lambda group: group, "rank": dist.get_rank, "world_size": dist.get_world_size}
    mpu = mock.Mock(spec=[f"get_{kind}_parallel_{what}" for kind in groups for what in answers])
    for kind, group in groups.items():
        for what, answer in answers.items():
            getattr(mpu, f"get_{kind}_parallel_{what}").return_value = answer(group)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    deepspeed.initialize(model=model, optimizer=optimizer, mpu=mpu, config=zero.config(1))[0].save_checkpoint("tensor")


def lora_gpt(seed=0):
    from peft import LoraConfig, get_peft_model

    base = made.tiny_gpt()
    torch.manual_seed(seed)
    settings = LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=["ln_f"], fan_in_fan_out=True)
    return get_peft_model(base, settings)


def _write_trainer(name, model, stage):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    arguments = TrainingArguments(
        name,
        max_steps=2,
        save_steps=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        bf16=True,
        deepspeed=zero.config(stage, bf16=True, gradient_accumulation_steps=1),
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=made.token_rows())
    trainer.train()
    assert (trainer.deepspeed.zero_optimization_stage(), arguments.world_size) == (stage, dist.get_world_size())
    _record(name, live_values(trainer.deepspeed), converted=f"{name}/checkpoint-2")
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(True)


def _write_accelerate(name, model, stage):
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    plugin = DeepSpeedPlugin(
        zero.config(stage, gradient_accumulation_steps=1, gradient_clipping=0), zero3_init_flag=False
    )
    accelerator = Accelerator(deepspeed_plugin=plugin)
    engine, optimizer, scheduler = accelerator.prepare(*training_state(model=model).values())
    assert (engine.zero_optimization_stage(), accelerator.num_processes) == (stage, dist.get_world_size())
    for step in range(1, SAVED_AT + 1):
        accelerator.backward(engine(batch(step)))
        optimizer.step()
        scheduler.step()
    accelerator.save_state(f"{name}/checkpoints/checkpoint_0")
    _record(name, live_values(engine), converted=f"{name}/checkpoints/checkpoint_0")
    AcceleratorState._reset_state(True)


def lora_net(seed=0):
    from peft import LoraConfig, get_peft_model

    base = Net()
    torch.manual_seed(seed)
    return get_peft_model(base, LoraConfig(r=2, target_modules=["frozen"]))


def write_all(folder):
    """One rank's part. The paths are relative, since the Trainer records them."""
    os.chdir(folder)
    for name in VARIANTS:
        _write_variant(name)
    _write_unoptimized()
    engine = start("zero2", model=lora_net())
    train(engine, SAVED_AT)
    engine.save_checkpoint("lora", exclude_frozen_parameters=True)
    _record("lora", live_values(engine))
    zero.let_accelerate_use_deepspeed()
    _write_accelerate("accelerate-zero3", Net(), 3)
    _write_accelerate("accelerate-lora", lora_net(), 2)
    _write_trainer("trainer-zero2", made.tiny_gpt(), 2)
    _write_trainer("trainer-zero3", made.tiny_gpt(), 3)
    _write_trainer("trainer-lora", lora_gpt(), 3)
    _write_unknown_variants()  # Last, since they change DeepSpeed's process groups for good.


def write(folder):
    """Write all into a folder, on three ranks."""
    zero.succeeded(zero.launch(Path(folder).parent, 3, write_all, folder))

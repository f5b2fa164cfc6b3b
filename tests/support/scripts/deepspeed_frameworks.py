"""DeepSpeed with Transformers models: LoRA, the Trainer and Accelerate."""

import json
import os

import peft
import torch
import torch.distributed as dist
import transformers
import xxhash
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DummyScheduler
from torch.utils.data import DataLoader

import restpoint
from support import adapters, zero
from support.scripts import with_deepspeed as jobs
from support.scripts import with_trainer
from support.training import quiet_run

SENTENCE = "The checkpoint was saved by two ranks."
WARMUP = {"type": "WarmupLR", "params": {"warmup_min_lr": 0, "warmup_max_lr": 0.01, "warmup_num_steps": 9}}


def lora(base, **settings):
    """A new adapter on the base in a folder. Its own weights depend on the seed."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base).train()
    return peft.get_peft_model(model, adapters.lora_config(lora_dropout=0.1, **settings))


def _start_accelerate_afresh():
    zero.let_accelerate_use_deepspeed()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def _config(stage, **options):
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return zero.config(stage, **options) | dict.fromkeys(automatic, "auto")


def fit(folder, stage, *, kind="gpt2", stop=None, seed=0, stock=False, config=None, zero_init=None, **arguments):
    """Six steps of a Trainer. With `zero_init`, a folder, the model is loaded from there straight into partitions."""
    _start_accelerate_afresh()
    config = config or {}
    arguments |= {"deepspeed": _config(stage, **config), "bf16": config.get("bf16", False), "use_cpu": False}
    arguments |= {"per_device_train_batch_size": 2, "dataloader_pin_memory": False, "optim": "adamw_torch"}
    arguments |= {"weight_decay": 0.1, "save_steps": arguments.get("save_steps", 2)}
    kinds = {"trainer": transformers.Trainer} if stock else {}

    def late(model, args, **others):  # Only once there are TrainingArguments does `from_pretrained` partition.
        model = lora(zero_init) if kind == "lora" else transformers.AutoModelForCausalLM.from_pretrained(zero_init)
        assert hasattr(next(model.parameters()), "ds_id") == (stage == 3)
        return kinds.get("trainer", with_trainer.Trainer)(model, args, **others)

    callbacks, more = [with_trainer.Interrupt(stop)] if stop else [], {"trainer": late} if zero_init else kinds
    trainer = with_trainer.make(folder, *callbacks, model_seed=seed, **more, **arguments)
    with jobs.warnings_of_restpoint() as said:
        try:
            trainer.train(resume_from_checkpoint=not stock or None)
        except InterruptedError:
            assert stop
    engine = trainer.model_wrapped
    assert jobs.is_engine(engine)
    assert (engine.zero_optimization_stage(), trainer.args.world_size) == (stage, dist.get_world_size())
    dist.barrier()
    found = {"end": jobs.held({"model": engine}), "said": "\n".join(said), "steps": engine.global_steps}
    return found | {"rates": engine.get_lr(), "best": trainer.state.best_model_checkpoint}


def fitted_with_a_break(folder, stage, **options):
    unbroken = fit(folder / "unbroken", stage, **options)
    fit(folder / "run", stage, stop=4, **options)
    return unbroken, fit(folder / "run", stage, seed=1, **options)


def stock_and_taken_over(folder, stage, **options):
    """The stock Trainer's unbroken run, and ours in a folder where the stock one was interrupted."""
    # Within one epoch: at the start of the next, the stock loader draws from the generator that dropout uses.
    options |= {"dataset": with_trainer.Samples("gpt2", 48, noisy=False), "num_train_epochs": 1}
    stock = fit(folder / "stock", stage, stock=True, **options)
    fit(folder / "run", stage, stock=True, stop=4, **options)
    return stock, fit(folder / "run", stage, seed=1, **options)


def accelerated(folder, stage, *, stop=None, seed=0, own_scheduler=False):
    _start_accelerate_afresh()
    config = _config(stage, bf16=True, **({"scheduler": WARMUP} if own_scheduler else {}))
    plugin = DeepSpeedPlugin(hf_ds_config=config, gradient_accumulation_steps=2, gradient_clipping=1.0)
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
    torch.manual_seed(seed)
    model = with_trainer.build("gpt2")
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = DummyScheduler(optimizer) if own_scheduler else torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(with_trainer.Samples("gpt2", noisy=False), batch_size=2, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    assert jobs.is_engine(model)
    assert (model.zero_optimization_stage(), accelerator.num_processes) == (stage, dist.get_world_size())
    data = restpoint.resumable(loader)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": accelerator.scaler, "data": data}
    with jobs.warnings_of_restpoint() as said, quiet_run(folder, state) as run:
        for batch in (batch for _ in range(data.epoch, 2) for batch in data):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                run.advance()
                if run.step == stop:
                    break
    return {"end": jobs.held({"model": model}), "rates": model.get_lr(), "steps": run.step, "said": "\n".join(said)}


def accelerated_with_a_break(folder, stage, **options):
    unbroken = accelerated(folder / "unbroken", stage, **options)
    accelerated(folder / "run", stage, stop=4, **options)
    return unbroken, accelerated(folder / "run", stage, seed=1, **options)


def digest(tensor):
    return xxhash.xxh3_64_hexdigest(jobs.whole(tensor).numpy().data)


def train_distilgpt2(folder, setup, total, record=None):
    """Digests of the state at the start and at the end. With `record`, those of step 2 go there, and a rank dies."""
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(SENTENCE, return_tensors="pt").input_ids
    state = jobs.build(
        setup,
        total,
        model=lambda: transformers.AutoModelForCausalLM.from_pretrained(name).train(),
        kind=lambda groups, lr: torch.optim.AdamW(groups, lr=2e-4, fused=True),
    )
    with quiet_run(folder, state | {"tokenizer": tokenizer}, keep=1) as run:
        start = None if record else jobs.held(state, digest)
        for number in run.steps(total):
            jobs.step(state, lambda model, _: jobs.language_loss(model, tokens))
            if record and number == 1:
                run.save()
            elif record:
                end = jobs.held(state, digest)
                if dist.get_rank():
                    record.write_text(json.dumps(end))
                    jobs.EVENTS["killed"](run)
                dist.barrier()
    return start, jobs.held(state, digest)

"""Tiny Transformers models, and Trainers for them."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor
from torch.utils.data import Dataset, IterableDataset

import restpoint
from restpoint._ops.ls import ls
from restpoint.integrations.transformers import Trainer
from support.frameworks import augmented
from support.minio import use_environment
from support.servers import wait_until

TEXT = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {"image_size": 4, "patch_size": 2} | {key: value for key, value in TEXT.items() if key != "vocab_size"}


def build(kind):
    if kind == "vit":
        return transformers.ViTForImageClassification(transformers.ViTConfig(**VISION, hidden_dropout_prob=0.1))
    if kind == "mixtral":
        config = transformers.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=2, attention_dropout=0.1)
        return transformers.MixtralForCausalLM(config)
    if kind == "llava":
        text, vision = transformers.LlamaConfig(**TEXT, attention_dropout=0.1), transformers.CLIPVisionConfig(**VISION)
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=text, image_token_index=31, vision_feature_layer=-1
        )
        return transformers.LlavaForConditionalGeneration(config)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    if kind == "lora":
        import peft

        settings = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(model, settings)
    return model


class Samples(Dataset):
    """With `noisy`, one token or every pixel is random."""

    def __init__(self, kind, length=20, noisy=True):
        self.kind, self.length, self.noisy = kind, length, noisy

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        fixed = torch.Generator().manual_seed(index)
        tokens, pixels = torch.randint(30, (8,), generator=fixed), torch.randn(3, 4, 4, generator=fixed)
        if self.noisy:
            noise = augmented(index)[0]
            tokens[-1], pixels = int(noise[0] * 1000) % 30, pixels + noise
        if self.kind == "vit":
            return {"pixel_values": pixels, "labels": index % 2}
        if self.kind == "llava":
            tokens[:4] = 31
            return {"input_ids": tokens, "labels": tokens, "pixel_values": pixels}
        return {"input_ids": tokens, "labels": tokens}


class SampleStream(IterableDataset):
    def __iter__(self):
        return map(Samples("gpt2").__getitem__, range(20))


class Interrupt(transformers.TrainerCallback):
    """Raises, or signals this process, during a step."""

    def __init__(self, step, number=None):
        self.step, self.number = step, number

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            if self.number is None:
                raise InterruptedError
            os.kill(os.getpid(), self.number)


def make(
    folder, *callbacks, kind="gpt2", model=None, model_seed=0, trainer=Trainer, dataset=None, extra=None, **arguments
):
    """Five batches an epoch, in three steps, for two epochs."""
    defaults = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "save_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    if not hasattr(transformers.TrainingArguments, "train_sampling_strategy"):  # Its name in Transformers 4.
        defaults["group_by_length"] = arguments.pop("train_sampling_strategy", None) == "group_by_length"
    args = transformers.TrainingArguments(str(folder), **defaults | arguments)
    torch.manual_seed(model_seed)
    data = {"train_dataset": dataset or Samples(kind), "eval_dataset": Samples(kind, 4, noisy=False)}
    return trainer(model or build(kind), args, callbacks=list(callbacks), **data, **(extra or {}))


def fit(folder, *callbacks, resume=None, **options):
    trainer = make(folder, *callbacks, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


class WithRankFiles(Trainer):
    """Each rank scales its loss by a factor of its own, which it keeps in a file of its own."""

    factor = 1.0

    def compute_loss(self, *args, **kwargs):
        if not self.model.training:
            return super().compute_loss(*args, **kwargs)
        self.factor *= 0.9 - 0.1 * self.args.process_index
        return self.factor * super().compute_loss(*args, **kwargs)

    def _save_rng_state(self, output_dir):
        Path(output_dir, f"factor-{self.args.process_index}").write_text(repr(self.factor))

    def _load_rng_state(self, checkpoint):
        self.factor = float(Path(checkpoint, f"factor-{self.args.process_index}").read_text())


def preempt_and_resume(folder, **options):
    """As one of two ranks, of which only the second gets the signal."""
    options |= {"per_device_train_batch_size": 2, "save_steps": 2, "resume": True, "trainer": WithRankFiles}
    fit(f"{folder}/unbroken", **options)
    with pytest.raises(restpoint.Preempted):
        fit(f"{folder}/broken", *[Interrupt(2, signal.SIGTERM)] * int(os.environ["RANK"]), **options)
    return fit(f"{folder}/broken", model_seed=1, **options)


def under_fsdp(folder):
    """Accelerate drops FSDP on CPUs, so it is told that these processes have GPUs."""
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    trainer = preempt_and_resume(folder, use_cpu=False, fsdp=True, fsdp_config={"version": 2}, **best)
    assert all(
        isinstance(parameter, DTensor) for group in trainer.optimizer.param_groups for parameter in group["params"]
    )


class AwaitMirror(transformers.TrainerCallback):
    """Holds training back after step 4 until the mirror has caught up."""

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 4:
            rows = lambda: ls(args.output_dir).checkpoints  # noqa: E731
            wait_until(lambda: [row.step for row in rows() if row.mirrored][1:] == [4], "the best and step 4 are there")


def killed_with_a_mirror(environment, folder, mirror, options):
    use_environment(environment | {"RESTPOINT_LEASE_SECONDS": "1.5"})
    fit(folder, AwaitMirror(), Interrupt(6, signal.SIGKILL), extra={"run_options": {"mirror": mirror}}, **options)


def launched(folder, phase):
    """As one of several ranks."""
    options = {"per_device_train_batch_size": 2, "dataloader_num_workers": 1, "resume": True}
    if phase == "first":
        fit(f"{folder}/unbroken", **options)
        fit(f"{folder}/broken", Interrupt(6, signal.SIGKILL), **options)
    else:
        fit(f"{folder}/broken", model_seed=1, **options)
        preempt_and_resume(f"{folder}/ddp")
        under_fsdp(f"{folder}/fsdp")


if __name__ == "__main__":
    launched(*sys.argv[1:])

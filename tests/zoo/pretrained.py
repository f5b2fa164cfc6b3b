"""Subjects that start from a saved base, as fine-tuning does: the whole model, or a PEFT adapter on it."""

import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peft
import torch
from torch import nn

from zoo.subject import Subject, first_that_works

MAX_PARAMETERS = 12_000_000


@dataclass(frozen=True)
class Miniature:
    """A small model that its library has saved, with a batch that it accepts."""

    model_class: type
    folder: str
    inputs: dict
    notes: tuple[str, ...] = ()

    @classmethod
    def save(cls, model, inputs, notes=()):
        folder = str(Path("base").resolve())
        model.save_pretrained(folder)
        return cls(type(model), folder, inputs, notes)

    def load(self, folder=None):
        if folder is not None:
            return self.model_class.from_pretrained(folder)
        with torch.random.fork_rng():
            torch.manual_seed(0)  # A tensor that the library does not save must not make each base another one.
            return self.model_class.from_pretrained(self.folder)


def build_if_small(build):
    """Build a model, after counting its parameters on the meta device, where they take no memory."""
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
    if count > MAX_PARAMETERS:
        raise MemoryError(f"The shrunk model still has {count:,} parameters.")
    torch.manual_seed(0)
    return build()


class WholeModel(Subject):
    def __init__(self, miniature):
        self.miniature, self.inputs, self.notes = miniature, miniature.inputs, miniature.notes

    def build_model(self):
        return self.miniature.load()

    def load(self, folder):
        return self.miniature.load(folder)


class PeftAdapter(Subject):
    def __init__(self, miniature, config):
        self.miniature, self.inputs, self.notes = miniature, miniature.inputs, miniature.notes
        self.config = config

    def build_model(self):
        return peft.get_peft_model(self.miniature.load(), copy.deepcopy(self.config))

    def save(self, model, folder):
        # PEFT saves the embeddings too if a layer called lm_head is adapted, and a speech model has none.
        save = partial(model.save_pretrained, folder)
        first_that_works([save, partial(save, save_embedding_layers=False)])

    def load(self, folder):
        return peft.PeftModel.from_pretrained(self.miniature.load(), folder)

    def merge(self, model):
        return model.merge_and_unload()

    def load_merged(self, folder):
        return self.miniature.load(folder)


def lora_on_all_linear_layers(miniature, subject_class=PeftAdapter):
    """Return a subject with a LoRA on all linear layers, or on as many as PEFT takes, or else on the convolutions."""

    def with_targets(targets):
        subject = subject_class(miniature, peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets))
        if not subject.loss(subject.build_model()).requires_grad:
            raise ValueError("The output does not depend on the adapter.")
        return subject

    def on_layers(is_target, note):
        subject = with_targets([name for name, module in miniature.load().named_modules() if is_target(name, module)])
        subject.notes += (note,)
        return subject

    def is_plain_linear(name, module):
        # PEFT refuses the layers whose weights a Mamba block reads without calling them.
        return type(module) is nn.Linear and not name.endswith(("out_proj", "lm_head"))

    def is_plain_convolution(name, module):
        return type(module) in (nn.Conv2d, nn.Conv3d) and module.groups == 1

    return first_that_works(
        [
            partial(with_targets, "all-linear"),
            partial(
                on_layers, is_plain_linear, 'The LoRA is on a list of linear layers, as PEFT fails with "all-linear"'
            ),
            partial(on_layers, is_plain_convolution, "The LoRA is on the convolutions"),
        ]
    )

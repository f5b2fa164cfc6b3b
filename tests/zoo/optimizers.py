"""A case for each optimizer of torch, torchao, bitsandbytes, schedulefree and pytorch-optimizer."""

import inspect
from functools import partial

import bitsandbytes
import pytorch_optimizer
import safetensors.torch
import schedulefree
import torch
import torchao.optim
from torch import nn

from zoo.results import Check
from zoo.subject import Case, Subject, first_that_works

LIBRARIES = {
    "torch": torch.optim,
    "torchao": torchao.optim,
    "bitsandbytes": bitsandbytes.optim,
    "schedulefree": schedulefree,
    "pytorch-optimizer": pytorch_optimizer,
}


class OptimizerSubject(Subject):
    """Trains long enough for the optimizers that act only every 5 or 10 steps to do so before and after the stop."""

    stop_step, last_step = 11, 22

    def __init__(self, make_optimizer, sparse=False, second_order=False):
        self.make_optimizer, self.sparse, self.second_order = make_optimizer, sparse, second_order
        self.inputs = {"input": torch.arange(8) % 6}

    def build_model(self):
        embedding = nn.Embedding(6, 64, sparse=self.sparse)
        if self.sparse:
            return embedding
        # The low-bit optimizers quantise only tensors of at least 4096 values.
        return nn.Sequential(embedding, nn.Linear(64, 64), nn.LayerNorm(64), nn.Dropout(0.1), nn.Linear(64, 4))

    def build_state(self):
        model = self.build_model()
        optimizer = self.make_optimizer(model)
        if hasattr(optimizer, "train"):
            optimizer.train()
        return {"model": model, "optimizer": optimizer}

    def train_step(self, state, step):
        model, optimizer = state["model"], state["optimizer"]

        def closure():
            model.zero_grad()
            with torch.enable_grad():
                loss = self.loss(model)
                loss.backward(create_graph=self.second_order)
            return loss

        if hasattr(optimizer, "fused_backward"):
            optimizer.fused_backward(self.loss(model), lr=1e-3)
            return
        closure()
        # torchao compiles its step, which would take a minute for each case.
        with torch.compiler.set_stance("force_eager"):
            if "closure" in inspect.signature(optimizer.step).parameters:
                optimizer.step(closure)
            else:
                optimizer.step()

    def trained_model(self, state):
        if hasattr(state["optimizer"], "eval"):
            state["optimizer"].eval()
        return state["model"]

    def save(self, model, folder):
        safetensors.torch.save_model(model, f"{folder}.safetensors")

    def load(self, folder):
        return self.load_file(f"{folder}.safetensors")

    def load_checkpoint(self, folder):
        return self.load_file(f"{folder}/model.safetensors")

    def load_file(self, path):
        model = self.build_model()
        safetensors.torch.load_model(model, path)
        return model


def cases():
    for family, library in LIBRARIES.items():
        for name, value in sorted(vars(library).items()):
            if is_optimizer(name, value):
                checks = (Check.RESUME, Check.VERIFY, Check.EXPORT)
                yield Case(family, name, "", checks, partial(subject_for, value))


def is_optimizer(name, value):
    is_public_class = inspect.isclass(value) and not name.startswith("_") and name != "Optimizer"
    return is_public_class and hasattr(value, "step") and hasattr(value, "zero_grad")


def subject_for(optimizer_class):
    """Find the way of building and stepping that this optimizer takes."""

    def tried(grouping, **options):
        subject = OptimizerSubject(partial(build_optimizer, optimizer_class, grouping), **options)
        state = subject.build_state()
        subject.train_step(state, 1)
        subject.has_evaluation_weights = hasattr(state["optimizer"], "eval")
        return subject

    return first_that_works(
        [
            partial(tried, two_groups),
            partial(tried, two_groups, second_order=True),
            partial(tried, muon_groups),
            partial(tried, matrices),
            partial(tried, lambda model: [model[1].weight, model[4].weight]),  # As the two factors of a LoRA.
            partial(tried, matrices, sparse=True),
        ]
    )


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.ndim == 2]


def two_groups(model):
    return [{"params": matrices(model)}, {"params": [each for each in model.parameters() if each.ndim != 2]}]


def muon_groups(model):
    return [{**group, "use_muon": index == 0} for index, group in enumerate(two_groups(model))]


def build_optimizer(optimizer_class, grouping, model):
    """Give an optimizer's constructor each argument that it requires, by name."""
    parameters = inspect.signature(optimizer_class).parameters
    known = {
        "params": lambda: grouping(model),
        "model": lambda: model,
        "model_or_params": lambda: model,
        "optimizer": lambda: torch.optim.AdamW(grouping(model)),
        "base": lambda: torch.optim.SGD(grouping(model)),
        "base_optimizer": lambda: torch.optim.AdamW,
        "num_iterations": lambda: OptimizerSubject.last_step,
        "num_data": lambda: 100,
        "lr": lambda: 1e-3,
    }
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    arguments = {name: known[name]() for name in required if name in known}
    return optimizer_class(**arguments | ARGUMENTS.get(optimizer_class, {}))


# Settings without which an optimizer would have no state, or less than in real use.
LOW_RANK = {"rank": 2, "update_proj_gap": 5, "scale": 1.0, "projection_type": "std"}
ARGUMENTS = {
    torch.optim.SGD: {"momentum": 0.9},
    bitsandbytes.optim.PytorchLARS: {"momentum": 0.9},
    **dict.fromkeys([pytorch_optimizer.GaLore, pytorch_optimizer.Fira, pytorch_optimizer.APOLLO], LOW_RANK),
    torch.optim.LBFGS: {"max_iter": 2, "history_size": 4},
    **{
        getattr(bitsandbytes.optim, f"{kind}{bits}"): {"momentum": 0.9}
        for kind in ("SGD", "LARS")
        for bits in ("", "8bit", "32bit")
    },
}

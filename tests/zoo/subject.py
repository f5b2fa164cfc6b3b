"""What the checks need to know of a model or an optimizer, and the cases that name them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from zoo.results import Check

WHOLE_CHECKS = (Check.RESUME, Check.VERIFY, Check.LOAD, Check.EXPORT)
ADAPTER_CHECKS = (*WHOLE_CHECKS, Check.MERGE)


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    variant: str
    checks: tuple[Check, ...]
    make_subject: Callable[[], "Subject"]
    """Called in the case's own process and folder. Whatever it raises means that there is no miniature."""

    @property
    def id(self):
        return "/".join(filter(None, [self.family, self.name, self.variant]))


class Subject:
    """A training script in miniature, with its library's own way to save, load and merge."""

    stop_step, last_step = 1, 2
    inputs: Mapping
    notes: tuple[str, ...] = ()
    has_evaluation_weights = False

    def build_model(self):
        """Return the model as the script has it before training."""
        raise NotImplementedError

    def save(self, model, folder):
        model.save_pretrained(folder)

    def load(self, folder):
        """Load what `save` wrote."""
        raise NotImplementedError

    def load_checkpoint(self, folder):
        """Load a checkpoint or an export of restpoint's in the way that the manual gives."""
        return self.load(folder)

    def load_merged(self, folder):
        raise NotImplementedError

    def merge(self, model):
        raise NotImplementedError

    def build_state(self):
        model = self.build_model().train()
        return {"model": model, "optimizer": torch.optim.AdamW(trainable_parameters(model), lr=1e-3)}

    def forward(self, model):
        return model(**self.inputs)

    def loss(self, model):
        return sum(output.tanh().sub(0.5).square().mean() for output in float_tensors(self.forward(model)))

    def train_step(self, state, step):
        if step == 1:
            move_as_if_trained(state["model"])
        self.loss(state["model"]).backward()
        state["optimizer"].step()
        self.after_optimizer_step(state, step)
        state["optimizer"].zero_grad()

    def after_optimizer_step(self, state, step):
        """Do what the method asks of a training loop while the gradients are still there."""

    def trained_model(self, state):
        """Return the model that the script would evaluate and ship."""
        return state["model"]

    @torch.no_grad()
    def outputs(self, model):
        torch.manual_seed(0)  # Some models sample even in evaluation.
        return float_tensors(self.forward(model.eval()))


def trainable_parameters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@torch.no_grad()
def move_as_if_trained(model):
    """Change every trainable tensor, so that none can pass for restored because a step happened to leave it alone."""
    for parameter in trainable_parameters(model):
        parameter.add_(torch.randn_like(parameter), alpha=0.03)


def float_tensors(output):
    """List the float tensors in a model's output. Infinities, with which models mask logits, become zero."""
    if isinstance(output, torch.Tensor):
        return [output.masked_fill(output.isinf(), 0).float()] if output.is_floating_point() and output.numel() else []
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return [tensor for part in parts for tensor in float_tensors(part)]


def first_that_works(attempts):
    """Return the result of the first call that does not raise, or else raise the error of the first."""
    errors = []
    for attempt in attempts:
        try:
            return attempt()
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else LookupError("There is nothing to try.")

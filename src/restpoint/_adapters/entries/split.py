"""Sorts a model's tensors into its adapter's, those in training, and its frozen base."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked", "weight_u", "weight_v", "_u", "_v")


@dataclass
class Split:
    """A live model's tensors, by what a save does with them."""

    base: dict[str, torch.Tensor]
    """By the names that the base has without an adapter. Each is either saved or fingerprinted."""
    wanted: set[str]
    """Those of `base` that are saved whether or not they have changed."""
    stored: Mapping[str, str]
    """For each of `base`, its name in the checkpoint if it is saved."""
    adapter_tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """The adapter's tensors, by their names in the checkpoint."""
    bypassed: set[str] = field(default_factory=set)
    """Those of `base` that the adapter has replaced, so that their values do not matter."""
    extra: dict[str, Any] = field(default_factory=dict)
    """What the base's state dict has beside tensors."""

    def by_stored_name(self) -> dict[str, torch.Tensor]:
        """Return all tensors, under the names that a checkpoint would give them."""
        return self.adapter_tensors | {self.stored[name]: tensor for name, tensor in self.base.items()}


def in_training(tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """Name the parameters that need gradients, and the buffers of modules in which all parameters do."""
    parameters = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
    wanted = {name for name, tensor in parameters.items() if tensor.requires_grad}
    if buffers := tensors.keys() - parameters.keys():
        learning = _ancestors(wanted) - _ancestors(parameters.keys() - wanted)
        wanted |= {name for name in buffers if not learning.isdisjoint(_ancestors([name]))}
    return wanted


def statistics(tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """Name the buffers that a forward pass changes even in a frozen module: those of batch and spectral norms."""
    return {name for name in tensors if name.rpartition(".")[2] in _STATISTICS}


def _ancestors(names: Iterable[str]) -> set[str]:
    """Return the paths of the modules above these tensors. The root's is empty."""
    return {f".{name}".rsplit(".", cut)[0] for name in names for cut in range(1, name.count(".") + 2)}

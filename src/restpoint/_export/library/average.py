"""Averages loaded models with torch, as the reference that an exported average is compared with."""

from collections.abc import Callable

import torch

from restpoint._export.library.load import LoadedModel
from restpoint._export.library.merge import untie
from restpoint._export.library.recipe import CannotLoadError, Recipe


def load_average(recipe: Recipe, load: Callable[[Recipe], LoadedModel]) -> LoadedModel:
    """Load each model of an average, have its library merge its adapter, and give the last one the mean of all."""
    mean: dict[str, torch.Tensor] = {}

    def add(number: int) -> LoadedModel:
        term, share = recipe.average[number]
        tensors = _weights(loaded := _merged(load(term)))
        if number and tensors.keys() != mean.keys():
            raise CannotLoadError("the library loads the averaged checkpoints as different models")
        for name, tensor in tensors.items():
            if not tensor.is_floating_point():
                mean[name] = tensor if number <= recipe.newest else mean[name]
            elif name in mean:
                mean[name].add_(tensor, alpha=share)
            else:
                mean[name] = tensor.double() * share
        return loaded

    for number in range(len(recipe.average) - 1):
        add(number)
    last = add(len(recipe.average) - 1)
    for name, tensor in _weights(last).items():
        tensor.copy_(mean[name])
    return last


def _merged(loaded: LoadedModel) -> LoadedModel:
    if loaded.wrapper is not None:
        untie(loaded.model)
        return LoadedModel(loaded.wrapper.merge_and_unload(), loaded.encoder)
    if loaded.merge is not None:
        loaded.merge()
    return LoadedModel(loaded.model, loaded.encoder)


def _weights(loaded: LoadedModel) -> dict[str, torch.Tensor]:
    """List the weights by their plain names. A LoRA that Diffusers has merged leaves its idle factors in the model."""
    return {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in (loaded.encoder or loaded.model).state_dict().items()
        if ".lora_" not in name
    }

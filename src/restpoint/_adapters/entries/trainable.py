"""Defines `trainable`, which saves only the part of a model that training changes."""

from collections.abc import Iterable

import torch
from torch import nn

from restpoint._adapters.entries.history import History
from restpoint._adapters.entries.partial import PartialEntry
from restpoint._adapters.entries.split import Split, in_training, statistics
from restpoint._engines.unsupported import refuse_unsupported_engine
from restpoint._format.layouts import Layout
from restpoint._log import listed
from restpoint._torch.wrappers import bare_name, unwrap


class Trainable:
    """A model wrapped by `trainable`. It remembers what was trained, so it can serve many saves."""

    def __init__(self, model: nn.Module, modules: tuple[str, ...] | None) -> None:
        self.model = model
        self.modules = modules
        self._history = History()
        self._history.tracker.start()

    def __repr__(self) -> str:
        named = "" if self.modules is None else f", modules={list(self.modules)}"
        return f"trainable({type(self.model).__name__}{named})"


def trainable(model: nn.Module, modules: Iterable[str] | None = None) -> Trainable:
    """Wrap a model so that a checkpoint holds only what training changes, bound to the frozen rest.

    Put the result in `state`. It saves the parameters that need gradients, or else the named submodules. With
    either, it saves the buffers that training can change, and any other tensor that changes during the run.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"trainable takes a torch.nn.Module, not {type(model).__name__}.")
    names = module_names(modules)
    if absent := [name for name in names or () if name not in present(model, names or ())]:
        children = listed((name for name, _ in unwrap(model).named_children()), 12)
        raise ValueError(f"{type(model).__name__} has no submodule {listed(map(repr, absent))}. It has: {children}.")
    return Trainable(model, names)


def module_names(modules: Iterable[str] | None) -> tuple[str, ...] | None:
    """Check the `modules` argument, and return it as a tuple."""
    names = None if modules is None else (modules,) if isinstance(modules, str) else tuple(modules)
    if any(not isinstance(name, str) for name in names or ()):
        raise TypeError("modules takes the names of submodules, such as ['head'].")
    return names


def present(model: nn.Module, names: Iterable[str]) -> list[str]:
    """Return those of the names that are submodules or parameters of the model."""
    paths = (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    known = {bare_name(model, path) for path, _ in paths}
    return [name for name in names if name and name in known]


class TrainableEntry(PartialEntry):
    """Saves and restores a `Trainable`."""

    layout = Layout.TRAINABLE

    def __init__(self, name: str, value: Trainable, subject: str | None = None) -> None:
        model = unwrap(value.model)
        refuse_unsupported_engine(name, model)
        super().__init__(name, model, model, value._history, subject)
        self._modules = value.modules

    def parameters(self) -> dict[str, torch.Tensor]:
        return self.state_of(self.module)[0]

    def split(self) -> Split:
        tensors, extra = self.state_of(self.module)
        if self._modules is None:
            wanted = in_training(tensors)
        else:
            prefixes = tuple(f"{name}." for name in self._modules)
            wanted = {name for name in tensors if f"{name}.".startswith(prefixes)}
        return Split(tensors, wanted | statistics(tensors), {name: name for name in tensors}, extra=extra)

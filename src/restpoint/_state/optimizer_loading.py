"""Loads a state dict into an optimizer, and undoes what torch's `load_state_dict` does to it on the way."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from restpoint._state.optimizer_forms import code_in, inner_optimizers, parameters_of
from restpoint._trees import copy_containers, leaves

_CONTAINERS = (dict, list, tuple, set, frozenset, deque, str, bytes)


def load_optimizer(optimizer: Optimizer, state_dict: Any, *, torch_shaped: bool) -> None:
    """Call `load_state_dict`, keeping the saved dtypes and the links to the script's own objects."""
    inners = inner_optimizers(optimizer).values()
    sharing = [
        (name, inner) for inner in inners for name in ("param_groups", "state") if _shares(optimizer, inner, name)
    ]
    code = [code_in(group) for group in optimizer.param_groups]
    given = copy_containers(state_dict)
    if torch_shaped and type(optimizer).load_state_dict is Optimizer.load_state_dict:
        _withhold_what_torch_cannot_load(given["state"])
    before = {name: getattr(optimizer, name) for name, _ in sharing}
    uncast = _of_another_dtype(given["state"], parameters_of(optimizer)) if torch_shaped else set()
    with _WithoutCasts(uncast) if uncast else nullcontext():
        optimizer.load_state_dict(given)
    for group, its_code in zip(optimizer.param_groups, code, strict=False):
        group.update(its_code)  # torch has made deep copies.
    # torch gives the optimizer that loads new containers, so a scheduler would no longer reach the other one.
    for name, inner in sharing:
        if not _shares(optimizer, inner, name):
            source, target = (inner, optimizer) if getattr(optimizer, name) is before[name] else (optimizer, inner)
            if name in vars(target):
                setattr(target, name, getattr(source, name))
    if torch_shaped:
        parameters, state = parameters_of(optimizer), getattr(optimizer, "state", {})
        for key, saved in state_dict["state"].items():
            loaded = state.get(parameters[key]) if isinstance(key, int) and 0 <= key < len(parameters) else None
            if isinstance(loaded, dict) and isinstance(saved, dict):
                _put_back_fields(loaded, saved, given["state"].get(key, saved))
    if inners or not torch_shaped or len(state_dict) > 2:
        _put_back_dtypes(optimizer.state_dict(), state_dict)


def load_inner(
    outer: Optimizer, inner: Optimizer, saved: Mapping[str, Any], parameters: Mapping[str, torch.Tensor]
) -> None:
    """Set the state of an optimizer that another holds. Its `load_state_dict` would cut the links between the two."""
    if not _shares(outer, inner, "state"):
        for parameter in parameters.values():
            getattr(inner, "state", {}).pop(parameter, None)
    for name, fields in saved["state"].items():
        own = inner.state.get(parameters[name])
        inner.state[parameters[name]] = own | fields if isinstance(own, dict) else fields
    for group, settings in zip(inner.param_groups, saved["param_groups"], strict=False):
        group.update(settings)


class _WithoutCasts(TorchFunctionMode):
    """Keeps torch from casting these tensors to their parameters' dtypes. The copies would fill a GPU, for nothing."""

    def __init__(self, ids: set[int]) -> None:
        super().__init__()
        self._ids = ids

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.to and id(args[0]) in self._ids and kwargs.keys() == {"dtype", "device"}:
            kwargs = {"device": kwargs["device"]}
        return function(*args, **kwargs)


def _of_another_dtype(state: Mapping[Any, Any], parameters: list[torch.Tensor]) -> set[int]:
    """Return the ids of the fields, other than scalars, whose dtype is not their parameter's."""
    return {
        id(value)
        for key, fields in state.items()
        if isinstance(key, int) and 0 <= key < len(parameters) and isinstance(fields, dict)
        for field, value in fields.items()
        if isinstance(value, torch.Tensor) and value.dtype != parameters[key].dtype and value.ndim and field != "step"
    }


def _shares(outer: Optimizer, inner: Optimizer, name: str) -> bool:
    return getattr(outer, name, None) is getattr(inner, name, ())


def _withhold_what_torch_cannot_load(state: Mapping[Any, Any]) -> None:
    """Take out the fields with an array, a named tuple or the like, since torch calls each type with a generator."""
    for fields in state.values():
        for field, value in list(fields.items()) if isinstance(fields, dict) else ():
            others = (leaf for _, leaf in leaves(value, object) if not isinstance(leaf, torch.Tensor))
            if any(isinstance(leaf, Iterable) and type(leaf) not in (str, bytes) for leaf in others):
                del fields[field]


def _put_back_fields(loaded: dict[Any, Any], saved: Mapping[Any, Any], given: Mapping[Any, Any]) -> None:
    """Undo torch's treatment of one parameter's state: it garbles strings, and drops the types of containers."""
    for field, value in saved.items():
        if field not in loaded:
            if field not in given:
                loaded[field] = value
        elif isinstance(loaded[field], torch.Tensor):
            # torch casts to the parameter's dtype, which rounds float32 moments and turns counters into floats.
            if isinstance(value, torch.Tensor) and field != "step":
                if value.ndim == 0 and (value.dtype, value.device) != (loaded[field].dtype, loaded[field].device):
                    loaded[field] = value
                elif value.dtype != loaded[field].dtype:
                    loaded[field] = value.to(loaded[field].device)
        elif type(loaded[field]) in _CONTAINERS and isinstance(value, type(loaded[field])):
            loaded[field] = value


def _put_back_dtypes(loaded: Any, saved: Any) -> None:
    """Undo the casts that lie deeper, as in a nested optimizer's state. A state dict holds the live tensors."""
    if isinstance(loaded, dict) and isinstance(saved, dict):
        for key in loaded.keys() & saved.keys() - {"step"}:
            if isinstance(loaded[key], str) and isinstance(saved[key], str):
                loaded[key] = saved[key]
            _put_back_dtypes(loaded[key], saved[key])
    elif isinstance(loaded, list | tuple | deque) and isinstance(saved, list | tuple | deque):
        for pair in zip(loaded, saved, strict=False):
            _put_back_dtypes(*pair)
    elif _was_cast(loaded, saved):
        loaded.data = saved.to(loaded.device)


def _was_cast(loaded: Any, saved: Any) -> bool:
    if not (type(loaded) is type(saved) is torch.Tensor):
        return False
    return loaded.dtype != saved.dtype and loaded.shape == saved.shape and not loaded.requires_grad

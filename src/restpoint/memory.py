"""Train in less device memory: recompute activations, and move the parts that training does not use to the CPU."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from restpoint._log import log

__all__ = ["Reduction", "offload", "reduce"]

_CHECKPOINTING, _INPUTS, _CACHE = "gradient checkpointing", "input gradients", "no KV cache"
_SWITCHES = ("activation_checkpointing_enable", "gradient_checkpointing_enable", "enable_gradient_checkpointing")


@dataclass(frozen=True)
class Reduction:
    """The result of `reduce`: which of "gradient checkpointing", "input gradients" and "no KV cache" are in effect."""

    done: tuple[str, ...]
    not_done: dict[str, str]
    """The reason for each of the others."""


def reduce(model: nn.Module) -> Reduction:
    """Turn on gradient checkpointing and input gradients, and turn off the KV cache.

    It reaches every Transformers or Diffusers model inside `model`, whatever wraps it. Gradients stay the same.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"reduce takes a torch.nn.Module, not {type(model).__name__}.")
    reasons = {
        _CHECKPOINTING: _turn_on(model, _checkpoint, *_SWITCHES),
        _INPUTS: _turn_on(model, _require_input_gradients, "enable_input_require_grads"),
        _CACHE: _drop_cache(model),
    }
    not_done = {what: reason for what, reason in reasons.items() if reason}
    if _CHECKPOINTING in not_done:
        log.warning(f"Gradient checkpointing could not be turned on everywhere: {not_done[_CHECKPOINTING]}")
    return Reduction(tuple(what for what in reasons if what not in not_done), not_done)


def offload(model: nn.Module, names: Iterable[str]) -> list[str]:
    """Move the named submodules to the CPU, and return the names of those that are there now.

    A name that the model lacks is ignored, so one list can serve several architectures. A submodule that
    shares a tensor with a part that stays is refused, before anything moves.
    """
    from restpoint._torch.wrappers import unwrap

    if not isinstance(model, nn.Module):
        raise TypeError(f"offload takes a torch.nn.Module, not {type(model).__name__}.")
    found = {name: _find(unwrap(model), name) for name in ([names] if isinstance(names, str) else names)}
    parts = {name: module for name, module in found.items() if module is not None}
    leaving = {id(inner) for module in parts.values() for inner in module.modules()}
    staying = {
        id(tensor) for module in model.modules() if id(module) not in leaving for tensor in _direct_tensors(module)
    }
    for name, module in parts.items():
        if any(id(tensor) in staying for inner in module.modules() for tensor in _direct_tensors(inner)):
            raise ValueError(f"{name} shares a tensor with a part of the model that stays. Nothing was moved.")
    for module in parts.values():
        module.to("cpu")
    if parts and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    return list(parts)


def _direct_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _find(module: Any, path: str) -> nn.Module | None:
    """Find a submodule by attribute lookups, which PEFT's wrappers hand on to the model inside."""
    for part in path.split("."):
        module = getattr(module, part, None)
    return module if isinstance(module, nn.Module) else None


def _owners(module: nn.Module, methods: tuple[str, ...]) -> Iterator[nn.Module]:
    """Yield the outermost modules whose own class has one of the methods. A wrapper at most forwards them."""
    if any(hasattr(type(module), name) for name in methods) and not type(module).__module__.startswith("peft."):
        yield module
    else:
        for child in module.children():
            yield from _owners(child, methods)


def _turn_on(model: nn.Module, switch: Callable[[Any], None], *methods: str) -> str | None:
    """Call `switch` on each module that has one of the methods. Return why that failed, or None if it worked."""
    owners = list(_owners(model, methods))
    reasons = [] if owners else [f"no module in {type(model).__name__} has a switch for it."]
    for owner in owners:
        try:
            switch(owner)
        except (ValueError, NotImplementedError) as error:  # How both libraries say that a model cannot.
            reasons.append(str(error) or f"{type(owner).__name__} does not support it.")
    return " ".join(reasons) or None


def _checkpoint(owner: Any) -> None:
    switch = getattr(owner, next(name for name in _SWITCHES if hasattr(type(owner), name)))
    # The reentrant kind fails under DDP, and drops the gradients of a block whose inputs need none.
    options = [name for name in inspect.signature(switch).parameters if name.endswith("_checkpointing_kwargs")]
    switch(**{name: {"use_reentrant": False} for name in options[:1]})


def _require_input_gradients(owner: Any) -> None:
    if not getattr(owner, "_require_grads_hooks", None):
        owner.enable_input_require_grads()
    if getattr(owner, "_require_grads_hooks", None) == []:
        raise NotImplementedError(f"{type(owner).__name__} does not expose its input embeddings.")


def _drop_cache(model: nn.Module) -> str | None:
    configs: list[Any] = [vars(module).get("config") for module in model.modules()]
    caching = [config for config in configs if hasattr(config, "use_cache")]
    for config in caching:
        config.use_cache = False
    return None if caching else f"no config in {type(model).__name__} has use_cache."

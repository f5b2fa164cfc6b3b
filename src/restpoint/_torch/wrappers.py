"""Sees through wrappers, such as DDP and torch.compile, which leave no trace in saved names."""

from typing import Any

import torch

from restpoint._format.names import WRAPPER_ATTRIBUTES

# By class name, so that none of these libraries is imported: the attribute that holds the wrapped object.
_WRAPPERS = {
    ("torch", "OptimizedModule"): "_orig_mod",
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    ("torch", "ActivationWrapper"): "_checkpoint_wrapped_module",
    ("lightning", "_FabricModule"): "_original_module",
    ("lightning", "_FabricOptimizer"): "optimizer",
    ("lightning", "LightningOptimizer"): "optimizer",
    ("accelerate", "AcceleratedOptimizer"): "optimizer",
    ("accelerate", "AcceleratedScheduler"): "scheduler",
}
_LIBRARY_ALIASES = {"lightning_fabric": "lightning", "pytorch_lightning": "lightning"}
_WRAPPER_PARTS = WRAPPER_ATTRIBUTES | set(_WRAPPERS.values())


def _library_of(kind: type) -> str:
    package = kind.__module__.partition(".")[0]
    return _LIBRARY_ALIASES.get(package, package)


def _inner_attribute(value: object) -> str | None:
    for kind in type(value).__mro__:
        if attribute := _WRAPPERS.get((_library_of(kind), kind.__name__)):
            return attribute
    return None


def unwrap(value: Any) -> Any:
    """Return the module, optimizer or scheduler inside any chain of wrappers."""
    while attribute := _inner_attribute(value):
        value = getattr(value, attribute)
    return value


def is_data_parallel(value: Any) -> bool:
    """Tell whether DDP or DeepSpeed keeps a module's parameters equal on all ranks, not only within a stage."""
    if is_instance(value, "deepspeed", "DeepSpeedEngine"):
        return True
    while not isinstance(value, torch.nn.parallel.DistributedDataParallel):
        if (attribute := _inner_attribute(value)) is None:
            return False
        value = getattr(value, attribute)
    return not value.parameters_to_ignore and value.process_group.size() == torch.distributed.get_world_size()


def bare_name(module: torch.nn.Module, name: str) -> str:
    """Remove the wrappers from a state-dict key or parameter name. A real child that is called `module` stays."""
    parts = name.split(".")
    if _WRAPPER_PARTS.isdisjoint(parts):
        return name
    bare = []
    current: Any = module
    while parts:
        if attribute := _inner_attribute(current):
            if parts[0] in (attribute, "_forward_module"):  # Some wrappers have already taken their part out.
                attribute = parts.pop(0)
            current = getattr(current, attribute)
        else:
            bare.append(parts.pop(0))
            current = getattr(current, "_modules", {}).get(bare[-1])
    return ".".join(bare)


def is_instance(value: object, library: str, name: str, *, exact: bool = False) -> bool:
    """Do `isinstance` for a class of a library that may not be installed. With `exact`, a subclass does not count."""
    kinds = (type(value),) if exact else type(value).__mro__
    return any(kind.__name__ == name and _library_of(kind) == library for kind in kinds)


def is_omegaconf(value: object) -> bool:
    """Tell whether a value is one of OmegaConf's lists or dicts, as a Hydra config's are."""
    return is_instance(value, "omegaconf", "BaseContainer")

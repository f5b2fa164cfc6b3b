"""What a restore needs for modules that load themselves in a way of their own, by a hook or an overridden method."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from restpoint._format.tensors import StoredTensor
from restpoint._torch.tensors import TORCH_DTYPES, is_sharded, read_tensor
from restpoint._torch.wrappers import bare_name

_SMALL = 1 << 16
"""Up to this many elements, a tensor has its real values in a trial, since a hook may look at them."""


class LoadHooks:
    """The parts of one module whose loading runs other code than torch's plain copy."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.parts = dict(module.named_modules(remove_duplicate=False))
        """Every submodule, by its path with any wrappers."""
        self._paths = {self.bare_prefix(path): path for path in self.parts}
        custom = [path for path, part in self.parts.items() if _loads_itself(part, is_root=not path)]
        self._prefixes = tuple(map(self.bare_prefix, custom))

    def bare_prefix(self, path: str) -> str:
        """Return what the names of a submodule's tensors start with, without wrappers."""
        return bare_name(self._module, f"{path}." if path else "")

    def covers(self, name: str) -> bool:
        """Tell whether the tensor of this bare name passes through such code."""
        return name.startswith(self._prefixes)

    def owner_of(self, name: str) -> tuple[nn.Module, str]:
        """Return the innermost submodule that a bare name leads to, and the rest of the name."""
        path, rest = self._locate(name)
        return self.parts[path], rest

    def key_of(self, name: str) -> str:
        """Return the key that a bare name has in a state dict of this module."""
        path, rest = self._locate(name)
        # Activation checkpointing takes its part out of the keys, and puts it back on loading.
        return ".".join([*(step for step in path.split(".") if step not in ("", "_checkpoint_wrapped_module")), rest])

    def would_accept(self, state_dict: Any) -> bool:
        """Try a state dict, which may hold stored tensors, on a copy of the module that has next to no values.

        Where no copy can be made, the answer is yes, and the real load decides.
        """
        if any(_closes_over_a_module(hook) for part in self.parts.values() for hook in _hooks(part)):
            return True
        held = (value for part in self.parts.values() for value in _attributes(part))
        stand_ins = {id(value): _stand_in(value) for value in held if isinstance(value, torch.Tensor)}
        trial = copy.copy(state_dict)
        trial.update({key: _sample(value) for key, value in state_dict.items()})
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            try:
                twin = copy.deepcopy(self._module, stand_ins)
            except Exception:
                return True
            try:
                load_strictly(twin, trial)
            except Exception:  # The caller reports the names and shapes that do not fit.
                return False
        return True

    def _locate(self, name: str) -> tuple[str, str]:
        end = len(name)
        while (prefix := name[: (end := name.rfind(".", 0, end)) + 1]) not in self._paths:
            pass
        return self._paths[prefix], name.removeprefix(prefix)


def load_strictly(module: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Call `load_state_dict`, and raise for keys that do not fit even if the module's own method lets them pass."""
    result = module.load_state_dict(state_dict)
    missing, unexpected = (getattr(result, kind, None) or [] for kind in ("missing_keys", "unexpected_keys"))
    # An override may pass on fewer keys than it was given, and its own state dict may lack what torch then misses.
    own = module.state_dict().keys() if missing or unexpected else set[str]()
    if odd := [key for key in (*missing, *unexpected) if (key in own) != (key in state_dict)]:
        raise KeyError(f"it loaded without {', '.join(odd[:5])}")


def _loads_itself(part: nn.Module, *, is_root: bool) -> bool:
    methods = ("_load_from_state_dict", "load_state_dict") if is_root else ("_load_from_state_dict",)
    if any(name in vars(part) or getattr(type(part), name) is not getattr(nn.Module, name) for name in methods):
        return True
    if part._modules and type(part).set_extra_state is not nn.Module.set_extra_state:  # It runs before its children.
        return True
    # The hooks of FSDP2 and of activation checkpointing touch no values.
    return any(not str(getattr(hook, "__module__", "")).startswith("torch.distributed.") for hook in _hooks(part))


def _hooks(part: nn.Module) -> Iterator[Any]:
    for hook in (*part._load_state_dict_pre_hooks.values(), *part._load_state_dict_post_hooks.values()):
        yield getattr(hook, "hook", hook)


def _closes_over_a_module(hook: Any) -> bool:
    """Tell whether a hook would reach the real module when it is called for a copy."""
    return any(isinstance(cell.cell_contents, nn.Module) for cell in getattr(hook, "__closure__", None) or ())


def _attributes(part: nn.Module) -> Iterable[Any]:
    return (*part._parameters.values(), *part._buffers.values(), *vars(part).values())


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        return type(tensor)(device="meta", dtype=tensor.dtype)  # type: ignore[call-arg]
    small = tensor.numel() <= _SMALL and not is_sharded(tensor)
    values = tensor.detach().clone() if small else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _sample(value: Any) -> Any:
    if isinstance(value, StoredTensor):
        if value.count <= _SMALL:
            return read_tensor(value)
        return torch.zeros((), dtype=TORCH_DTYPES[value.dtype]).expand(value.shape)
    return _stand_in(value) if isinstance(value, torch.Tensor) else value

"""Recognises the values in `state` that FSDP1 manages."""

import sys
from collections.abc import Sequence

import torch

from restpoint._engines.fsdp1.internals import is_flattened, is_wrapper, unwrapped
from restpoint._engines.fsdp1.optimizers import Fsdp1OptimizerEntry
from restpoint._engines.fsdp1.weights import Fsdp1Entry
from restpoint._state.app_state import AppState, Binder
from restpoint._state.entry import Entry
from restpoint._state.optimizer_forms import parameters_of
from restpoint._torch.wrappers import unwrap


def bind_fsdp1(for_modules: Sequence[Binder], name: str, value: object, app_state: AppState) -> Entry | None:
    """Make the entry for a module that FSDP1 shards, or for its optimizer. None for all else.

    One of the binders `for_modules` makes the entry that the module would have without FSDP1.
    """
    if "torch.distributed.fsdp" not in sys.modules:
        return None
    if isinstance(value, torch.nn.Module) and _is_sharded(value):

        def bind_inner() -> Entry:
            module = unwrap(unwrapped(unwrap(value)))
            return next(entry for binder in for_modules if (entry := binder(name, module, app_state)) is not None)

        return Fsdp1Entry(name, value, bind_inner)
    optimizer = unwrap(value)
    if not (isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "param_groups")):
        return None
    if not any(map(is_flattened, parameters_of(optimizer))):
        return None
    entries = (app_state.entry_of(key) for key, other in app_state.state.items() if isinstance(other, torch.nn.Module))
    return Fsdp1OptimizerEntry(name, optimizer, [one for one in entries if isinstance(one, Fsdp1Entry)], app_state)


def _is_sharded(module: torch.nn.Module) -> bool:
    return any(map(is_wrapper, module.modules())) or any(map(is_flattened, module.parameters()))

"""Another tool's weights, under the names of the live module."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._hf.names import live_tensors
from restpoint._log import listed
from restpoint._restore.convert_state import as_plain
from restpoint._state.entry import Entry
from restpoint._state.modules import layout_of
from restpoint._state.plan import RestorePlan
from restpoint._torch.tensors import identity, unsavable
from restpoint._torch.wrappers import bare_name

_WHOLE = ("module", "transformers", "diffusers")
_COUNT = "n_averaged"


def under_live_names(entry: Entry, saved: StoredEntry, plan: RestorePlan) -> StoredEntry:
    """An adapter is left as it is: its own entry knows its library's names."""
    module: Any = getattr(entry, "module", None)
    if saved.layout not in _WHOLE or module is None:
        return saved
    live = {bare_name(module, key): value for key, value in module.state_dict(keep_vars=True).items()}
    tensors = {name: tensor for name, tensor in saved.tensors.items() if not name.endswith("_extra_state")}
    extra = {name: tensor for name, tensor in saved.tensors.items() if name not in tensors} | (saved.value() or {})
    extra = as_plain(extra, entry.name, plan)
    if (
        _COUNT in tensors
        and _COUNT not in live
        and all(name.startswith("module.") for name in tensors.keys() - {_COUNT})
    ):
        extra[_COUNT] = tensors.pop(_COUNT)  # An AveragedModel, of which we save the inner model.
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    if layout_of(module) == "transformers":
        stored, tensors = tensors, live_tensors(module, tensors)
        if moved := [name for name in stored if tensors.get(name) is not stored[name]]:
            plan.note(f"{entry.name}: Transformers' own rules renamed, converted or passed over {listed(moved, 3)}.")
    return replace(saved, tensors=_with_tied_copies(tensors, live), value=lambda: extra)


def _with_tied_copies(tensors: dict[str, StoredTensor], live: dict[str, Any]) -> dict[str, StoredTensor]:
    """Most tools store a tied tensor under one of its names."""
    shared = {name: identity(t) for name, t in live.items() if isinstance(t, torch.Tensor) and not unsavable(t)}
    stored: dict[Hashable, StoredTensor] = {shared[name]: tensor for name, tensor in tensors.items() if name in shared}
    return {name: stored[key] for name, key in shared.items() if key in stored} | tensors

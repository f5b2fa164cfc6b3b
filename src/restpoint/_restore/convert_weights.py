"""Converts another tool's weights to the names of the live module."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import StoredEntry
from restpoint._format.renaming import renamed
from restpoint._format.tensors import StoredTensor
from restpoint._hf.models import layout_of
from restpoint._hf.names import live_tensors
from restpoint._hf.versions import declared_ties
from restpoint._log import listed
from restpoint._restore.convert_state import as_plain
from restpoint._state.entry import Entry
from restpoint._state.plan import RestorePlan
from restpoint._torch.tensors import identity, unsavable
from restpoint._torch.wrappers import bare_name

_COUNT = "n_averaged"


def under_live_names(entry: Entry, saved: StoredEntry, plan: RestorePlan) -> StoredEntry:
    """Rename a whole model's weights for the live module. An adapter stays as it is: its entry knows those names."""
    module: Any = getattr(entry, "module", None)
    if not traits_of(saved.layout).whole_model or module is None:
        return saved
    live = {bare_name(module, key): value for key, value in module.state_dict(keep_vars=True).items()}
    tensors = {name: tensor for name, tensor in saved.tensors.items() if not name.endswith("_extra_state")}
    extra = {name: tensor for name, tensor in saved.tensors.items() if name not in tensors} | (saved.value() or {})
    is_lost = {name for name, item in extra.items() if getattr(item, "is_tensor", False)}
    extra = {name: item for name, item in extra.items() if not (name in is_lost and plan.skips(entry.name, name))}
    extra = as_plain(extra, entry.name, plan)
    if (
        _COUNT in tensors
        and _COUNT not in live
        and all(name.startswith("module.") for name in tensors.keys() - {_COUNT})
    ):
        extra[_COUNT] = tensors.pop(_COUNT)  # An AveragedModel, of which we save the inner model.
        tensors = renamed(tensors, lambda name: name.removeprefix("module."), entry.name)
    if layout_of(module) == Layout.TRANSFORMERS:
        stored, tensors = tensors, live_tensors(module, tensors)
        if moved := [name for name in stored if tensors.get(name) is not stored[name]]:
            plan.note(f"{entry.name}: Transformers' own rules renamed, converted or passed over {listed(moved, 3)}.")
        # A pipeline stage may hold a tied head without the embedding, under whose name the file has it.
        ties = (declared_ties(module) or {}).items()
        tensors = {
            name: tensors[to] for name, to in ties if name in live and to not in live and to in tensors
        } | tensors
    return replace(saved, tensors=_with_tied_copies(tensors, live), value=lambda: extra)


def _with_tied_copies(tensors: dict[str, StoredTensor], live: dict[str, Any]) -> dict[str, StoredTensor]:
    """Add the other names of each tied tensor, which most tools store under only one."""
    shared = {name: identity(t) for name, t in live.items() if isinstance(t, torch.Tensor) and not unsavable(t)}
    stored: dict[Hashable, StoredTensor] = {shared[name]: tensor for name, tensor in tensors.items() if name in shared}
    return {name: stored[key] for name, key in shared.items() if key in stored} | tensors

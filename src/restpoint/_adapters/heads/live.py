"""Takes a head from a live model, and restores one into it."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from restpoint._adapters.entries.origins import find_origin, is_hub_id
from restpoint._adapters.entries.trainable import Trainable, TrainableEntry, module_names, present
from restpoint._adapters.fingerprints.base import Base, recorded_base
from restpoint._adapters.heads.file import HeadReader
from restpoint._format.dtypes import Array, DType
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._hf.models import layout_of
from restpoint._log import listed
from restpoint._restore.restore import carry_out
from restpoint._state.plan import RestorePlan
from restpoint._state.terms import BASE_CHECK, CallerTerms
from restpoint._torch.shards import gathered
from restpoint._torch.tensors import FORMAT_DTYPES, as_bits, is_sharded
from restpoint._torch.wrappers import unwrap


class Head(NamedTuple):
    """What a head file holds, with each tensor whole and on the CPU."""

    tensors: dict[str, tuple[DType, Array]]
    buffers: set[str]
    base: Base


def capture_head(model: nn.Module, modules: Iterable[str] | None, backbone: str | None) -> Head | None:
    """Copy the trained part of a model. None on the ranks that only help to gather a sharded model."""
    names = module_names(modules)
    found = None if names is None else tuple(present(_checked(model), names))
    if names is not None and not found:
        raise ValueError(f"The head would be empty: {type(model).__name__} has none of the modules {list(names)}.")
    entry = TrainableEntry("model", Trainable(_checked(model), found), subject="The head")
    state = entry.capture()
    tensors = {name: tensor for name, tensor in state.tensors.items() if not name.startswith("/")}
    owners = {name.rpartition(".")[0] for name in tensors if name not in state.buffers}
    if lost := [name for name in _extra_state(model) if name.rpartition(".")[0] in owners]:
        raise TypeError(f"A head file holds only tensors, not {listed(lost)}. Use restpoint.save with trainable(...).")
    whole = {
        name: gathered(tensor).detach().resolve_conj().resolve_neg().cpu().contiguous()
        for name, tensor in tensors.items()
    }
    if any(map(is_sharded, model.parameters())) and torch.distributed.get_rank():
        return None
    base = recorded_base(StoredEntry("model", "weights", details=state.details))
    assert base is not None
    if backbone or not (base.name and is_hub_id(base.name)):  # A head is handed on; a local path should not be.
        base.name, base.revision = backbone, base.revision if backbone == base.name else None
    return Head({name: (FORMAT_DTYPES[t.dtype], as_bits(t)) for name, t in whole.items()}, state.buffers, base)


def restore_head(model: nn.Module, reader: HeadReader, *, backbone: str | None, check_base: bool) -> None:
    """Plan the restore of a head in the terms of `load_head`, and carry it out."""
    entry, saved = TrainableEntry("model", Trainable(_checked(model), None)), reader.weight_set()
    terms = CallerTerms(
        target=f"this {type(unwrap(model)).__name__}",
        entry="The model",
        on_mismatch="",
        on_other_base="To use this base all the same, pass check_base=False.",
    )
    plan = RestorePlan(reader.location, skip=() if check_base else (BASE_CHECK,), cast=True, terms=terms)
    base = recorded_base(saved)
    fingerprinted = base is not None and base.fingerprinted
    if backbone:
        entry.name_base(backbone)
    if not saved.tensors:
        plan.mismatch("it holds no tensors")
    recorded = reader.metadata.get("backbone")
    expected = backbone or (None if fingerprinted else find_origin(model)[0])
    if check_base and expected and recorded != expected and (recorded or not fingerprinted):
        named = f"was trained on the backbone {recorded}" if recorded else "names no backbone"
        plan.mismatch(f"it {named}, and the model's is {expected}. {terms.on_other_base}")
    if fingerprinted:
        entry.plan_restore(saved, plan)
    else:
        prefixes = tuple(_whole_module(unwrap(model), name) for name in saved.tensors)
        live = {name: tensor for name, tensor in entry.parameters().items() if f"{name}.".startswith(prefixes)}
        plan.match("model", saved.tensors, live)
        if check_base and not expected:
            plan.note(
                f"The base of {reader.location} was not checked: the model has no name. Pass backbone= to check it."
            )
    carry_out(plan)


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return model


def _extra_state(model: nn.Module) -> list[str]:
    return [name for name in unwrap(model).state_dict() if name.endswith("_extra_state")]


def _whole_module(model: nn.Module, name: str) -> str:
    """Find the module that another tool's head must hold whole if it has this tensor: in a backbone, its layer."""
    top = name.partition(".")[0]
    child = model._modules.get(top)
    pretrained = child is not None and any(layout_of(module) != Layout.MODULE for module in child.modules())
    return f"{name.rpartition('.')[0] if pretrained else top}."

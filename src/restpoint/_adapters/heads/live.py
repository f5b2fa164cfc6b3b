"""The live side of head files."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from restpoint._adapters.entries.origins import find_origin, is_hub_id
from restpoint._adapters.entries.partial import WAIVER
from restpoint._adapters.entries.trainable import Trainable, TrainableEntry, module_names, present
from restpoint._adapters.fingerprints.base import Base, recorded_base
from restpoint._errors import MismatchError
from restpoint._format.dtypes import Array, DType
from restpoint._format.reader import StoredEntry
from restpoint._log import listed, log, no_progress
from restpoint._restore.fill import fill, spans_for
from restpoint._state.modules import layout_of
from restpoint._state.plan import RestorePlan
from restpoint._torch.tensors import FORMAT_DTYPES, as_bits, is_sharded
from restpoint._torch.wrappers import unwrap

_WAIVER_HINT = "To use this base all the same, pass check_base=False"


class Head(NamedTuple):
    tensors: dict[str, tuple[DType, Array]]
    buffers: set[str]
    base: Base


def capture_head(model: nn.Module, modules: Iterable[str] | None, backbone: str | None) -> Head | None:
    """None on the ranks that only help to gather a sharded model."""
    names = module_names(modules)
    found = None if names is None else tuple(present(_checked(model), names))
    if names is not None and not found:
        raise ValueError(f"The head would be empty: {type(model).__name__} has none of the modules {list(names)}.")
    entry = TrainableEntry("model", Trainable(_checked(model), found))
    entry.subject = "The head"
    capture = entry.capture()
    tensors = {name: tensor for name, tensor in capture.tensors.items() if not name.startswith("/")}
    owners = {name.rpartition(".")[0] for name in tensors if name not in capture.buffers}
    if lost := [name for name in _extra_state(model) if name.rpartition(".")[0] in owners]:
        raise TypeError(f"A head file holds only tensors, not {listed(lost)}. Use restpoint.save with trainable(...).")
    whole = {name: _gathered(tensor) for name, tensor in tensors.items()}
    if any(map(is_sharded, model.parameters())) and torch.distributed.get_rank():
        return None
    base = recorded_base(StoredEntry("model", "weights", details=capture.details))
    assert base is not None
    if backbone or not (base.name and is_hub_id(base.name)):  # A head is handed on; a local path should not be.
        base.name, base.revision = backbone, base.revision if backbone == base.name else None
    return Head({name: (FORMAT_DTYPES[t.dtype], as_bits(t)) for name, t in whole.items()}, capture.buffers, base)


def restore_head(
    model: nn.Module, saved: StoredEntry, location: str, recorded: str | None, backbone: str | None, check_base: bool
) -> None:
    entry = TrainableEntry("model", Trainable(_checked(model), None))
    entry.waiver_hint = _WAIVER_HINT
    base = recorded_base(saved)
    ours = base is not None and base.fingerprinted
    plan = RestorePlan(location, skip=() if check_base else (WAIVER,), cast=True)
    if backbone:
        entry.name_base(backbone)
    if not saved.tensors:
        plan.mismatch("it holds no tensors")
    expected = backbone or (None if ours else find_origin(model)[0])
    if check_base and expected and recorded != expected and (recorded or not ours):
        named = f"was trained on the backbone {recorded}" if recorded else "names no backbone"
        plan.mismatch(f"it {named}, and the model's is {expected}. {_WAIVER_HINT}")
    if ours:
        entry.plan_restore(saved, plan)
    else:
        live = entry.parameters()
        prefixes = tuple(_whole_module(unwrap(model), name) for name in saved.tensors)
        plan.match("model", saved.tensors, {name: t for name, t in live.items() if f"{name}.".startswith(prefixes)})
        plan.skips(WAIVER)
        if check_base and not expected:
            plan.note(f"The base of {location} was not checked: the model has no name. Pass backbone= to check it.")
    plan.settle()
    if plan.problems:
        raise MismatchError(
            f"{location} does not fit this {type(unwrap(model)).__name__}:\n"
            + "".join(f"  {line}\n" for line in plan.problems)
            + "Nothing was changed."
        )
    # A head is small, so all of it is read and checked before any of it reaches the model.
    staged = [(stored, torch.empty_like(target)) for stored, target in plan.fills]
    fill(staged, list(spans_for(staged)), no_progress)
    with torch.no_grad():
        for (_, target), (_, values) in zip(plan.fills, staged, strict=True):
            target.copy_(values)
    plan.finish()
    for note in plan.notes:
        log.warning("%s", note)


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return model


def _extra_state(model: nn.Module) -> list[str]:
    return [name for name in unwrap(model).state_dict() if name.endswith("_extra_state")]


def _gathered(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = (tensor.full_tensor() if is_sharded(tensor) else tensor).detach()
    return whole.resolve_conj().resolve_neg().cpu().contiguous()


def _whole_module(model: nn.Module, name: str) -> str:
    """The module that another tool's head must hold whole, if it has this tensor. In a backbone, only its layer."""
    top = name.partition(".")[0]
    child = model._modules.get(top)
    pretrained = child is not None and any(layout_of(module) != "module" for module in child.modules())
    return f"{name.rpartition('.')[0] if pretrained else top}."

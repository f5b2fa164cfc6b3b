"""Gives a checkpoint that another version of Transformers trained the names and shapes that this one's models have.

Transformers 5 has renamed the tensors of many architectures, and fused their experts. Its own rules convert the weights
here, as in `from_pretrained`. Those rules only move values, so they also convert an optimizer's moments.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from restpoint._format.blobs import MemorySource
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.tensors import Region, StoredChunk, StoredTensor
from restpoint._hf.models import layout_of
from restpoint._hf.names import live_tensors, places_of
from restpoint._log import listed
from restpoint._state.entry import Entry
from restpoint._state.optimizer_forms import INNER, MASTERS, WHOLE
from restpoint._state.optimizer_groups import ADDED
from restpoint._state.plan import RestorePlan
from restpoint._torch.wrappers import bare_name


class _Conversion:
    """The conversion of one Transformers model. Its tensors are `stored`, and their names begin with `prefix`."""

    def __init__(self, model: Any, prefix: str, stored: Mapping[str, StoredTensor]) -> None:
        self._model, self.prefix = model, prefix
        self.stored = {name.removeprefix(prefix): t for name, t in stored.items() if name.startswith(prefix)}
        self.places = places_of(model, self.stored)
        """The live tensors that each stored one goes into."""
        self.weights = self.apply({})
        self.moved = [name for name, tensor in self.stored.items() if self.weights.get(name) is not tensor]

    def apply(self, in_place_of_weights: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Convert the weights, or other tensors of the same shapes in the place of some."""
        return live_tensors(self._model, {**self.stored, **in_place_of_weights})


def under_current_names(
    reader: Reader, saved: dict[str, StoredEntry], live: Mapping[str, Entry], plan: RestorePlan
) -> dict[str, StoredEntry]:
    """Convert the weights and the optimizers among `saved`, if another version of Transformers was running then."""
    then = reader.summary.versions.get("transformers") if reader.summary else None
    now = getattr(sys.modules.get("transformers"), "__version__", None)
    if then is None or now is None or then == now:
        return saved
    saved = dict(saved)
    for name in [name for name, entry in saved.items() if entry.role == "weights"]:
        if not traits_of(saved[name].layout).whole_model or (module := getattr(live[name], "module", None)) is None:
            continue
        for path, model in _transformers_models(module):
            weights = saved[name]
            conversion = _Conversion(model, bare_name(module, path), weights.tensors)
            if not conversion.moved:
                continue
            others = {key: t for key, t in weights.tensors.items() if not key.startswith(conversion.prefix)}
            converted = {conversion.prefix + key: tensor for key, tensor in conversion.weights.items()}
            saved[name] = replace(weights, tensors=others | converted)
            for key in [key for key, entry in saved.items() if entry.role == "optimizer"]:
                saved[key] = _optimizer(saved[key], f"{weights.name}.{conversion.prefix}", conversion, plan)
            plan.note(
                f"{name} was saved under Transformers {then}, and this is {now}. Transformers' own rules renamed, "
                f"converted or passed over {listed(conversion.moved, 3)}, with any optimizer state. From here the run "
                "may not be bit for bit what it would have been."
            )
    return saved


def _transformers_models(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost Transformers models in a module, each with the prefix of its tensors."""
    if layout_of(module) == Layout.TRANSFORMERS:
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _transformers_models(child, f"{path}{name}.")


def _optimizer(saved: StoredEntry, prefix: str, conversion: _Conversion, plan: RestorePlan) -> StoredEntry:
    """Convert an optimizer's groups and state. Its names for the model's parameters begin with `prefix`."""
    tree = saved.value()
    moved = {prefix + name: name for name in conversion.moved}
    trained = {moved[label] for group in tree["param_groups"] for label in group["params"] if label in moved}
    if not trained:
        return saved

    def labels_for(label: str) -> list[str]:
        return [prefix + place for place in conversion.places.get(moved[label], ())] if label in moved else [label]

    sources: dict[tuple[str, ...], list[str]] = {}
    for name, places in conversion.places.items():
        sources.setdefault(places, []).append(name)
    groups = {places: names for places, names in sources.items() if trained.intersection(names)}
    own = {name: tree["state"][prefix + name] for name in trained if tree["state"].get(prefix + name)}
    if tree.keys() & {WHOLE, INNER, MASTERS}:
        problem = "it does not keep all of its state by parameter"
    elif frozen := [name for names in groups.values() for name in names if name not in trained]:
        problem = f"{listed(frozen, 3)} did not train, and would be fused with tensors that did"
    else:
        state, problem = _converted_state(own, groups, conversion, saved.name, plan)
    if problem:
        plan.mismatch(
            f"{saved.name} cannot be converted to this version of Transformers, since {problem}. Go on with the "
            f"version that saved it, or skip {saved.name}"
        )
        return saved
    value = tree | {
        "state": {key: item for key, item in tree["state"].items() if key not in moved}
        | {prefix + name: item for name, item in state.items()},
        "param_groups": [
            group | {"params": list(dict.fromkeys(new for label in group["params"] for new in labels_for(label)))}
            for group in tree["param_groups"]
        ],
    }
    added = {new: flag for label, flag in saved.details.get(ADDED, {}).items() for new in labels_for(label)}
    return replace(saved, value=lambda: value, details=saved.details | {ADDED: added})


def _converted_state(
    own: Mapping[str, Any],
    groups: Mapping[tuple[str, ...], list[str]],
    conversion: _Conversion,
    label: str,
    plan: RestorePlan,
) -> tuple[dict[str, Any], str]:
    """Return the state of each live parameter, or else the reason why there is none."""
    state: dict[str, Any] = {}
    moments: dict[Any, dict[str, StoredTensor]] = {}
    wanted: list[tuple[str, Any]] = []
    for places, names in groups.items():
        if not (present := [name for name in names if name in own]):
            continue
        if conversion.weights.get(places[0]) is conversion.stored[names[0]]:  # It is only renamed.
            state[places[0]] = own[names[0]]
            continue
        shared: dict[Any, Any] = {}
        for field, first in own[present[0]].items():
            items = {name: own[name].get(field) for name in present}
            if all(getattr(item, "shape", None) == conversion.stored[name].shape for name, item in items.items()):
                # An expert that no token has reached has no state yet.
                zeros = {name: _zeros(first, conversion.stored[name]) for name in names if name not in items}
                moments.setdefault(field, {}).update(items | zeros)
                wanted += [(place, field) for place in places]
                continue
            numbers = {name: _number(item) for name, item in items.items()}
            if None in numbers.values() or (len(set(numbers.values())) > 1 and field != "step"):
                return {}, f"its {field} of {names[0]} is not one value for each weight"
            shared[field] = items[max(numbers, key=lambda name: numbers[name] or 0)]
            if len(set(numbers.values())) > 1 or len(present) < len(names):
                plan.note(f"{label}: fused tensors had made different numbers of steps, and all get the highest.")
        state |= {place: dict(shared) for place in places}
    converted = {field: conversion.apply(tensors) for field, tensors in moments.items()}
    for place, field in wanted:
        state[place][field] = converted[field][place]
    return state, ""


def _number(item: object) -> float | None:
    """Give the value of a number, or of a tensor of one element."""
    if isinstance(item, StoredTensor):
        return float(np.asarray(item.read()).reshape(-1)[0]) if item.count == 1 else None
    return item if isinstance(item, int | float) else None


def _zeros(like: StoredTensor, weight: StoredTensor) -> StoredTensor:
    size = weight.count * like.dtype.size
    blob = MemorySource(lambda: bytes(size), size).blob("zeros")
    return StoredTensor(like.dtype, weight.shape, [StoredChunk(Region.whole(weight.shape), blob, 0)])

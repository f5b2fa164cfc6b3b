"""Merges an adapter into the tensors of its base. Only those that it changes are computed; the rest are streamed."""

import dataclasses
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from restpoint._adapters.parts import Adapter
from restpoint._adapters.updates import Update
from restpoint._errors import MismatchError
from restpoint._format.computed import AnyTensor, ComputedTensor, is_castable, same_values
from restpoint._format.dtypes import Array
from restpoint._format.tensors import StoredTensor
from restpoint._hf.outline import ModelOutline, embeddings_in, outlines_of
from restpoint._hf.skeleton import Config, untied
from restpoint._log import listed, log


class MergeTarget(NamedTuple):
    """A base's tensors, and the names by which an adapter can refer to them."""

    tensors: dict[str, StoredTensor]
    homes: dict[str, str]
    """For each name of the live model, its key in `tensors`, or the key that it gets if the base lacks it."""
    ties: dict[str, str]
    absent: list[str]
    """The adapter's modules and tensors for which the model has no place. With any, it cannot be merged."""


class MergedModel(NamedTuple):
    """The tensors and the config of a base with an adapter merged into it."""

    tensors: dict[str, AnyTensor]
    config: Config | None
    reshaped: bool
    """Whether a tensor is new or has a new shape, so that the base's config may not fit."""


def find_target(adapter: Adapter, base: Mapping[str, StoredTensor], config: Config | None) -> MergeTarget:
    """Match an adapter's names with a base's. Reads no values."""
    changed = {_underscored(name) for name in adapter.replacements}
    changed |= {_underscored(f"{update.module}.{part}") for update in adapter.updates for part in ("weight", "bias")}
    needs_ties = any(_underscored(name) in changed for name in embeddings_in(base, config or {}))
    for outline in outlines_of(config or {}, base, needs_ties=needs_ties):
        if not (target := _target_in(outline, adapter, base)).absent:
            break
    return target


def merge(adapter: Adapter, target: MergeTarget, config: Config | None, subject: str) -> MergedModel:
    """Describe the merged model. Its changed tensors are computed later. `subject` names the base in errors."""
    tensors: dict[str, AnyTensor] = dict(target.tensors)
    homes = target.homes
    pairs = {homes[alias]: homes[source] for alias, source in target.ties.items() if alias in homes and source in homes}
    pairs = {alias: source for alias, source in pairs.items() if alias in tensors or source in tensors}
    for alias, source in pairs.items():
        tensors.setdefault(alias, tensors.setdefault(source, tensors.get(alias) or tensors[source]))
    reshaped = False
    for name, tensor in _replacements(adapter, target.ties).items():
        reshaped |= homes[name] not in tensors or tensors[homes[name]].shape != tensor.shape
        tensors[homes[name]] = tensor
    paths = _module_paths(adapter, homes)
    for update in adapter.updates:
        changes = {"weight": _merged_weight} if update.changes_weight else {}
        for part, work in (changes | ({"bias": _merged_bias} if "bias" in update.factors else {})).items():
            name = f"{paths[update.module]}.{part}"
            stored = tensors.get(homes.get(name, name))
            if not isinstance(stored, StoredTensor) or not is_castable(stored.dtype):
                raise MismatchError(f"The adapter changes {name}, for which {subject} has no tensor of floats.")
            tensors[homes[name]] = ComputedTensor(stored.dtype, stored.shape, partial(work, update, stored))
    if diverged := [alias for alias, source in pairs.items() if not same_values(tensors[alias], tensors[source])]:
        log.info(f"The adapter unties {listed(diverged)} from the tensor that it was tied to, so both are exported.")
        config = config and untied(config)
    else:
        tensors = {name: tensor for name, tensor in tensors.items() if name not in pairs}
    return MergedModel(tensors, config, reshaped)


def _merged_weight(update: Update, stored: StoredTensor) -> Array:
    """Add an update to a weight, with only one float32 copy of the weight in memory."""
    if not update.transposed:
        return update.merged(stored.read())
    upright = dataclasses.replace(update, transposed=False)
    factors = {name: tensor for name, tensor in update.factors.items() if name != "bias"}
    if factors.keys() != {"up", "down"} or any(len(tensor.shape) != 2 for tensor in (*factors.values(), stored)):
        return upright.merged(stored.read().T).T
    # Transposing the two factors is many times faster than transposing the weight there and back.
    up, down = (factors[name].shape for name in ("up", "down"))
    if (down[1], up[0]) != stored.shape:
        raise MismatchError(f"The adapter of {update.module} makes {[down[1], up[0]]}, not {list(stored.shape)}.")
    weight, values, done = stored.read().astype(np.float32, copy=False), update.read(), 0
    for block in update.blocks({"up": values["down"].T, "down": values["up"].T * np.float32(update.multiplier)}):
        weight[done : done + len(block)] += block
        done += len(block)
    return weight


def _merged_bias(update: Update, stored: StoredTensor) -> Array:
    change = update.bias_change()
    if change is None or change.shape != stored.shape:
        raise MismatchError(f"The adapter's bias for {update.module} does not fit one of {list(stored.shape)}.")
    change += stored.read().astype(change.dtype)
    return change


def _replacements(adapter: Adapter, ties: Mapping[str, str]) -> dict[str, StoredTensor]:
    """Return the tensors that replace the base's, under every name that they apply to.

    A tensor that was trained in place changed under all its tied names. One that PEFT copied first did not.
    """
    settings = adapter.config or {}
    copied = () if settings.get("modules_to_tie") else settings.get("modules_to_save") or ()
    result = dict(adapter.replacements)
    for name, tensor in adapter.replacements.items():
        if not any(f"{module}." in name for module in copied):
            source = ties.get(name, name)
            group = [alias for alias in ties if ties[alias] == source]
            result = dict.fromkeys([source, *group] if group else [], tensor) | result
    return result


def _module_paths(adapter: Adapter, live: Collection[str]) -> dict[str, str]:
    """Map the adapter's name for each module to its path. A name that fits two modules is left out."""
    paths: dict[str, list[str]] = {}
    for path in dict.fromkeys(name.rpartition(".")[0] for name in live):
        paths.setdefault(_underscored(path) if adapter.underscored else path, []).append(path)
    return {name: fitting[0] for name, fitting in paths.items() if len(fitting) == 1}


def _underscored(name: str) -> str:
    return name.replace(".", "_")


def _target_in(outline: ModelOutline, adapter: Adapter, base: Mapping[str, StoredTensor]) -> MergeTarget:
    routes, prefix = outline.routes(base), outline.prefix
    stored = {live: name for name, live in routes.renamed.items()}
    # An adapter may have been trained on the bare model of a base with a head, or the other way round.
    homes = {live.removeprefix(prefix) if live.startswith(prefix) else prefix + live: n for live, n in stored.items()}
    homes |= {live: stored.get(live, live) for live in outline.shapes}
    tensors = dict(base)
    # What the base stores fused or split ships as it is, unless the adapter changes some of it.
    adapted = _module_paths(adapter, routes.converted).keys() & {update.module for update in adapter.updates}
    if adapted or adapter.replacements.keys() & routes.converted:
        tensors = {name: base[name] for name in base.keys() - routes.parts} | routes.converted
        tensors = dict(sorted(tensors.items()))
    paths = _module_paths(adapter, homes)
    absent = [update.module for update in adapter.updates if update.module not in paths]
    return MergeTarget(tensors, homes, outline.ties, absent + [n for n in adapter.replacements if n not in homes])

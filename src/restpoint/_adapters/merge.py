"""Puts an adapter into the tensors of its base. Only the tensors that it touches are worked out; the rest stream."""

import dataclasses
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from restpoint._adapters.parts import Adapter
from restpoint._adapters.updates import Update
from restpoint._errors import CheckpointError, MismatchError
from restpoint._export.configs import Config
from restpoint._export.fit import same_values, tied_by
from restpoint._export.mismatches import Differences
from restpoint._export.package import Computed, Tensor, is_castable
from restpoint._format.dtypes import Array
from restpoint._format.tensors import StoredTensor
from restpoint._hf.declared import declared_by
from restpoint._hf.skeleton import skeleton_of, untied
from restpoint._log import listed, log


class Merged(NamedTuple):
    tensors: dict[str, Tensor]
    config: Config | None
    reshaped: bool
    """Whether a tensor is new or has a new shape, so that the base no longer vouches for the config."""


class _BaseNames(NamedTuple):
    """A base as the live model names it."""

    tensors: dict[str, StoredTensor]
    homes: dict[str, str | None]
    """Each live tensor's name in `tensors`, or None if the base lacks it."""
    ties: dict[str, str]


def refuse_unmergeable(adapter: Adapter) -> None:
    if variant := adapter.unmergeable:
        raise CheckpointError(
            f"restpoint cannot merge an adapter that uses {variant}. Nothing was written. "
            "Without --merge it is exported alone, for its library to load."
        )


def merge(adapter: Adapter, base: Mapping[str, StoredTensor], config: Config | None, subject: str) -> Merged:
    if "quantization_config" in (config or {}):
        raise CheckpointError(
            f"{subject} is quantised, so nothing can be merged into it. Give the full-precision base."
        )
    names = _declared_names(base, config or {})
    if _absent(adapter, names) and config:
        names = _library_names(adapter, base, config) or names
    if absent := _absent(adapter, names):
        modules = [f"{update.module}.weight" for update in adapter.updates] + list(adapter.replacements)
        cause = Differences(list(base), modules, {}).prefix_cause() or "another base, or another class of model."
        raise MismatchError(
            f"The adapter does not fit {subject}, which has no {listed(absent)}. Nothing was written.\n"
            f"Likely cause: {cause}"
        )
    tensors: dict[str, Tensor] = dict(names.tensors)
    homes = {live: stored or live for live, stored in names.homes.items()}
    pairs = {homes[alias]: homes[source] for alias, source in names.ties.items() if alias in homes and source in homes}
    pairs = {alias: source for alias, source in pairs.items() if alias in tensors or source in tensors}
    for alias, source in pairs.items():
        tensors.setdefault(alias, tensors.setdefault(source, tensors.get(alias) or tensors[source]))
    reshaped = False
    for name, tensor in _replacements(adapter, names.ties).items():
        reshaped |= homes[name] not in tensors or tensors[homes[name]].shape != tensor.shape
        tensors[homes[name]] = tensor
    paths = _module_paths(adapter, homes)
    for update in adapter.updates:
        changes = {"weight": _merged_weight} if update.factors.keys() - {"bias"} else {}
        for part, work in (changes | ({"bias": _merged_bias} if "bias" in update.factors else {})).items():
            name = f"{paths[update.module]}.{part}"
            stored = tensors.get(homes.get(name, name))
            if not isinstance(stored, StoredTensor) or not is_castable(stored.dtype):
                raise MismatchError(f"The adapter changes {name}, for which {subject} has no tensor of floats.")
            tensors[homes[name]] = Computed(stored.dtype, stored.shape, partial(work, update, stored))
    if parted := [alias for alias, source in pairs.items() if not same_values(tensors[alias], tensors[source])]:
        log.info(f"The adapter parts {listed(parted)} from what it was tied to, so the export holds both.")
        config = config and untied(config)
    else:
        tensors = {name: tensor for name, tensor in tensors.items() if name not in pairs}
    return Merged(tensors, config, reshaped)


def _merged_weight(update: Update, stored: StoredTensor) -> Array:
    """The weight goes in as it is stored, so that there is only one copy of it in float32."""
    if not update.transposed:
        return update.merged(stored.read())
    upright = dataclasses.replace(update, transposed=False)
    factors = {name: tensor for name, tensor in update.factors.items() if name != "bias"}
    if factors.keys() != {"up", "down"} or any(len(tensor.shape) != 2 for tensor in (*factors.values(), stored)):
        return upright.merged(stored.read().T).T
    # Turning the two factors is many times faster than turning the weight there and back.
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
    """A tensor that was trained in place changed under all its names. One that PEFT copied first did not."""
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
    """Each module's path, by the name that the adapter has for it. A name that fits two modules fits none."""
    paths: dict[str, list[str]] = {}
    for path in dict.fromkeys(name.rpartition(".")[0] for name in live):
        paths.setdefault(path.replace(".", "_") if adapter.underscored else path, []).append(path)
    return {name: fitting[0] for name, fitting in paths.items() if len(fitting) == 1}


def _absent(adapter: Adapter, names: _BaseNames) -> list[str]:
    paths = _module_paths(adapter, names.homes)
    modules = [update.module for update in adapter.updates if update.module not in paths]
    return modules + [name for name in adapter.replacements if name not in names.homes]


def _declared_names(base: Mapping[str, StoredTensor], config: Config) -> _BaseNames:
    declared = declared_by(config)
    homes: dict[str, str | None] = {}
    if prefix := declared.prefix and f"{declared.prefix}.":
        homes = {name.removeprefix(prefix) if name.startswith(prefix) else prefix + name: name for name in base}
    homes |= {name: name for name in base}
    ties = tied_by(config, declared, base)
    homes |= {name: None for pair in ties.items() if homes.keys() & pair for name in pair if name not in homes}
    return _BaseNames(dict(base), homes, ties)


def _library_names(adapter: Adapter, base: Mapping[str, StoredTensor], config: Config) -> _BaseNames | None:
    if (skeleton := skeleton_of(config)) is None:
        return None
    routes = skeleton.routes(base)
    homes: dict[str, str | None] = dict.fromkeys(skeleton.shapes) | {
        live: name for name, live in routes.renamed.items()
    }
    tensors = dict(base)
    # What the base stores fused or split ships as it is, unless the adapter touches some of it.
    adapted = _module_paths(adapter, routes.converted).keys() & {update.module for update in adapter.updates}
    if adapted or adapter.replacements.keys() & routes.converted:
        tensors = {name: base[name] for name in base.keys() - routes.parts} | routes.converted
        tensors = dict(sorted(tensors.items()))
    return _BaseNames(tensors, homes, skeleton.ties)

"""Merges an adapter into the tensors of its base. Only those that it changes are computed; the rest are streamed."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from restpoint._adapters.experts import Change, expert_changes
from restpoint._adapters.parts import TOKEN_ROWS, Adapter
from restpoint._adapters.updates import Update
from restpoint._errors import MismatchError
from restpoint._format.computed import AnyTensor, ComputedTensor, is_castable, same_values
from restpoint._format.dtypes import Array
from restpoint._format.tensors import StoredTensor
from restpoint._hf.outline import ModelOutline, embeddings_in, outlines_of
from restpoint._hf.skeleton import Config, untied
from restpoint._log import listed, log

_TEXT_MODEL = "text_model."
"""Transformers 5 dropped this prefix from CLIP's text encoder. Adapters and bases come with it and without."""


class MergeTarget(NamedTuple):
    """A base's tensors, and what an adapter does to them. All keys are those of `tensors`, or are new to it."""

    tensors: dict[str, StoredTensor]
    ties: dict[str, str]
    replacements: dict[str, StoredTensor]
    changes: list[tuple[str, Change]]
    """To be applied after the replacements, in this order. Tied keys that change alike share one function."""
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
    changed = {_underscored(name.replace(TOKEN_ROWS, ".weight")) for name in adapter.replacements}
    changed |= {_underscored(f"{update.module}.{part}") for update in adapter.updates for part in ("weight", "bias")}
    needs_ties = any(_underscored(name) in changed for name in embeddings_in(base, config or {}))
    needs_ties |= _resizes(adapter, base)
    for outline in outlines_of(config or {}, base, needs_ties=needs_ties):
        if not (target := _target_in(outline, adapter, base)).absent:
            break
    return target


def merge(target: MergeTarget, config: Config | None, subject: str) -> MergedModel:
    """Describe the merged model. Its changed tensors are computed later. `subject` names the base in errors."""
    stored = dict(target.tensors)
    pairs = {alias: source for alias, source in target.ties.items() if alias in stored or source in stored}
    for alias, source in pairs.items():
        stored.setdefault(alias, stored.setdefault(source, stored.get(alias) or stored[source]))
    reshaped = any(key not in stored or stored[key].shape != new.shape for key, new in target.replacements.items())
    stored |= target.replacements
    chains: dict[str, tuple[Change, ...]] = {}
    for key, change in target.changes:
        if key not in stored or not is_castable(stored[key].dtype):
            raise MismatchError(f"The adapter changes {key}, for which {subject} has no tensor of floats.")
        chains[key] = (*chains.get(key, ()), change)
    tensors: dict[str, AnyTensor] = dict(stored)
    for key, chain in chains.items():
        tensors[key] = ComputedTensor(stored[key].dtype, stored[key].shape, partial(_changed, stored[key], chain))
    diverged = [
        alias
        for alias, source in pairs.items()
        if chains.get(alias) != chains.get(source) or not same_values(stored[alias], stored[source])
    ]
    if diverged:
        log.info(f"The adapter unties {listed(diverged)} from the tensor that it was tied to, so both are exported.")
        config = config and untied(config)
    else:
        tensors = {name: tensor for name, tensor in tensors.items() if name not in pairs}
    return MergedModel(tensors, config, reshaped)


def _resizes(adapter: Adapter, base: Mapping[str, StoredTensor]) -> bool:
    return any(name in base and base[name].shape != tensor.shape for name, tensor in adapter.replacements.items())


def _target_in(outline: ModelOutline, adapter: Adapter, base: Mapping[str, StoredTensor]) -> MergeTarget:
    routes = outline.routes(base)
    stored = {live: name for name, live in routes.renamed.items()}
    # An adapter may have been trained on the bare model of a base with a head, or the other way round.
    homes = {
        live.removeprefix(prefix) if live.startswith(prefix) else prefix + live: name
        for prefix in (_TEXT_MODEL, outline.prefix)
        for live, name in stored.items()
    }
    homes |= {live: stored.get(live, live) for live in outline.shapes}
    tensors = dict(base)
    experts = expert_changes(adapter, homes, base)
    # What the base stores fused or split ships as it is, unless the adapter changes some of it.
    adapted = _module_paths(adapter, routes.converted).keys() & {*experts.unplaced, *(u.module for u in experts.others)}
    if adapted or adapter.replacements.keys() & routes.converted:
        tensors = {name: base[name] for name in base.keys() - routes.parts} | routes.converted
        tensors = dict(sorted(tensors.items()))
        experts = expert_changes(adapter, homes, tensors)
    paths = _module_paths(adapter, homes)
    rows = {name: t for name, t in adapter.replacements.items() if name.endswith(TOKEN_ROWS)}
    whole = _replacements(adapter, outline.ties)
    changes = [
        *_token_changes(adapter, rows, outline.ties),
        *(c for u in experts.others if u.module in paths for c in _module_changes(u, paths[u.module], homes)),
    ]
    absent = [update.module for update in experts.others if update.module not in paths] + experts.unplaced
    absent += [name for name in (*whole, *(name for name, _ in changes)) if name not in homes]
    return MergeTarget(
        tensors,
        {homes[alias]: homes[source] for alias, source in outline.ties.items() if alias in homes and source in homes},
        {homes[name]: tensor for name, tensor in whole.items() if name in homes},
        [(homes[name], change) for name, change in changes if name in homes] + experts.changes,
        absent,
    )


def _module_changes(update: Update, path: str, live: Collection[str]) -> Iterator[tuple[str, Change]]:
    """Yield the live name of each tensor that an update changes, with its change."""
    if update.changes_weight:
        is_attention = f"{path}.weight" not in live and f"{path}.in_proj_weight" in live  # nn.MultiheadAttention
        yield f"{path}.{'in_proj_weight' if is_attention else 'weight'}", partial(_merged_weight, update)
    if "bias" in update.factors:
        yield f"{path}.bias", partial(_merged_bias, update)


def _token_changes(
    adapter: Adapter, rows: Mapping[str, StoredTensor], ties: Mapping[str, str]
) -> Iterator[tuple[str, Change]]:
    """Yield the changes of PEFT's trainable tokens. A layer that is tied to an embedding shares its rows."""
    own = {name.replace(TOKEN_ROWS, ".weight"): name.removesuffix(TOKEN_ROWS) for name in rows}
    for alias, source in ties.items():  # With resized embeddings, PEFT writes the shared rows under both names.
        if {alias, source} <= own.keys() and same_values(*(rows[own[name] + TOKEN_ROWS] for name in (alias, source))):
            del own[alias]
    for weight, module in own.items():
        change = partial(_with_rows, module, adapter.token_indices(module), rows[module + TOKEN_ROWS])
        for name in (weight, *(alias for alias, source in ties.items() if source == weight and alias not in own)):
            yield name, change


def _changed(stored: StoredTensor, chain: Sequence[Change]) -> Array:
    values = stored.read()
    for change in chain:
        values = change(values)
    return values


def _with_rows(module: str, indices: Sequence[int], rows: StoredTensor, weight: Array) -> Array:
    if rows.shape != (len(indices), *weight.shape[1:]) or not all(0 <= index < len(weight) for index in indices):
        raise MismatchError(
            f"The adapter has trainable tokens of {list(rows.shape)} for the rows {listed(indices)} of {module}, which "
            f"do not fit a weight of {list(weight.shape)}. If tokens were added, it must hold the resized embeddings."
        )
    values = rows.read()
    result = weight if values.dtype == weight.dtype else weight.astype(np.float32, copy=False)
    result[list(indices)] = values
    return result


def _merged_weight(update: Update, stored: Array) -> Array:
    """Add an update to a weight, with only one float32 copy of the weight in memory."""
    if not update.transposed:
        return update.merged(stored)
    upright = dataclasses.replace(update, transposed=False)
    factors = {name: tensor for name, tensor in update.factors.items() if name != "bias"}
    if factors.keys() != {"up", "down"} or {stored.ndim, *(len(t.shape) for t in factors.values())} != {2}:
        return upright.merged(stored.T).T
    # Transposing the two factors is many times faster than transposing the weight there and back.
    up, down = (factors[name].shape for name in ("up", "down"))
    if (down[1], up[0]) != stored.shape:
        raise MismatchError(f"The adapter of {update.module} makes {[down[1], up[0]]}, not {list(stored.shape)}.")
    weight, values, done = stored.astype(np.float32, copy=False), update.read(), 0
    for block in update.blocks({"up": values["down"].T, "down": values["up"].T * np.float32(update.multiplier)}):
        weight[done : done + len(block)] += block
        done += len(block)
    return weight


def _merged_bias(update: Update, stored: Array) -> Array:
    change = update.bias_change()
    if change is None or change.shape != stored.shape:
        raise MismatchError(f"The adapter's bias for {update.module} does not fit one of {list(stored.shape)}.")
    change += stored.astype(change.dtype)
    return change


def _replacements(adapter: Adapter, ties: Mapping[str, str]) -> dict[str, StoredTensor]:
    """Return the tensors that replace the base's, under every name that they apply to.

    A tensor that was trained in place changed under all its tied names. One that PEFT copied first did not.
    """
    settings = adapter.config or {}
    copied = () if settings.get("modules_to_tie") else settings.get("modules_to_save") or ()
    result = {name: tensor for name, tensor in adapter.replacements.items() if not name.endswith(TOKEN_ROWS)}
    for name, tensor in result.items():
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

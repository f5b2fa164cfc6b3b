"""Merges the LoRAs that PEFT's `target_parameters` puts on bare parameters, above all on fused experts.

PEFT's file does not say which of a module's parameters each one adapts, or which way round. The shapes usually do.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from restpoint._adapters.parts import Adapter, module_path
from restpoint._adapters.updates import Update, expert_factors
from restpoint._format.dtypes import Array
from restpoint._format.tensors import Shape, StoredTensor

Change = Callable[[Array], Array]
"""Takes a tensor's values, which it may overwrite, and returns the merged ones."""

SPLIT_NAMES = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
)
"""The matrices of each expert that Transformers fuses into a parameter as it loads them, in the order of its rows."""


class ExpertParameter(NamedTuple):
    """A parameter of the live model, and where the base stores it."""

    name: str
    """Its name within its module."""
    shape: Shape
    keys: list[list[str]]
    """The keys of each expert's matrices. If it is stored whole, there is one list with one key."""
    is_split: bool = False


class ExpertChanges(NamedTuple):
    """An adapter's updates, sorted by whether they adapt a bare parameter."""

    changes: list[tuple[str, Change]]
    """What those that do change, by the key of the stored tensor."""
    unplaced: list[str]
    """The modules whose updates the shapes do not pair with one parameter each."""
    others: list[Update]


class _FactorCache:
    """Keeps the factors of the last few updates, since each expert's matrices are merged apart."""

    def __init__(self) -> None:
        self._updates: list[Update] = []
        self._read = lru_cache(maxsize=4)(lambda number: self._updates[number].read())

    def reader(self, update: Update) -> Callable[[], Mapping[str, Array]]:
        """Return a function that gives the values of an update's factors."""
        self._updates.append(update)
        return partial(self._read, len(self._updates) - 1)


def expert_changes(adapter: Adapter, homes: Mapping[str, str], base: Mapping[str, StoredTensor]) -> ExpertChanges:
    """Work out what `target_parameters` does to a base's tensors. `homes` has the key of each live name."""
    shapes = {key: tensor.shape for key, tensor in base.items()}
    shapes |= {homes[name]: tensor.shape for name, tensor in adapter.replacements.items() if name in homes}
    modules: dict[str, list[Update]] = {}
    for update in adapter.updates:
        modules.setdefault(module_path(update.module), []).append(update)
    found, cache = ExpertChanges([], [], []), _FactorCache()
    for path, updates in modules.items():
        stored = (_stored_parameter(path, name, homes, shapes) for name in adapter.targeted_parameters(updates[0]))
        if not (parameters := [parameter for parameter in stored if parameter]):
            found.others.extend(updates)
        elif (changes := _parameter_changes(adapter, updates, parameters, cache)) is None:
            found.unplaced.append(path)
        else:
            found.changes.extend(changes)
    return found


def _stored_parameter(
    path: str, name: str, homes: Mapping[str, str], shapes: Mapping[str, Shape]
) -> ExpertParameter | None:
    """Find a module's parameter among stored tensors of these shapes: whole, or as the matrices that it is fused of."""
    if (key := homes.get(f"{path}.{name}", "")) in shapes:
        return ExpertParameter(name, shapes[key], [[key]])
    for folder in (path, path.replace(".mlp.", ".block_sparse_moe.")):
        for parts in (names[name] for names in SPLIT_NAMES if name in names):
            keys: list[list[str]] = []
            while all(f"{folder}.{len(keys)}.{part}.weight" in shapes for part in parts):
                keys.append([f"{folder}.{len(keys)}.{part}.weight" for part in parts])
            if len(found := {shapes[key] for own in keys for key in own}) == 1 and len(shape := found.pop()) == 2:
                return ExpertParameter(name, (len(keys), len(parts) * shape[0], shape[1]), keys, is_split=True)
    return None


def _parameter_changes(
    adapter: Adapter, updates: Sequence[Update], parameters: Sequence[ExpertParameter], cache: _FactorCache
) -> list[tuple[str, Change]] | None:
    """Pair one module's updates with its parameters, and return each stored tensor's change.

    Returns None unless the shapes allow exactly one pairing.
    """
    pairs = []
    for update in updates:
        fitting = [(parameter, turns) for parameter in parameters if (turns := _orientations(update, parameter))]
        if len(fitting) != 1:
            return None
        pairs.append((update, *fitting[0]))
    if len({parameter.name for _, parameter, _ in pairs}) < len(pairs):
        return None
    # A square matrix fits both ways round. It lies as the other stacks of its module do.
    shown = {turn for _, parameter, turns in pairs if len(turns) == 1 and len(parameter.shape) == 3 for turn in turns}
    changes: list[tuple[str, Change]] = []
    for update, parameter, turns in pairs:
        if len(turns) > 1 and len(turns := shown) != 1:
            return None
        bound = adapter.on_parameter(update, parameter.name, parameter.shape[0] if len(parameter.shape) == 3 else 1)
        if parameter.is_split:
            read = cache.reader(bound)
            for expert, keys in enumerate(parameter.keys):
                changes += [(key, partial(_merged_matrix, bound, read, expert, n)) for n, key in enumerate(keys)]
        else:
            changes.append((parameter.keys[0][0], partial(_merged_stack, bound, True in turns)))
    return changes


def _orientations(update: Update, parameter: ExpertParameter) -> set[bool]:
    """Return the ways in which an update fits a parameter: True if it must be transposed, and False if not."""
    shapes = {name: tensor.shape for name, tensor in update.factors.items()}
    if shapes.keys() != {"up", "down"} or any(len(shape) != 2 for shape in shapes.values()):
        return set()
    (outputs, rank), (same_rank, inputs) = shapes["up"], shapes["down"]
    is_stack = len(parameter.shape) == 3
    if rank != same_rank or len(parameter.shape) not in (2, 3) or (is_stack and rank % parameter.shape[0]):
        return set()
    ways = {False: (outputs, inputs)} | ({True: (inputs, outputs)} if is_stack and not parameter.is_split else {})
    return {turned for turned, shape in ways.items() if shape == parameter.shape[-2:]}


def _merged_matrix(
    update: Update, read: Callable[[], Mapping[str, Array]], expert: int, place: int, weight: Array
) -> Array:
    up, down = expert_factors(read(), expert, update.experts)
    result = weight.astype(np.float32, copy=False)
    result += (up[place * len(weight) : (place + 1) * len(weight)] * np.float32(update.scale)) @ down
    return result


def _merged_stack(update: Update, transposed: bool, weight: Array) -> Array:
    result, factors = weight.astype(np.float32, copy=False), update.read()
    for expert, matrix in enumerate(result if result.ndim == 3 else [result]):
        up, down = expert_factors(factors, expert, update.experts)
        up = up * np.float32(update.scale)
        matrix += down.T @ up.T if transposed else up @ down
    return result

"""Maps the tensor names in files from the Hub or the Trainer to those of the live Transformers model.

Transformers renames, fuses and splits many models' tensors as it loads them. Its own rules are applied here.
"""

import copy
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from restpoint._errors import CheckpointError, MismatchError
from restpoint._format.blobs import MemorySource
from restpoint._format.computed import AnyTensor
from restpoint._format.tensors import Region, StoredChunk, StoredTensor
from restpoint._hf.versions import has_conversion_rules, may_be_asked, names_loaded_by_4
from restpoint._log import listed
from restpoint._torch.tensors import FORMAT_DTYPES, TORCH_DTYPES, read_tensor
from restpoint._torch.wrappers import bare_name

# Buffers that old releases saved. Transformers ignores them in every model that computes its own.
_RECOMPUTED = ("rotary_emb.inv_freq", "position_ids")


class Route(NamedTuple):
    """Where a tensor goes, with the rule that converts it on the way, and the pattern of that rule which it fits."""

    name: str
    converter: Any = None
    pattern: str | None = None


def live_names(model: Any, stored_names: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """Map each stored name to its live name, and to whether its values are converted on the way. Reads no values.

    Names that Transformers ignores are left out. One that has no place in the model stays as it is.
    """
    return {stored: (route.name, route.converter is not None) for stored, route in _routes(model, stored_names).items()}


def live_tensors(model: Any, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Put stored tensors under the live model's names. Converted ones are computed when read, a few at a time."""
    tensors: dict[str, StoredTensor] = {}
    groups: dict[str, dict[str, Route]] = {}
    for name, route in _routes(model, stored).items():
        if route.converter is not None:
            groups.setdefault(route.name, {})[name] = route
        elif route.name in tensors or (route.name != name and route.name in stored):
            tensors[name] = stored[name]  # Two names for one place: the second shows as surplus.
        else:
            tensors[route.name] = stored[name]
    lock = threading.Lock()

    @lru_cache(maxsize=2)
    def converted(target: str) -> dict[str, torch.Tensor]:
        results = convert(model, target, groups[target], lambda name: read_tensor(stored[name]))
        return {name: tensor.contiguous() for name, tensor in results.items()}

    def values(target: str, name: str) -> memoryview:
        with lock:
            return converted(target)[name].reshape(-1).view(torch.uint8).numpy().data

    for target, routes in groups.items():
        for name, meta in convert(model, target, routes, lambda name: meta_tensor(stored[name])).items():
            blob = MemorySource(partial(values, target, name), meta.nbytes).blob(name)
            shape = tuple(meta.shape)
            tensors[name] = StoredTensor(FORMAT_DTYPES[meta.dtype], shape, [StoredChunk(Region.whole(shape), blob, 0)])
    return tensors


def places_of(model: Any, stored: Mapping[str, StoredTensor]) -> dict[str, tuple[str, ...]]:
    """Name the live tensors that each stored one goes into. Those that are converted together have the same ones."""
    places: dict[str, tuple[str, ...]] = {}
    groups: dict[str, dict[str, Route]] = {}
    for name, route in _routes(model, stored).items():
        if route.converter is None:
            places[name] = (route.name,)
        else:
            groups.setdefault(route.name, {})[name] = route
    for target, routes in groups.items():
        places |= dict.fromkeys(routes, tuple(convert(model, target, routes, lambda name: meta_tensor(stored[name]))))
    return places


def _routes(model: Any, stored_names: Iterable[str]) -> dict[str, Route]:
    live = {bare_name(model, name): True for name in model.state_dict()}
    names = list(stored_names)
    if all(name in live for name in names):
        return {name: Route(name) for name in names}
    if not may_be_asked():
        return {name: Route(name) for name in names if name in live or not _is_ignored(model, name)}
    if not has_conversion_rules():
        loaded = names_loaded_by_4(model, names, live)
        return {
            stored: Route(name if name in live else stored)
            for stored, name in loaded.items()
            if name in live or stored in live or not _is_ignored(model, name)
        }
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    routes = {}
    for stored in sorted(names, key=loading.dot_natural_key):  # Experts are stacked in this order.
        name, pattern = loading.rename_source_key(stored, renamings, converters, model.base_model_prefix, live)
        if name in live:
            routes[stored] = Route(name, by_pattern[pattern] if pattern else None, pattern)
        elif stored in live or not _is_ignored(model, name):
            routes[stored] = Route(stored)
    return routes


def _is_ignored(model: Any, name: str) -> bool:
    if any(re.search(pattern, name) for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()):
        return True
    ending = next((ending for ending in _RECOMPUTED if name.endswith(ending)), None)
    return ending is not None and any(buffer.endswith(ending) for buffer, _ in model.named_buffers())


def convert(
    model: Any, target: str, routes: Mapping[str, Route], read: Callable[[str], torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Run the conversion that these tensors share, and return its results by name."""
    converter = copy.deepcopy(next(iter(routes.values())).converter)
    for name, route in routes.items():
        converter.add_tensor(target, name, route.pattern, partial(read, name))
    try:
        results = converter.convert(target, model=model, config=model.config)
    except CheckpointError:
        raise
    except Exception as error:
        raise MismatchError(
            f"Transformers could not make {target} of {listed(routes)}: {type(error).__name__}: {error}"
        ) from error
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def meta_tensor(stored: AnyTensor) -> torch.Tensor:
    """Make a tensor of the same dtype and shape, without values."""
    return torch.empty(stored.shape, dtype=TORCH_DTYPES[stored.dtype], device="meta")

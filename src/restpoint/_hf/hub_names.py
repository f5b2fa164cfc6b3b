"""Maps a live Transformers model's tensors to the names and shapes that `save_pretrained` writes.

It is the way back from `names`, by the same rules of Transformers' own.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from restpoint._errors import CheckpointError
from restpoint._format.computed import AnyTensor, ComputedTensor
from restpoint._format.dtypes import Array
from restpoint._format.tensors import Region, StoredTensor
from restpoint._hf.names import Route, convert, meta_tensor
from restpoint._hf.versions import converts_before_renaming, has_conversion_rules, name_saved_by_4
from restpoint._torch.tensors import TORCH_DTYPES, as_bits, from_bits


class HubTensor(NamedTuple):
    """A tensor as `save_pretrained` writes it."""

    name: str
    tensor: AnyTensor
    origin: str
    """The live name of the tensor that it is made from, or of the first of them."""


class SavingRules:
    """The renamings and conversions that `save_pretrained` applies to a model.

    Transformers undoes the rules that it used to load a model, so those that apply to the names in `loaded_from`.
    Where none does, they are the architecture's usual ones.
    """

    def __init__(self, model: Any, loaded_from: Iterable[str] = ()) -> None:
        self._model = model
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        if not has_conversion_rules():
            return
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(model)
        self._take(rules)
        for name in sorted(loaded_from, key=loading.dot_natural_key):
            loading.rename_source_key(name, self._renamings, self._converters)
        # A legacy name, or a prefix that the loader would remove, is put back only if it is known to have been there.
        current = get_model_conversion_mapping(model, add_legacy=False)
        usual = [rule for rule in current if not isinstance(rule, getattr(loading, "PrefixChange", ()))]
        self._undone = [rule for rule in rules if getattr(rule, "_was_used", False)] or usual
        in_order = reversed(self._undone) if converts_before_renaming() else self._undone
        self._take([rule.reverse_transform() for rule in in_order])

    def changes(self, live_names: Iterable[str]) -> bool:
        """Tell whether any of these tensors is saved under another name, or converted."""
        return any(route != Route(name) for name, route in self._routes(live_names).items())

    def apply(self, tensors: Mapping[str, AnyTensor]) -> list[HubTensor]:
        """Describe live tensors as they are saved. No value is read until a result is computed."""
        saved: list[HubTensor] = []
        groups: dict[str, dict[str, Route]] = {}
        for name, route in self._routes(tensors).items():
            if route.converter is None:
                saved.append(HubTensor(route.name, tensors[name], name))
            else:
                groups.setdefault(route.name, {})[name] = route

        # Results that come from two groups are written by turns, as an expert's three matrices are.
        @lru_cache(maxsize=2)
        def converted(target: str) -> dict[str, torch.Tensor]:
            return convert(self._model, target, groups[target], lambda name: _values(tensors[name]))

        for target, routes in groups.items():
            metas = {name: meta_tensor(tensors[name]) for name in routes}
            with _ViewsOnly():
                results = convert(self._model, target, routes, metas.__getitem__)
            for name, result in results.items():
                viewed = next((n for n, meta in metas.items() if meta is result or meta is result._base), None)
                source = tensors[origin := viewed or next(iter(routes))]
                compute: Callable[[], Array] = partial(_result, converted, target, name, source)
                if viewed and isinstance(source, StoredTensor) and source.shape and result.numel():
                    compute = partial(_read_view, source, result)
                tensor = ComputedTensor(source.dtype, tuple(result.shape), compute)
                saved.append(HubTensor(self._renamed(name) if converts_before_renaming() else name, tensor, origin))
        if has_conversion_rules() and not converts_before_renaming():
            self._require_same_as_library(tensors, saved)
        return saved

    def _require_same_as_library(self, tensors: Mapping[str, AnyTensor], saved: list[HubTensor]) -> None:
        """Compare with Transformers' own result, since its early 5.x releases differ in the order of their rules."""
        from transformers.core_model_loading import revert_weight_conversion

        with patch.object(self._model, "_weight_conversions", self._undone, create=True):
            theirs = revert_weight_conversion(self._model, {name: meta_tensor(t) for name, t in tensors.items()})
        if {name: tuple(t.shape) for name, t in theirs.items()} != {one.name: one.tensor.shape for one in saved}:
            raise CheckpointError(
                f"restpoint cannot tell how this version of Transformers saves a {type(self._model).__name__}. "
                "Nothing was written. Export it with a newer Transformers."
            )

    def _take(self, rules: list[Any]) -> None:
        from transformers import core_model_loading as loading

        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

    def _routes(self, names: Iterable[str]) -> dict[str, Route]:
        """Route each live name. A converted tensor may get its other renamings after the conversion."""
        if not has_conversion_rules():
            return {name: Route(name_saved_by_4(self._model, name)) for name in names}
        from transformers import core_model_loading as loading

        by_pattern = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}
        routes, first = {}, [] if converts_before_renaming() else self._renamings
        for name in sorted(names, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(name, first, self._converters)
            routes[name] = Route(target, by_pattern[pattern], pattern) if pattern else Route(self._renamed(name))
        return routes

    def _renamed(self, name: str) -> str:
        for rule in self._renamings:
            name, _ = rule.rename_source_key(name)
        return name


class _ViewsOnly(TorchFunctionMode):
    """Leaves out the copies that make a result contiguous, so that a slice of a tensor shows as a view of it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.contiguous:
            return args[0]
        is_reshape = func is torch.Tensor.view and not isinstance(args[-1], torch.dtype)
        return (torch.Tensor.reshape if is_reshape else func)(*args, **(kwargs or {}))


def _read_view(source: StoredTensor, view: torch.Tensor) -> Array:
    """Read a view of a stored tensor from only the rows that it spans, such as one expert of a layer's many."""
    row, start = math.prod(source.shape[1:]), int(view.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    first = start // row
    rows = source.read(Region((first, *[0] * len(source.shape[1:])), (last // row + 1 - first, *source.shape[1:])))
    strides = [stride * rows.itemsize for stride in view.stride()]
    return np.lib.stride_tricks.as_strided(rows.reshape(-1)[start - first * row :], view.shape, strides)


def _values(tensor: AnyTensor) -> torch.Tensor:
    values = tensor.read() if isinstance(tensor, StoredTensor) else tensor.compute()
    return from_bits(values.astype(tensor.dtype.numpy, copy=False).view(tensor.dtype.bits), tensor.dtype)


def _result(converted: Callable[[str], dict[str, torch.Tensor]], target: str, name: str, like: AnyTensor) -> Array:
    return as_bits(converted(target)[name].to(TORCH_DTYPES[like.dtype])).view(like.dtype.numpy)

"""Names the masters of stage 0, which DeepSpeed saves without names when the model is in 16 bits.

Each parameter's working copy is its master, rounded. So the first values of a master tell whose it is, and the order
of the model decides among parameters that round alike. Where that leaves any doubt, nothing is named.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from restpoint._foreign.flat import StoredRange, from_ranges, is_flat
from restpoint._foreign.formats.deepspeed.zero import by_parameter
from restpoint._format.dtypes import DType
from restpoint._format.tensors import StoredTensor, tiles

_SAMPLE = 256
"""The most values of each tensor that are compared."""


class NamedMasters(NamedTuple):
    """The masters by name, and the inner optimizer's state dict with names in place of its indices."""

    masters: dict[str, StoredTensor]
    optimizer_state: dict[str, Any]


class _Matcher:
    """Tells whether a master rounds to a parameter's working copy."""

    def __init__(self, parameters: Mapping[str, StoredTensor]) -> None:
        self.parameters = parameters
        self._sample = cache(_sample)

    def fits(self, master: StoredTensor, name: str) -> bool:
        working = self.parameters[name]
        dtype = working.dtype
        return master.shape == working.shape and self._sample(master, dtype) == self._sample(working, dtype)


def _sample(tensor: StoredTensor, dtype: DType) -> bytes:
    with np.errstate(over="ignore", invalid="ignore"):
        return tensor.read(next(tiles(tensor.shape, 1, _SAMPLE))).astype(dtype.numpy).tobytes()


def named_masters(saved: Mapping[str, Any], parameters: Mapping[str, StoredTensor]) -> NamedMasters | None:
    """Name the masters in the state of DeepSpeed's 16-bit optimizer, or give None if the values leave a doubt.

    `parameters` has the working copies in the model's order, each under one name.
    """
    matcher, inner = _Matcher(parameters), saved["optimizer_state_dict"]
    is_fused = "fp32_groups_flat" in saved
    found = [
        _in_flat_group(group, matcher) if is_fused else _in_listed_group(group, matcher)
        for group in saved["fp32_groups_flat" if is_fused else "fp32_groups"]
    ]
    groups = [group for group in found if group is not None]
    names = [name for group in groups for name in group]
    if len(groups) < len(found) or len(set(names)) < len(names):
        return None
    state: dict[str, Any] = {}
    if is_fused:
        masters: dict[str, Any] = {}
        for number, (flat, members) in enumerate(zip(saved["fp32_groups_flat"], groups, strict=True)):
            masters |= _cut(flat, members, parameters)
            fields = inner["state"].get(number, {})
            cut = {
                field: _cut(value, members, parameters)
                for field, value in fields.items()
                if field != "step" and is_flat(value) and value.shape == flat.shape
            }
            state |= by_parameter(fields, cut, members)
    else:
        masters = dict(zip(names, (master for group in saved["fp32_groups"] for master in group), strict=True))
        state = {names[index]: fields for index, fields in inner["state"].items()}
    settings = [group | {"params": members} for group, members in zip(inner["param_groups"], groups, strict=True)]
    return NamedMasters(masters, {"state": state, "param_groups": settings})


def _in_listed_group(masters: Sequence[StoredTensor], matcher: _Matcher) -> list[str] | None:
    """Name the masters of a group that has a tensor for each parameter."""
    fitting = [[name for name in matcher.parameters if matcher.fits(master, name)] for master in masters]
    if all(len(names) == 1 for names in fitting):
        return [names[0] for names in fitting]

    def take(name: str, done: int, backwards: bool) -> int:
        return int(name in fitting[-1 - done if backwards else done])

    return _in_the_models_order(list(matcher.parameters), len(masters), take)


def _in_flat_group(flat: StoredTensor, matcher: _Matcher) -> list[str] | None:
    """Name the parameters whose masters lie end to end in one buffer."""

    def take(name: str, done: int, backwards: bool) -> int:
        working = matcher.parameters[name]
        if done + working.count > flat.count:
            return 0
        first = flat.count - done - working.count if backwards else done
        return working.count if matcher.fits(_part(flat, first, working), name) else 0

    return _in_the_models_order(list(matcher.parameters), flat.count, take) if is_flat(flat) else None


def _in_the_models_order(names: list[str], total: int, take: Callable[[str, int, bool], int]) -> list[str] | None:
    """Go through the names from each end, with `take` saying how much of the group a name uses up.

    One pass takes the first name that fits and the other the last, so they agree only if there is no other choice.
    """
    passes = []
    for backwards in (False, True):
        taken, done = [], 0
        for name in reversed(names) if backwards else names:
            if done < total and (used := take(name, done, backwards)):
                taken.append(name)
                done += used
        passes.append(taken if done == total else None)
    first, second = passes
    return first if first is not None and second is not None and first == second[::-1] else None


def _cut(flat: StoredTensor, names: list[str], parameters: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    tensors, first = {}, 0
    for name in names:
        tensors[name] = _part(flat, first, parameters[name])
        first += parameters[name].count
    return tensors


def _part(flat: StoredTensor, first: int, working: StoredTensor) -> StoredTensor:
    return from_ranges(flat, working.shape, partial(list, [StoredRange(flat, first, working.count)]))

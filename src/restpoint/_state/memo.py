"""Reuses the description of an entry whose tensors have changed only in their values since the last save.

Naming and checking each tensor would be most of an overlapped stall. Reading the attributes that the description
depends on is several times quicker, since `map` runs no Python for each tensor.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain, compress
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from restpoint._state.entry import EntryState
from restpoint._state.optimizer_forms import inner_optimizers, without_code
from restpoint._torch.shards import GlobalTensor, LiveTensor
from restpoint._torch.tensors import PLAIN_TYPES
from restpoint._torch.trees import encode_tree

_READS = (attrgetter("dtype"), attrgetter("shape"), Tensor.stride)


class _RecalledTensors(dict[str, LiveTensor]):
    """The live tensors of a reused description, with what `form_of` has already said of them."""

    form: object


def form_of(tensors: Mapping[str, LiveTensor]) -> object:
    """Return all that a save plan depends on in an entry's tensors, as a value to compare."""
    if isinstance(tensors, _RecalledTensors):
        return tensors.form
    return [
        (name, t.dtype, t.shape, t.is_cpu, isinstance(t, GlobalTensor) and t.sharding) for name, t in tensors.items()
    ]


class CaptureMemo:
    """The last description of one entry. It holds none of the tensors, so that their memory can be freed."""

    def __init__(self) -> None:
        self._kept: tuple[object, EntryState, list[str], list[int], object] | None = None

    def recall(self, outline: object, tensors: list[Any]) -> EntryState | None:
        """Return the kept description with these tensors in it, if it was made for the same outline."""
        if self._kept is None or outline is None or self._kept[0] != outline:
            return None
        _, state, names, positions, form = self._kept
        live = _RecalledTensors(zip(names, map(tensors.__getitem__, positions), strict=True))
        live.form = form
        return replace(state, tensors=live, details=dict(state.details), files=dict(state.files))

    def keep(self, outline: object, tensors: list[Any], state: EntryState) -> None:
        """Keep a description that follows from this outline alone. It must have only tensors from the list."""
        self._kept = None
        at = {id(tensor): position for position, tensor in enumerate(tensors)}
        if outline is not None and all(id(tensor) in at for tensor in state.tensors.values()):
            positions = [at[id(tensor)] for tensor in state.tensors.values()]
            bare = replace(state, tensors={}, details=dict(state.details), files=dict(state.files))
            self._kept = outline, bare, list(state.tensors), positions, form_of(state.tensors)


def outline_of(tensors: list[Any], *more: object) -> object:
    """Return `more` and all that there is to know of the tensors but their values, or None unless all are plain."""
    types = list(map(type, tensors))
    if not set(types).issubset(PLAIN_TYPES):
        return None
    try:
        addresses = list(map(Tensor.data_ptr, tensors))
        outline: list[object] = [more, types, addresses, *(list(map(read, tensors)) for read in _READS)]
    except RuntimeError:  # A sparse or nested tensor.
        return None
    # An address tells the device and the ties, unless it is shared, or is the 0 of an empty or a meta tensor.
    if 0 in (distinct := set(addresses)) or len(distinct) < len(addresses):
        shared = {0, *(address for address, count in Counter(addresses).items() if count > 1)}
        first: dict[int, int] = {}
        for tensor in compress(tensors, map(shared.__contains__, addresses)):
            outline.append((first.setdefault(id(tensor), len(first)), tensor.device, tensor.is_conj(), tensor.is_neg()))
    return outline


def outline_of_optimizer(optimizer: Optimizer, name_of: Callable[[Tensor], object]) -> tuple[object, list[Any]]:
    """Return the outline of an optimizer and the values of its state. It has none if any code shapes its state dict."""
    hooks = ("state_dict", "_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")
    if type(optimizer).state_dict is not Optimizer.state_dict or any(map(vars(optimizer).get, hooks)):
        return None, []
    groups = [group["params"] for group in optimizer.param_groups]
    parameters, states = list(chain.from_iterable(groups)), list(optimizer.state.values())
    held, with_state = list(map(id, parameters)), list(map(id, optimizer.state))
    is_usual = set(map(type, states)) <= {dict} and set(map(type, parameters)).issubset(PLAIN_TYPES)
    if not is_usual or not set(held).issuperset(with_state) or inner_optimizers(optimizer):
        return None, []
    try:
        of_parameters = [list(map(read, parameters)) for read in (name_of, Tensor.stride, attrgetter("requires_grad"))]
    except RuntimeError:  # A sparse or nested parameter.
        return None, []
    tensors = list(chain.from_iterable(map(dict.values, states)))
    fields = list(map(tuple, states))
    return outline_of(tensors, list(map(len, groups)), held, of_parameters, with_state, fields), tensors


def with_current_settings(tree: Any, optimizer: Optimizer) -> Any:
    """Return an optimizer's encoded tree with the settings that its groups have now, or None unless all are plain."""
    try:
        now, tensors = encode_tree(
            [without_code(group, "params", "param_names") for group in optimizer.param_groups], ""
        )
    except TypeError:  # The whole capture says where.
        return None
    before = tree.get("param_groups")
    if tensors or not (type(now) is type(before) is list) or any("$" in group for group in (*now, *before)):
        return None
    return tree | {"param_groups": [new | {"params": old["params"]} for new, old in zip(now, before, strict=True)]}

"""Turns an optimizer's state dict, whatever its shape, into the tree that a checkpoint holds."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from restpoint._trees import KeyPath, leaves, tree_map, value_at

WHOLE = "restpoint.state_dict"
"""The key of a state dict that has not torch's shape, and so is kept as it is."""
INNER = "restpoint.inner"
"""The key of the state of optimizers that this one holds, and leaves out of its state dict."""
MASTERS = "restpoint.masters"
"""The key of the copies that an optimizer trains in place of the model's parameters."""
_PARAMETER = "restpoint.parameter"
_CODE = (Optimizer, type, partial, FunctionType, BuiltinFunctionType, MethodType)


def by_name(optimizer: Optimizer, name_of: Callable[[torch.Tensor], str]) -> dict[str, Any]:
    """Return an optimizer's state with names in place of its parameters' indices. The tensors are the live ones."""
    packed, live_groups = optimizer.state_dict(), optimizer.param_groups
    labels = [[name_of(parameter) for parameter in group["params"]] for group in live_groups]
    if has_torch_shape(packed, optimizer):
        pairs = list(zip(packed["param_groups"], labels, strict=True))
        names = {key: label for group, its in pairs for key, label in zip(group["params"], its, strict=True)}
        tree = without_code(packed) | {
            "state": {names.get(key, key): item for key, item in packed["state"].items()},
            "param_groups": [without_code(group, "param_names") | {"params": its} for group, its in pairs],
        }
    else:
        groups = [_numbers_of(group) | {"params": its} for group, its in zip(live_groups, labels, strict=True)]
        tree = {"state": {}, "param_groups": groups, WHOLE: packed}
    for key in tree.keys() - {"state", "param_groups"}:
        tree[key] = _without_live_objects(tree[key], optimizer, name_of)
    if inner := dict(_left_out(optimizer, tree, name_of)):
        tree[INNER] = inner
    return tree


def has_torch_shape(packed: Any, optimizer: Optimizer) -> bool:
    """Tell whether a state dict has `state` and `param_groups`, and lists this optimizer's parameters in those."""
    if not isinstance(packed, Mapping) or not isinstance(packed.get("state"), Mapping):
        return False
    groups = packed.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, Mapping) and "params" in group for group in groups):
        return False
    return [len(group["params"]) for group in groups] == [len(group["params"]) for group in optimizer.param_groups]


def is_code(value: object) -> bool:
    """Tell whether a value is a function, a class or an optimizer. The script makes those again at each start."""
    return isinstance(value, _CODE)


def without_code(items: Mapping[Any, Any], *others: str) -> dict[Any, Any]:
    return {key: item for key, item in items.items() if key not in others and not is_code(item)}


def code_in(items: Any) -> dict[Any, Any]:
    return {key: item for key, item in items.items() if is_code(item)} if isinstance(items, Mapping) else {}


def with_live_objects(tree: Any, live: Any, parameters: Mapping[str, torch.Tensor]) -> Any:
    """Put the code of a live state dict into a saved one, and the parameters where they were the keys of a dict."""

    def rekeyed(built: Any, path: KeyPath) -> Any:
        for key in list(built) if isinstance(built, dict) else ():
            if isinstance(key, tuple) and len(key) == 2 and isinstance(key[0], str) and key[0] == _PARAMETER:
                built[parameters[key[1]]] = built.pop(key)
        if isinstance(built, dict):
            for key, code in code_in(value_at(live, path)).items():
                built.setdefault(key, code)
        return built

    return tree_map(lambda leaf, _: leaf, tree, container=rekeyed)


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Find the optimizers that one holds for its own parameters, as SAM and Lookahead do, by where it keeps them."""
    found: dict[str, Optimizer] = {}
    waiting = [("", optimizer)]
    for prefix, outer in waiting:
        for place, inner in _optimizers_in(outer):
            if all(inner is not seen for _, seen in waiting):
                waiting.append((f"{prefix}{place}.", inner))
                found[prefix + place] = inner
    own = {id(parameter) for parameter in parameters_of(optimizer)} if found else set()
    return {place: inner for place, inner in found.items() if own.issuperset(map(id, parameters_of(inner)))}


def inner_state(inner: Optimizer, name_of: Callable[[torch.Tensor], str]) -> dict[str, Any]:
    """Return the state and the numeric settings of an optimizer that another holds."""
    items = getattr(inner, "state", {}).items()
    return {
        "state": {name_of(key): item for key, item in items if isinstance(key, torch.Tensor)},
        "param_groups": [_numbers_of(group) for group in inner.param_groups],
    }


def libraries_of(optimizer: Optimizer) -> set[str]:
    """Name the packages that define an optimizer and those that it holds. Their helper objects may be in its state."""
    kinds = (kind for held in (optimizer, *inner_optimizers(optimizer).values()) for kind in type(held).__mro__)
    return {kind.__module__.partition(".")[0] for kind in kinds} - {"torch", "builtins", "abc", "typing"}


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def tensors_beside(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """Yield the tensors that a wrapper keeps in its own lists and dicts, and does not optimize."""
    own = {id(parameter) for parameter in parameters_of(optimizer)}
    for value in vars(optimizer).values() if inner_optimizers(optimizer) else ():
        for item in value if isinstance(value, list | tuple | dict) else ():
            if isinstance(item, torch.Tensor) and id(item) not in own:
                yield item


def _optimizers_in(outer: Optimizer) -> Iterator[tuple[str, Optimizer]]:
    places = {name: value for name, value in vars(outer).items() if name not in ("state", "param_groups")}
    for number, group in enumerate(outer.param_groups):
        places |= {f"param_groups.{number}.{key}": value for key, value in group.items() if key != "params"}
    for name, value in places.items():
        if isinstance(value, Optimizer) and hasattr(value, "param_groups"):
            yield name, value
        elif isinstance(value, list | tuple | dict):
            for index, item in enumerate(value.values() if isinstance(value, dict) else value):
                if isinstance(item, Optimizer) and hasattr(item, "param_groups"):
                    yield f"{name}.{index}", item


def _left_out(
    optimizer: Optimizer, tree: Any, name_of: Callable[[torch.Tensor], str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the state of each inner optimizer of which the outer one's state dict shows no tensor."""
    if not (inners := inner_optimizers(optimizer)):
        return
    shown = {id(tensor) for _, tensor in leaves(tree, torch.Tensor)}
    own_groups = {id(group) for group in optimizer.param_groups}
    for place, inner in inners.items():
        state = getattr(inner, "state", {})
        tensors = {id(tensor) for _, tensor in leaves(list(state.values()), torch.Tensor)}
        if state is not getattr(optimizer, "state", None) and shown.isdisjoint(tensors):
            shown |= tensors
            saved = inner_state(inner, name_of)
            pairs = zip(saved["param_groups"], inner.param_groups, strict=True)
            yield place, saved | {"param_groups": [{} if id(group) in own_groups else its for its, group in pairs]}


def _numbers_of(group: Mapping[str, Any]) -> dict[str, Any]:
    def is_number(value: object) -> bool:
        return all(map(is_number, value)) if type(value) is tuple else isinstance(value, int | float)

    return {key: value for key, value in group.items() if key != "params" and is_number(value)}


def _without_live_objects(tree: Any, optimizer: Optimizer, name_of: Callable[[torch.Tensor], str]) -> Any:
    """Leave code out, and name the parameters that are keys of a dict, since a copy would stand for no parameter."""
    own = {id(parameter) for parameter in parameters_of(optimizer)}

    def rekeyed(built: Any, path: KeyPath) -> Any:
        for key in [key for key in built if id(key) in own] if isinstance(built, dict) else ():
            built[_PARAMETER, name_of(key)] = built.pop(key)
        for key in code_in(built):
            del built[key]
        return built

    return tree_map(lambda leaf, _: leaf, tree, container=rekeyed)

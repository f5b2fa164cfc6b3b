"""Joins the parts of an entry that ranks held under different names, as pipeline stages and ZeRO's ranks do."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_BY_PARAMETER = ("state", "param_groups")


def joined_details(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the parts' details. Most say something of each tensor or submodule by name; else the first part's counts."""
    joined: dict[str, Any] = {}
    for key, value in (item for details in parts for item in details.items()):
        known = joined.setdefault(key, value)
        if isinstance(known, dict) and isinstance(value, dict):
            joined[key] = value | known
        elif isinstance(known, list) and isinstance(value, list):
            joined[key] = [*known, *(item for item in value if item not in known)]
    return joined


def joined_extra_state(parts: Sequence[Mapping[str, Any] | None]) -> dict[str, Any] | None:
    """Join the extra state of a module's parts."""
    return {name: value for extra in reversed(parts) for name, value in (extra or {}).items()} or None


def joined_optimizer(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the trees of optimizers, as one optimizer of all their parameters would have been saved."""
    settings = [[_settings(group) for group in part["param_groups"]] for part in parts]
    by_position = all(its == settings[0] for its in settings)
    kinds = list(settings[0]) if by_position else []
    members: list[list[str]] = [[] for _ in kinds]
    seen: set[str] = set()
    state: dict[Any, Any] = {}
    for part, its_settings in zip(parts, settings, strict=True):
        for name, item in part["state"].items():
            state.setdefault(name, item)
        for position, (group, setting) in enumerate(zip(part["param_groups"], its_settings, strict=True)):
            if setting not in kinds:
                kinds.append(setting)
                members.append([])
            members[position if by_position else kinds.index(setting)] += [n for n in group["params"] if n not in seen]
            seen.update(group["params"])
    groups = [setting | {"params": names} for setting, names in zip(kinds, members, strict=True)]
    return {**parts[0], "state": state, "param_groups": groups}


def optimizers_can_join(parts: Sequence[Mapping[str, Any]]) -> bool:
    """Tell whether the trees of optimizers agree in all that they do not keep by parameter, so that none is lost."""
    rests = []
    for part in parts:
        names = {name for group in part["param_groups"] for name in group["params"]}
        loose = {key: item for key, item in part["state"].items() if key not in names}
        rests.append(({key: item for key, item in part.items() if key not in _BY_PARAMETER}, loose))
    return all(_same(rest, rests[0]) for rest in rests)


class _GroupSettings(dict[str, Any]):
    """The settings of a parameter group, which may hold arrays and NaN."""

    def __eq__(self, other: object) -> bool:
        return _same(self, other)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return _GroupSettings((key, value) for key, value in group.items() if key != "params")


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(item, b[key]) for key, item in a.items())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "tobytes") and hasattr(b, "tobytes"):
        return bool(a.tobytes() == b.tobytes())
    return type(a) is type(b) and bool(a == b or (a != a and b != b))

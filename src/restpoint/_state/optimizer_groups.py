"""Matches an optimizer's parameter groups with the saved ones, and adds what the run had added on its way."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed
from restpoint._state.optimizer_forms import WHOLE
from restpoint._state.plan import RestorePlan
from restpoint._trees import leaves

NamedGroup = dict[str, torch.Tensor]
"""One group's parameters in order, under names of the form "entry.name"."""

ADDED = "added"
"""The detail that names the parameters which joined the optimizer in mid-run, each with its `requires_grad`."""
TRAINED_ONLY = "trained_only"
"""The detail which says that an engine took the frozen parameters out of the groups."""


class GroupMismatchError(Exception):
    """The groups cannot be matched. Each argument is one reason."""


def with_added(live: Sequence[NamedGroup], saved: Sequence[Sequence[str]], added: NamedGroup) -> list[NamedGroup]:
    """Return the live groups with the parameters that the run had added, each in the group that it was saved in."""
    groups = [dict(group) for group in live]
    present = {name for group in live for name in group}
    for number, names in enumerate(saved):
        if missing := {name: added[name] for name in names if name in added and name not in present}:
            home = next((group for group in groups if not group.keys().isdisjoint(names)), None)
            if home is None and number < len(groups) and not groups[number]:
                home = groups[number]
            if home is None:
                groups.append(missing)
            else:
                home.update(missing)
    return groups


def add_parameters(optimizer: Optimizer, groups: Sequence[NamedGroup], added: Mapping[str, bool]) -> None:
    """Give an optimizer the groups from `with_added`. Their settings come with the state that it then loads."""
    is_named = any("param_names" in group for group in optimizer.param_groups)
    for number, group in enumerate(groups):
        held = optimizer.param_groups[number] if number < len(optimizer.param_groups) else None
        new = list(group.items())[len(set(held["params"])) if held else 0 :]
        for name, parameter in new:
            parameter.requires_grad_(added[name])  # The script thawed it at a step that will not come again.
        named = [(name.partition(".")[2], parameter) for name, parameter in new]
        if held is None:
            optimizer.add_param_group({"params": named if is_named else list(group.values())})
        elif new:
            held["params"].extend(parameter for _, parameter in new)
            held.get("param_names", []).extend(name for name, _ in named)


def match_groups(saved: Sequence[Sequence[str]], live: Sequence[Any], fresh: Collection[str]) -> list[int | None]:
    """Find, for each live group, the saved group with the same parameters, or None if it starts fresh."""
    saved_names, live_names = (
        [[name for name in group if name not in fresh] for group in side] for side in (saved, live)
    )
    there, here = ({name for group in side for name in group} for side in (saved_names, live_names))
    if there != here:
        sides = {"in the checkpoint": there - here, "here": here - there}
        raise GroupMismatchError(
            *(f"optimized only {side}: {listed(sorted(names))}" for side, names in sides.items() if names)
        )
    places = {frozenset(names): number for number, names in enumerate(saved_names) if names}
    if any(names and frozenset(names) not in places for names in live_names):
        raise GroupMismatchError("its parameters are grouped differently in the checkpoint")
    return [
        places[frozenset(names)] if names else number if saved_names[number : number + 1] == [[]] else None
        for number, names in enumerate(live_names)
    ]


def without_parameters(entry: str, saved: StoredEntry, others: Collection[str], plan: RestorePlan) -> dict[str, Any]:
    """Return a saved optimizer's tree without the parameters that other ranks restore."""
    tree: dict[str, Any] = saved.value()
    names = {name for group in tree["param_groups"] for name in group["params"]}
    if names.isdisjoint(others):
        return tree
    loose = [item for key, item in tree.items() if key not in ("state", "param_groups")]
    loose += [item for key, item in tree["state"].items() if key not in names]
    if (
        WHOLE in tree
        or saved.details.get("class") == "LBFGS"
        or any(t.count > 1 for _, t in leaves(loose, StoredTensor))
    ):
        plan.mismatch(f"{entry} does not keep all its state by parameter, so it cannot be split in another way")
    return tree | {
        "state": {name: item for name, item in tree["state"].items() if name not in others},
        "param_groups": [
            group | {"params": [name for name in group["params"] if name not in others]}
            for group in tree["param_groups"]
        ],
    }

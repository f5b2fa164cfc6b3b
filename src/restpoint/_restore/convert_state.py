"""Converts another tool's optimizer, scheduler and RNG state to our form."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.tensors import Shape, StoredTensor
from restpoint._format.tree import Tagged
from restpoint._log import listed
from restpoint._state.optimizer_forms import WHOLE, has_torch_shape
from restpoint._state.optimizers import OptimizerEntry
from restpoint._state.plan import RestorePlan
from restpoint._trees import KeyPath, tree_map

_PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray, np.generic, StoredTensor)
# How a step is computed, which is the script's choice and no part of the state.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
# Settings that torch's optimizers have gained over the releases.
_LATER = (*_IMPLEMENTATION, "maximize", "amsgrad", "decoupled_weight_decay", "nesterov", "centered")
# Each belongs to one algorithm, or to few.
_DISTINCTIVE = (
    "betas",
    "momentum",
    "momentum_decay",
    "amsgrad",
    "alpha",
    "rho",
    "lr_decay",
    "etas",
    "lambd",
    "ns_steps",
)

ParamGroup = dict[str, Any]


def as_plain(tree: Any, label: str, plan: RestorePlan) -> Any:
    """Copy a stored tree, reporting each pickled object as a mismatch, so that no placeholder reaches a live object."""

    def plain(value: Any, path: KeyPath) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, np.ndarray):
            return value.copy()
        name = getattr(value, "name", "")
        if name.startswith("torch.") and isinstance(vars(torch).get(name.removeprefix("torch.")), torch.dtype):
            return Tagged("dtype", name.removeprefix("torch."))
        where = ".".join(map(str, (label, *path)))
        if name and getattr(value, "why_unread", None) == name:
            return plan.mismatch(f"{where} cannot be read: {name}")
        return plan.mismatch(f"{where} is a pickled {name or type(value).__name__}, which restpoint does not rebuild")

    return tree_map(plain, tree, keys=True)


def optimizer_by_name(
    entry: OptimizerEntry, saved: Any, prefixes: Mapping[str, str], plan: RestorePlan
) -> dict[str, Any] | None:
    """Key a saved optimizer's state by our parameter names, matching by name or else by position.

    `prefixes` has what was taken off the names of each module's weights.
    """
    live = entry.named_groups()
    parameters = {name: parameter for group in live for name, parameter in group.items()}
    known = _aliases(parameters, prefixes)
    if isinstance(saved, dict) and _has_shape_of_its_own(saved, entry.optimizer):
        plan.note(f"The state of {entry.name} has a shape of its own, and was matched to its parameters by position.")
        return {"state": {}, "param_groups": [{"params": list(group)} for group in live], WHOLE: saved}
    if isinstance(saved, dict) and "param_groups" not in saved:
        saved = _unflattened(saved, live, known)
    if not _is_optimizer_state(saved):
        plan.mismatch(f"{entry.name}: what the checkpoint holds is not the state of these parameters' optimizer")
        return None
    groups: list[ParamGroup] = saved["param_groups"]
    keys = [key for group in groups for key in group["params"]]
    labels = [label for group in groups for label in group.get("param_names") or group["params"]]
    if all(isinstance(key, str) for key in keys) or (len(labels) == len(keys) and all(str(n) in known for n in labels)):
        names = {key: known.get(str(label), str(label)) for key, label in zip(keys, labels, strict=True)}
        how = "name"
    elif (there := [len(group["params"]) for group in groups]) == (here := [len(group) for group in live]):
        names, how = dict(zip(keys, parameters, strict=True)), "position and shape, since the checkpoint has no names"
    else:
        hint = ". The Trainer makes two: with weight decay, then biases and norms" if len(there) == 2 else ""
        plan.mismatch(f"{entry.name} has groups of {there} parameters in the checkpoint, and {here} here{hint}")
        return None
    by_text = {str(key): name for key, name in names.items()}  # DCP turns the keys of a dict into text.
    state = {by_text.get(str(key), key): item for key, item in saved.get("state", {}).items()}
    live_group_of = {
        name: group for names_here, group in zip(live, entry.optimizer.param_groups, strict=True) for name in names_here
    }
    if groups and all(group.keys() <= {"params", "step"} for group in groups):  # DeepSpeed's elastic checkpoint.
        plan.note(f"The checkpoint does not hold the settings of {entry.name}, so the script's stay.")
        groups = [live_group_of.get(names[group["params"][0]], {}) | group for group in groups if group["params"]]
    problems = [*_setting_problems(groups, entry.optimizer), *_shape_problems(state, parameters, entry.optimizer, plan)]
    for problem in problems[:5]:
        plan.mismatch(f"{entry.name}: {problem}")
    plan.note(f"The state of {entry.name} was matched to its parameters by {how}.")
    converted = []
    for group in groups:
        members = [names[key] for key in group["params"]]
        script = live_group_of.get(members[0], {}) if members else {}
        settings = {key: value for key, value in group.items() if key not in (*_IMPLEMENTATION, "param_names")}
        converted.append({key: script[key] for key in _LATER if key in script} | settings | {"params": members})
    return {**saved, "state": state, "param_groups": converted}


def _has_shape_of_its_own(saved: dict[Any, Any], optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether a saved state has the keys of an optimizer whose state dict is not shaped like torch's."""
    if _is_optimizer_state(saved) and all(isinstance(key, str) for g in saved["param_groups"] for key in g["params"]):
        return False  # ZeRO-3's inner optimizer cannot give a state dict, and its checkpoints always have names.
    own = optimizer.state_dict()
    return not has_torch_shape(own, optimizer) and saved.keys() == own.keys()


def _aliases(parameters: Mapping[str, torch.Tensor], prefixes: Mapping[str, str]) -> dict[str, str]:
    """Map each name that another tool may have for a parameter to our "entry.name", unless two could be meant."""
    meant: dict[str, set[str]] = {}
    for name in parameters:
        owner = next((owner for owner in prefixes if name.startswith(f"{owner}.")), None)
        if owner is not None:
            for prefix in ("", prefixes[owner]):
                meant.setdefault(prefix + name.removeprefix(f"{owner}."), set()).add(name)
    return {alias: names.pop() for alias, names in meant.items() if len(names) == 1}


def _unflattened(saved: dict[Any, Any], live: list[dict[str, torch.Tensor]], known: Mapping[str, str]) -> Any:
    """Nest DCP's flat state.NAME.FIELD and param_groups.NAME.SETTING. It has no groups, so the live ones serve."""
    parts: dict[str, dict[str, ParamGroup]] = {"state": {}, "param_groups": {}}
    for key, value in saved.items():
        top, _, rest = str(key).partition(".")
        name, _, field = rest.rpartition(".")
        parts.get(top, {}).setdefault(name, {})[field] = value
    settings = parts["param_groups"]
    aliases = {known.get(name): name for name in settings}
    if aliases.keys() != {name for group in live for name in group}:
        return None
    members = [[aliases[name] for name in group] for group in live if group]
    if any(settings[name] != settings[group[0]] for group in members for name in group):
        return None
    return {"state": parts["state"], "param_groups": [settings[group[0]] | {"params": group} for group in members]}


def _is_optimizer_state(saved: Any) -> bool:
    if not isinstance(saved, dict) or not isinstance(saved.get("state", {}), dict):
        return False
    groups = saved.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and isinstance(group.get("param_names", []), list)
        and len(group.get("param_names") or group["params"]) == len(group["params"])
        and all(isinstance(key, int | str) for key in group["params"])
        for group in groups
    )


def _setting_problems(groups: list[ParamGroup], optimizer: torch.optim.Optimizer) -> Iterator[str]:
    """Yield a problem if the saved settings are another algorithm's. The checkpoint does not name the class."""
    kind = type(optimizer).__name__
    for group in groups[:1]:
        missing = [key for key in optimizer.defaults if key not in group and key not in _LATER]
        surplus = [key for key in _DISTINCTIVE if key in group and key not in optimizer.param_groups[0]]
        if missing or surplus:
            yield f"the checkpoint is of another optimizer than {kind}: only one has {listed(missing + surplus)}"
        elif len({g.get("decoupled_weight_decay") for g in (group, optimizer.param_groups[0])} - {None}) > 1:
            yield f"the checkpoint is of another optimizer than {kind}: only one decouples weight decay, as AdamW does"


def _shape_problems(
    state: Mapping[Any, Any], parameters: Mapping[str, torch.Tensor], optimizer: object, plan: RestorePlan
) -> Iterator[str]:
    """Yield a problem for each parameter whose saved state has another shape."""
    if isinstance(optimizer, torch.optim.LBFGS):  # Its state is of all parameters at once.
        return
    for name, parameter in parameters.items():
        fields = state.get(name)
        if not isinstance(fields, dict) or (plan.skip and plan.skips(*name.split(".", 1))):
            continue
        shapes = {key: item.shape for key, item in fields.items() if isinstance(item, StoredTensor) and item.shape}
        if shapes and not _is_state_of(shapes, tuple(parameter.shape)):
            key = next(iter(shapes))
            problem = f"{name} has shape {list(parameter.shape)}, but the {key} in its place has {list(shapes[key])}"
            if plan.growth.patterns:  # Whether it has grown is known only once the weights are planned.
                plan.lastly(partial(_report_unless_grown, problem, shapes, parameter, plan))
            else:
                yield problem


def _is_state_of(shapes: Mapping[Any, Shape], shape: Shape) -> bool:
    """Tell whether optimizer state of these shapes can belong to a parameter of this one."""
    # Adafactor keeps a mean for each row and for each column.
    factored = {"row": math.prod(shape[:-1]), "col": math.prod(shape[:-2] + shape[-1:])}
    factors = [math.prod(s) == size for key, s in shapes.items() for word, size in factored.items() if word in str(key)]
    return all(factors) if factors else shape in shapes.values()


def _report_unless_grown(problem: str, shapes: Mapping[Any, Shape], parameter: torch.Tensor, plan: RestorePlan) -> None:
    if (before := plan.growth.saved_shape_of(parameter)) is None or not _is_state_of(shapes, before):
        plan.mismatch(problem)


def scheduler_problems(saved: Any, scheduler: Any) -> Iterator[str]:
    """Yield a problem if the saved state is of another kind of scheduler, or for other parameter groups."""
    live, kind = scheduler.state_dict(), type(scheduler).__name__
    if not isinstance(saved, dict):
        yield "what the checkpoint holds is not the state of a scheduler"
    elif odd := sorted(str(key) for key in saved.keys() ^ live.keys() if str(key)[:1] != "_" and key != "verbose"):
        yield f"the checkpoint is of another scheduler than {kind}: only one has {listed(odd)}"
    elif isinstance(rates := saved.get("base_lrs"), list) and len(rates) != len(live["base_lrs"]):
        yield f"it schedules {len(rates)} groups in the checkpoint, and {len(live['base_lrs'])} here"


def rngs_of_this_rank(reader: Reader, saved: StoredEntry, plan: RestorePlan) -> Any:
    """Convert this rank's global RNG states. Give None if the number of ranks differs, since no stream then goes on."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank, count = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
    by_rank = saved.value()
    if len(by_rank) != count or not isinstance(by_rank[rank], dict):
        return None
    return reader.convert_state("rng", as_plain(by_rank[rank], "the RNG state", plan))

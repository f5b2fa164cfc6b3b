"""Puts another tool's checkpoint into our own form, so that the one strict restore can take it."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from restpoint._errors import DamagedError
from restpoint._format.reader import Reader, StoredEntry
from restpoint._log import listed, no_progress
from restpoint._restore.convert_state import as_plain, global_rngs, optimizer_by_name, scheduler_problems
from restpoint._restore.convert_weights import under_live_names
from restpoint._state.entry import Entry
from restpoint._state.objects import ObjectEntry
from restpoint._state.optimizers import OptimizerEntry
from restpoint._state.plan import RestorePlan

_BY_ORDER = ("weights", "optimizer", "scheduler", "scaler", "object")
_SAVES_WHAT_IT_HAS = ("accelerate", "trainer", "ace-step")
_AVERAGE = re.compile(r"(^|[._])ema($|[._\d])", re.IGNORECASE)


def adapt(
    reader: Reader, entries: Mapping[str, Entry], plan: RestorePlan, *, is_resume: bool
) -> dict[str, StoredEntry]:
    """What to restore each live entry from. An entry that is left out stays as it is, and the plan says why."""
    _check(reader, entries)
    pairs = _pair(reader, entries, plan)
    prefixes = {name: saved.details.get("prefix", "") for name, saved in pairs.items() if saved.role == "weights"}
    adapted: dict[str, StoredEntry] = {}
    absent: list[Entry] = []
    for name, entry in entries.items():
        before = len(plan.problems)
        if name in pairs:
            result = _convert(entry, pairs[name], prefixes, plan)
            if pairs[name].name != name and entry.role != "rng":
                plan.note(f"state[{name!r}] was restored from the checkpoint's {pairs[name].name}.")
        else:
            result = _from_counters(reader, entry, plan)
        if len(plan.problems) > before:
            continue
        if result is None:
            absent.append(entry)
        else:
            adapted[name] = replace(result, name=name, role=entry.role)
    _account(reader, absent, pairs, plan, is_resume=is_resume)
    return adapted


def _check(reader: Reader, entries: Mapping[str, Entry]) -> None:
    """Another tool's checksums cover whole members, so they take a pass of their own before anything changes."""
    if all(entry.role == "weights" for entry in entries.values()) and hasattr(reader, "check_weights"):
        reader.check_weights()
        return
    reader.check_files()
    for check in reader.check_contents(no_progress):
        if check.outcome == "failed":
            raise DamagedError(check.detail)


def _pair(reader: Reader, entries: Mapping[str, Entry], plan: RestorePlan) -> dict[str, StoredEntry]:
    """By name; the rest by role and order, where there are as many on both sides."""
    saved = {name: entry for name, entry in reader.entries.items() if not plan.skips(name)}
    pairs: dict[str, StoredEntry] = {}
    modules = [name for name, entry in entries.items() if entry.role == "weights"]
    if len(modules) == 1:
        if reader.default_set and reader.default_set in saved:
            pairs[modules[0]] = saved.pop(reader.default_set)
        elif joined := _joined(reader, entries[modules[0]]):
            pairs[modules[0]] = joined
            saved = {name: entry for name, entry in saved.items() if entry.role != "weights"}
    for name, entry in entries.items():
        if name in saved and name not in pairs and _can_take(entry, saved[name]):
            pairs[name] = saved.pop(name)
    for role in _BY_ORDER:
        here = [name for name, entry in entries.items() if entry.role == role and name not in pairs]
        there = [
            name for name, entry in saved.items() if entry.role == role or (role, entry.role) == ("object", "data")
        ]
        sides = [(here, there)]
        if any(map(_AVERAGE.search, there)):  # An average has the shapes of its model, so no later check would tell.
            sides = [
                ([n for n in here if _is_average(n) == kind], [n for n in there if _is_average(n) == kind])
                for kind in (True, False)
            ]
        for live_names, saved_names in sides:
            if len(live_names) == len(saved_names):
                pairs |= {name: saved.pop(other) for name, other in zip(live_names, saved_names, strict=True)}
    return pairs


def _is_average(name: str) -> bool:
    return bool(_AVERAGE.search(name))


def _can_take(entry: Entry, saved: StoredEntry) -> bool:
    if entry.role in ("weights", "optimizer", "rng"):
        return saved.role == entry.role
    return entry.role != "data"


def _joined(reader: Reader, entry: Entry) -> StoredEntry | None:
    """The sets as they were saved, for a module whose children they are."""
    sets = list(reader.weight_sets().values())
    prefixes = tuple(saved.details.get("prefix", "") for saved in sets)
    names = entry.parameters()
    if not sets or not all(prefixes) or not all(any(name.startswith(prefix) for name in names) for prefix in prefixes):
        return None
    if not all(name.startswith(prefixes) for name in names):
        return None
    both = list(zip(prefixes, sets, strict=True))
    tensors = {prefix + name: tensor for prefix, saved in both for name, tensor in saved.tensors.items()}
    extra = {prefix + name: value for prefix, saved in both for name, value in (saved.value() or {}).items()}
    return replace(
        sets[0], name=entry.name, tensors=tensors, value=lambda: extra, details={"sets": [s.name for s in sets]}
    )


def _convert(entry: Entry, saved: StoredEntry, prefixes: Mapping[str, str], plan: RestorePlan) -> StoredEntry | None:
    if entry.role == "weights":
        return under_live_names(entry, saved, plan)
    if entry.role == "rng":
        return _holding(global_rngs(saved.value(), plan), entry)
    whole = {**saved.tensors, **(saved.value() or {})} if saved.role == "weights" else saved.value()
    value = as_plain(whole, entry.name, plan)
    if isinstance(entry, OptimizerEntry):
        return _holding(optimizer_by_name(entry, value, prefixes, plan), entry)
    if isinstance(entry, ObjectEntry) and entry.role == "scheduler":
        for problem in scheduler_problems(value, entry.value):
            plan.mismatch(f"{entry.name}: {problem}")
    details = entry.capture().details if entry.role == "generator" else {}
    return StoredEntry(entry.name, entry.role, value=lambda: value, details=details)


def _holding(value: Any, entry: Entry) -> StoredEntry | None:
    return None if value is None else StoredEntry(entry.name, entry.role, value=lambda: value)


def _from_counters(reader: Reader, entry: Entry, plan: RestorePlan) -> StoredEntry | None:
    """The data's position, and plain counters, from the step and the epoch."""
    epoch = getattr(reader, "epoch", None)
    if epoch is not None and not 0 <= epoch < math.inf:
        epoch = None
    if entry.role == "value":
        counters = {"epoch": None if epoch is None else int(epoch), "step": reader.step, "global_step": reader.step}
        return _holding(counters.get(entry.name), entry)
    if entry.role != "data" or epoch is None or not isinstance(entry, ObjectEntry):
        return None
    batches = 0
    with suppress(TypeError):  # A loader without a length starts its epoch again.
        batches = round(epoch % 1 * len(entry.value))
    plan.note(
        f"state[{entry.name!r}] goes on in epoch {int(epoch)}, after {batches:,} of its batches. The checkpoint does "
        "not hold the order of the samples, so a shuffled epoch may repeat some and leave out others."
    )
    return _holding(entry.value.state_at(int(epoch), batches), entry)


def _account(
    reader: Reader, absent: list[Entry], pairs: Mapping[str, StoredEntry], plan: RestorePlan, *, is_resume: bool
) -> None:
    """A restore needs all that it is given. A run can do without what the other tool never saves."""
    used = {name for saved in pairs.values() for name in saved.details.get("sets", [saved.name])}
    spare = [saved for name, saved in reader.entries.items() if name not in used]
    fresh = []
    for entry in absent:
        candidates = [saved.name for saved in spare if saved.role == entry.role and entry.role in _BY_ORDER]
        lenient = entry.role not in ("optimizer", "scheduler", "scaler") or reader.kind in _SAVES_WHAT_IT_HAS
        if (
            isinstance(entry, ObjectEntry)
            and isinstance(entry.value, torch.amp.GradScaler)
            and not entry.value.is_enabled()
        ):
            continue
        if candidates:
            plan.mismatch(
                f"{entry.name} could be the checkpoint's {listed(candidates, 20)}; give it the name that is meant"
            )
        elif is_resume and lenient and entry.role != "weights":
            fresh.append("the global RNGs" if entry.role == "rng" else entry.name)
        else:
            plan.mismatch(f"{entry.name} is not in the checkpoint, which has {listed(reader.entries, 20)}")
    if fresh:
        plan.note(f"{reader.location} ({reader.kind}) does not hold {listed(fresh, 20)}; that much starts fresh.")
    if is_resume:
        spare = [saved for saved in spare if saved.role in _BY_ORDER and not plan.skips(saved.name)]
        if lost := [saved.name for saved in spare if saved.role in ("weights", "optimizer")]:
            plan.mismatch(f"the checkpoint has {listed(lost, 20)}, for which the state has no place")
        if unused := [saved.name for saved in spare if saved.name not in lost]:
            plan.note(f"The checkpoint also has {listed(unused, 20)}, for which the state has no place.")

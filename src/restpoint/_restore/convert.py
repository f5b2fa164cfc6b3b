"""Converts another tool's checkpoint to our own form, so that the one strict restore can take it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from restpoint._format.reader import MASTERS_OF, Depth, Reader, StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed
from restpoint._restore.convert_state import as_plain, optimizer_by_name, rngs_of_this_rank, scheduler_problems
from restpoint._restore.convert_weights import under_live_names
from restpoint._restore.pairing import PAIRED_BY_ORDER, Scope, pair_entries
from restpoint._state.entry import Entry
from restpoint._state.objects import ObjectEntry
from restpoint._state.optimizers import OptimizerEntry
from restpoint._state.plan import RestorePlan
from restpoint._trees import leaves


def convert_entries(
    reader: Reader, entries: Mapping[str, Entry], plan: RestorePlan, scope: Scope
) -> dict[str, StoredEntry]:
    """Give what to restore each live entry from. An entry that is left out stays as it is, and the plan says why."""
    _check_integrity(reader, entries)
    stored = {name: saved for name, saved in _one_copy_of_each(reader, entries).items() if not plan.skips(name)}
    pairs = pair_entries(reader, stored, entries, scope)
    prefixes = {name: saved.details.get("prefix", "") for name, saved in pairs.items() if saved.role == "weights"}
    converted: dict[str, StoredEntry] = {}
    absent: list[Entry] = []
    for name, entry in entries.items():
        before = len(plan.problems)
        if name in pairs:
            result = _convert(reader, entry, pairs[name], prefixes, plan)
            if pairs[name].name != name and entry.role != "rng":
                plan.note(f"{plan.terms.name_of(name)} was restored from the checkpoint's {pairs[name].name}.")
        else:
            result = _from_counters(reader, entry, plan)
        if len(plan.problems) > before:
            continue
        if result is None:
            absent.append(entry)
        else:
            converted[name] = replace(result, name=name, role=entry.role)
    _report_unpaired(reader, absent, pairs, plan, is_resume=scope == "everything")
    return converted


def _one_copy_of_each(reader: Reader, entries: Mapping[str, Entry]) -> dict[str, StoredEntry]:
    """Choose between a consolidated model and its masters. Training goes on from the masters, which are not rounded."""
    stored = dict(reader.entries)
    for name, masters in reader.entries.items():
        if (model := masters.details.get(MASTERS_OF)) is not None:
            chosen = masters if any(entry.role == "optimizer" for entry in entries.values()) else stored[model]
            stored[model] = replace(chosen, name=model, details=chosen.details | {"sets": [model, name]})
            del stored[name]
    return stored


def _check_integrity(reader: Reader, entries: Mapping[str, Entry]) -> None:
    """Test the checksums before anything changes. A zip's cover whole members, so they need their own pass."""
    tensors: list[StoredTensor] | None = None
    if all(entry.role == "weights" for entry in entries.values()):  # Weights may come from an otherwise broken one.
        sets = [saved for saved in reader.weight_sets().values() if MASTERS_OF not in saved.details]
        tensors = [tensor for saved in sets for _, tensor in leaves([dict(saved.tensors), saved.value()], StoredTensor)]
    reader.integrity(Depth.CHECKSUMS, tensors=tensors)


def _convert(
    reader: Reader, entry: Entry, saved: StoredEntry, prefixes: Mapping[str, str], plan: RestorePlan
) -> StoredEntry | None:
    """Convert one stored entry for the live one, or give None if nothing in it applies here."""
    if entry.role == "weights":
        return under_live_names(entry, saved, plan)
    if entry.role == "rng":
        return _holding(rngs_of_this_rank(reader, saved, plan), entry)
    whole = {**saved.tensors, **(saved.value() or {})} if saved.role == "weights" else saved.value()
    value = reader.convert_state(saved.role, as_plain(whole, entry.name, plan))
    if isinstance(entry, OptimizerEntry):
        converted = _holding(optimizer_by_name(entry, value, prefixes, plan), entry)
        return converted and replace(converted, details=saved.details)
    if isinstance(entry, ObjectEntry) and entry.role == "scheduler":
        for problem in scheduler_problems(value, entry.value):
            plan.mismatch(f"{entry.name}: {problem}")
    details = entry.capture().details if entry.role == "generator" else {}
    return StoredEntry(entry.name, entry.role, value=lambda: value, details=details)


def _holding(value: Any, entry: Entry) -> StoredEntry | None:
    """Wrap a value as a stored entry, unless it is None."""
    return None if value is None else StoredEntry(entry.name, entry.role, value=lambda: value)


def _from_counters(reader: Reader, entry: Entry, plan: RestorePlan) -> StoredEntry | None:
    """Derive a data position or a plain counter from the checkpoint's step and epoch."""
    epoch = reader.epoch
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
        f"{plan.terms.name_of(entry.name)} goes on in epoch {int(epoch)}, after {batches:,} of its batches. The "
        "checkpoint does not hold the order of the samples, so a shuffled epoch may repeat some and leave out others."
    )
    return _holding(entry.value.state_at(int(epoch), batches), entry)


def _report_unpaired(
    reader: Reader, absent: list[Entry], pairs: Mapping[str, StoredEntry], plan: RestorePlan, *, is_resume: bool
) -> None:
    """Report what has no counterpart. A restore needs all that it is given, and a resume what the tool saves."""
    used = {name for saved in pairs.values() for name in saved.details.get("sets", [saved.name])}
    spare = [saved for name, saved in reader.entries.items() if name not in used]
    fresh = []
    for entry in absent:
        candidates = [saved.name for saved in spare if saved.role == entry.role and entry.role in PAIRED_BY_ORDER]
        lenient = entry.role not in ("optimizer", "scheduler", "scaler") or reader.traits.saves_all_it_has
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
        spare = [saved for saved in spare if saved.role in PAIRED_BY_ORDER and not plan.skips(saved.name)]
        if lost := [saved.name for saved in spare if saved.role in ("weights", "optimizer")]:
            plan.mismatch(f"the checkpoint has {listed(lost, 20)}, for which the state has no place")
        if unused := [saved.name for saved in spare if saved.name not in lost]:
            plan.note(f"The checkpoint also has {listed(unused, 20)}, for which the state has no place.")

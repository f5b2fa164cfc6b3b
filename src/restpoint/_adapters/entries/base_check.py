"""Describes a live model's frozen base, and checks during a restore that it is the recorded one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from restpoint._adapters.entries.split import Split
from restpoint._adapters.fingerprints.base import Base, check_base, recorded_base
from restpoint._adapters.fingerprints.live import is_packed, take_fingerprints
from restpoint._adapters.fingerprints.match import is_quantised
from restpoint._adapters.fingerprints.record import Fingerprint
from restpoint._adapters.names import name_in_base
from restpoint._format.integrity import Check
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import Region
from restpoint._log import listed
from restpoint._state.growing import is_within
from restpoint._state.plan import RestorePlan
from restpoint._state.terms import BASE_CHECK
from restpoint._torch.tensors import identity, is_sharded, local, unsavable


def live_base(
    origin: tuple[str | None, str | None],
    split: Split,
    fingerprints: Mapping[str, Fingerprint],
    without: Collection[str] = (),
) -> Base:
    """Describe a live base, `without` the tensors that are saved. `fingerprints` go by the names in a checkpoint."""
    base = Base(*origin)
    first_names: dict[int, str] = {}
    for name, tensor in split.base.items():
        if name in without or name in split.bypassed:
            continue
        if (first := first_names.setdefault(id(tensor), name)) != name:
            base.ties[name] = first
        else:
            base.fingerprints[name] = fingerprint = fingerprints[split.stored[name]]
            base.quantised |= is_quantised(name, fingerprint.dtype) or is_packed(local(tensor))
    base.quantised |= any("_packed_params" in name for name in split.extra)
    return base


def filled_by(plan: RestorePlan, split: Split) -> set[str]:
    """Name the base's tensors that a restore fills, through any entry."""
    targets = plan.targets()

    def is_filled(tensor: torch.Tensor) -> bool:
        return not unsavable(tensor) and identity(tensor) in targets

    return {name for name, tensor in split.base.items() if is_filled(tensor)}


def let_base_grow(entry: str, expected: Base, found: Base, split: Split, plan: RestorePlan) -> set[str]:
    """Name the frozen tensors that `grow` lets be larger, and have `found` describe only their leading parts."""
    if not plan.growth.patterns:
        return set()
    first_names = {name: name for name in expected.fingerprints} | expected.ties
    recorded = {
        name: expected.fingerprints[first]
        for name, first in first_names.items()
        if first in expected.fingerprints and name in split.base and not is_packed(local(split.base[name]))
    }
    grown = plan.growth.find(entry, {name: old.shape for name, old in recorded.items()}, split.base)
    for name in grown:
        tensor: Any = split.base[name].detach()
        leading = (tensor.full_tensor() if is_sharded(tensor) else tensor)[Region.whole(recorded[name].shape).slices]
        fingerprint = replace(take_fingerprints({name: leading})[name], buffer=recorded[name].buffer)
        found.fingerprints[found.ties.get(name, name)] = fingerprint
    return set(grown)


def plan_base_check(entry: str, expected: Base, found: Base, split: Split, plan: RestorePlan) -> None:
    """Tell the plan if the live base is another one, or has tensors that are neither saved nor fingerprinted.

    Call it once every entry has been planned, since another entry may fill a part of this base.
    """
    exempt = filled_by(plan, split) | split.bypassed
    if plan.skip:
        exempt |= {name for name in (*split.base, *expected.fingerprints) if plan.skips(entry, name)}
    known = {*expected.fingerprints, *expected.ties, *exempt, *map(found.ties.get, expected.fingerprints)}
    unknown = [name for name, live in found.fingerprints.items() if name not in known and not live.buffer]
    if BASE_CHECK in plan.skip and plan.skips(BASE_CHECK):
        plan.note(f"{entry}: its base, {expected}, was not checked, as you asked.")
        # Another base may have other layers, but a saved module must still be whole.
        saved = set(map(_top_module, exempt)) - set(map(_top_module, expected.fingerprints))
        unknown = [name for name in unknown if _top_module(name) in saved]
    else:
        fingerprints = {name: recorded for name, recorded in expected.fingerprints.items() if name not in exempt}
        check = check_base(replace(expected, fingerprints=fingerprints), found)
        if check.outcome == "failed":
            on_larger = plan.terms.on_larger if _has_more_rows(fingerprints, found) else ""
            plan.mismatch(f"{entry}: {check.detail}{on_larger}. {plan.terms.on_other_base}".rstrip())
        elif check.outcome == "not checked":
            plan.note(f"{entry}: its base was not checked: {check.detail}.")
    if unknown and expected.fingerprinted and not (expected.quantised or found.quantised):
        plan.mismatch(f"{entry}: neither saved nor a part of its base, {expected}: {listed(unknown)}")


def check_shifted_weights(entry: StoredEntry, model: torch.nn.Module) -> Check:
    """Check that PEFT, in adding the entry's adapter to this base, has changed its weights as it did in training.

    The base's files cannot show that for PiSSA and its kin. The check passes if the adapter changes no weight.
    """
    expected = recorded_base(entry) or Base()
    live = {name_in_base(name): weight for name, weight in model.named_parameters(remove_duplicate=False)}
    weights = {name: live[name_in_base(name)] for name in expected.shifted if name_in_base(name) in live}
    shifted = replace(expected, fingerprints={name: expected.fingerprints[name] for name in weights})
    return check_base(shifted, Base(expected.name, fingerprints=take_fingerprints(weights)))


def _has_more_rows(recorded: Mapping[str, Fingerprint], found: Base) -> bool:
    """Tell whether the shapes of a base differ from the recorded ones only as added tokens would make them."""
    shapes = [(old.shape, found.fingerprints[n].shape) for n, old in recorded.items() if n in found.fingerprints]
    reshaped = [(old, new) for old, new in shapes if old != new]
    return bool(reshaped) and all(old[1:] == new[1:] and is_within(old, new) for old, new in reshaped)


def _top_module(name: str) -> str:
    return name.partition(".")[0]

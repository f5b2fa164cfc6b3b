"""Decides which stored entry each live one is restored from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from restpoint._format.names import is_ema_name
from restpoint._format.reader import Reader, StoredEntry
from restpoint._state.entry import Entry

Scope = Literal["everything", "given", "weights"]
"""Which entries must match: all on both sides (a resume), those given (`restore`), or only the weights (`init`)."""

PAIRED_BY_ORDER = ("weights", "optimizer", "scheduler", "scaler", "object")
"""The roles whose entries another tool saves in order, under names of its own."""


def pair_entries(
    reader: Reader, saved: Mapping[str, StoredEntry], live: Mapping[str, Entry], scope: Scope
) -> dict[str, StoredEntry]:
    """Give the entry of `saved` for each live one that has one, under the live name. The caller reports the rest.

    A lone module takes the set of weights that was chosen, and other entries go by name. Where the stored names are
    not those of a `state` dict, the rest go by role and order.
    """
    modules = [name for name, entry in live.items() if entry.role == "weights"]
    chosen = _chosen_set(reader, scope)
    pairs = {modules[0]: saved[chosen]} if len(modules) == 1 and chosen and chosen in saved else {}
    if reader.traits.restores_directly:
        return {name: saved[name] for name in live if name in saved} | pairs
    left = {name: entry for name, entry in saved.items() if not (pairs and name == chosen)}
    if len(modules) == 1 and not pairs and (joined := _joined(reader, live[modules[0]])):
        pairs[modules[0]] = joined
        left = {name: entry for name, entry in left.items() if entry.role != "weights"}
    for name, entry in live.items():
        if name in left and name not in pairs and _can_take(entry, left[name]):
            pairs[name] = left.pop(name)
    return pairs | _by_order(left, {name: entry for name, entry in live.items() if name not in pairs})


def _chosen_set(reader: Reader, scope: Scope) -> str | None:
    """Name the set of weights that a lone module takes, whatever the module is called."""
    if not reader.traits.restores_directly:
        return reader.default_set
    if scope == "everything":
        return None
    sets = reader.weight_sets()
    return reader.default_set or (next(iter(sets)) if len(sets) == 1 and scope == "weights" else None)


def _can_take(entry: Entry, saved: StoredEntry) -> bool:
    """Tell whether a stored entry of the same name is of a kind that the live one can load."""
    if entry.role in ("weights", "optimizer", "rng"):
        return saved.role == entry.role
    return entry.role != "data"


def _by_order(saved: Mapping[str, StoredEntry], live: Mapping[str, Entry]) -> dict[str, StoredEntry]:
    """Pair the entries of each role in order, where both sides have as many."""
    pairs: dict[str, StoredEntry] = {}
    for role in PAIRED_BY_ORDER:
        here = [name for name, entry in live.items() if entry.role == role]
        there = [
            name for name, entry in saved.items() if entry.role == role or (role, entry.role) == ("object", "data")
        ]
        sides = [(here, there)]
        if any(map(is_ema_name, there)):  # An EMA has the shapes of its model, so no later check would tell them apart.
            sides = [
                ([n for n in here if is_ema_name(n) == ema], [n for n in there if is_ema_name(n) == ema])
                for ema in (True, False)
            ]
        for live_names, saved_names in sides:
            if len(live_names) == len(saved_names):
                pairs |= {name: saved[other] for name, other in zip(live_names, saved_names, strict=True)}
    return pairs


def _joined(reader: Reader, entry: Entry) -> StoredEntry | None:
    """Put the sets of weights back together as they were saved, if they are the children of this module."""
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

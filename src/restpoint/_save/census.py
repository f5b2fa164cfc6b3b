"""Works out, from names alone, which ranks hold which tensors, and so whose values each save must compare.

A *copy* of a tensor is one whole set of its values. One rank has a copy of a plain tensor, and the ranks of a mesh
together have a copy of a sharded one. Tensors whose copies lie on the same ranks form a *bundle*.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from restpoint._dist.group import Channel
from restpoint._errors import CheckpointError
from restpoint._format.manifest import PartRecord
from restpoint._log import listed
from restpoint._state.entry import EntryState
from restpoint._torch.shards import GlobalTensor

Ranks = tuple[int, ...]
_PLAIN = -1


class _HeldTensor(NamedTuple):
    name: str
    trained: bool
    """Whether only an optimizer step changes it. Buffers differ far more often, and must not take weights along."""
    mesh: int
    """The number of its mesh among those of the rank's entry, or _PLAIN."""
    same_as: str | None


class _Inventory(NamedTuple):
    """What a rank holds of one entry. It is the same on all ranks of a pipeline stage."""

    items: list[_HeldTensor]
    members: list[str]
    """The names of a module's tensors and extra state, or of an optimizer's parameters."""
    forms: list[str]
    """The dtype and shape of each weight, and whether it is sharded."""
    joinable: bool
    """Whether parts with other members can make one entry."""


class TensorBundle(NamedTuple):
    """The tensors of one entry whose copies lie on the same ranks."""

    copies: list[Ranks]
    is_common: bool
    """Whether the first copy goes in the entry's common record. Otherwise each copy is rank-local."""


@dataclass
class Standing:
    """How one entry of this rank stands among those of the other ranks."""

    bundles: dict[int, list[str]] = field(default_factory=dict)
    """The names in each of its bundles, by the bundle's number."""
    compared: set[int] = field(default_factory=set)
    """The bundles that have another copy to compare with."""
    untied: set[str] = field(default_factory=set)
    """The tied names to store as tensors of their own, because another rank does not tie them alike."""
    part: PartRecord | None = None
    """Where ranks have different members, this rank's."""
    is_joined: bool = False
    """Whether the common record lists the tensors of all parts. Otherwise it lists rank 0's."""
    first_rank: int = 0
    """The first of the ranks that hold the same as this one."""


class Census:
    """Each entry's standing on this rank. Making one is an exchange among all ranks."""

    def __init__(
        self,
        states: Sequence[EntryState],
        members: Mapping[str, Collection[str] | None],
        mutated_in_forward: Collection[int],
        channel: Channel,
    ) -> None:
        self.bundles: list[TensorBundle] = []
        """All bundles, by number. Only rank 0 has them."""
        self._kinds: dict[str, dict[int, list[int]]] = {}
        self._meshes: list[dict[str, list[int]]] = []
        held = {state.name: _inventory(state, members[state.name], mutated_in_forward) for state in states}
        # Most ranks hold the same names as another, so only the first of each kind sends them.
        asked = channel.scatter({name: (_key(held[name][0]), held[name][1]) for name in held}, self._sort_ranks)
        self.standings = channel.scatter({name: held[name][0] for name in asked}, self._place_ranks)

    def _sort_ranks(self, by_rank: list[dict[str, tuple[int, list[int]]]]) -> list[list[str]]:
        asked: list[list[str]] = [[] for _ in by_rank]
        for rank, entries in enumerate(by_rank):
            if odd := sorted(entries.keys() ^ by_rank[0].keys()):
                raise CheckpointError(f"Every rank's state must have the same entries; only some have {listed(odd)}.")
            self._meshes.append({name: meshes for name, (_, meshes) in entries.items()})
            for name, (key, _) in entries.items():
                alike = self._kinds.setdefault(name, defaultdict(list))[key]
                asked[rank] += [] if alike else [name]
                alike.append(rank)
        return asked

    def _place_ranks(self, inventories: list[dict[str, _Inventory]]) -> list[dict[str, Standing]]:
        standings: list[dict[str, Standing]] = [{} for _ in inventories]
        for name, kinds in self._kinds.items():
            ranks = list(kinds.values())
            found = self._place_entry(name, [inventories[alike[0]][name] for alike in ranks], ranks)
            for alike, standing in zip(ranks, found, strict=True):
                for rank in alike:
                    standings[rank][name] = standing
        return standings

    def _place_entry(self, entry: str, kinds: list[_Inventory], ranks: list[list[int]]) -> list[Standing]:
        """Give the standing of each kind of rank. Rank 0 is of the first kind."""
        parts = _parts(kinds, ranks)
        is_split = any(part is not parts[0] for part in parts)
        is_joined = is_split and all(kind.joinable for kind in kinds)
        standings = [
            Standing(part=part if is_split else None, is_joined=is_joined, first_rank=alike[0])
            for part, alike in zip(parts, ranks, strict=True)
        ]
        holders: dict[tuple[str, int], list[tuple[int, _HeldTensor]]] = defaultdict(list)
        for number, kind in enumerate(kinds):
            for item in kind.items:  # Parts that cannot be joined share nothing.
                holders[item.name, 0 if is_joined else parts[number].ranks[0]].append((number, item))
        names: dict[tuple[tuple[int, bool, int], ...], list[str]] = defaultdict(list)
        for (name, _), held in holders.items():
            ties = {item.same_as for _, item in held}
            if None not in ties and len(ties) == 1 and (is_joined or held[0][0] == 0):
                continue
            for number, _ in held if ties != {None} else ():
                standings[number].untied.add(name)
            names[tuple((number, item.trained, item.mesh) for number, item in held)].append(name)
        for places, bundled in names.items():
            copies: dict[tuple[bool, int], list[int]] = defaultdict(list)
            for rank, mesh in sorted((rank, mesh) for number, _, mesh in places for rank in ranks[number]):
                copies[(False, rank) if mesh == _PLAIN else (True, self._meshes[rank][entry][mesh])].append(rank)
            bundle = TensorBundle([tuple(copy) for copy in copies.values()], is_joined or places[0][0] == 0)
            for number, _, _ in places:
                standings[number].bundles[len(self.bundles)] = bundled
                if bundle.is_common and len(copies) > 1:
                    standings[number].compared.add(len(self.bundles))
            self.bundles.append(bundle)
        return standings


def _parts(kinds: list[_Inventory], ranks: list[list[int]]) -> list[PartRecord]:
    """Give each kind of rank its part. Kinds that have the same members, in any order, get the same record."""
    parts: dict[object, PartRecord] = {}
    found = []
    for kind, alike in zip(kinds, ranks, strict=True):
        part = parts.setdefault((frozenset(kind.members), frozenset(kind.forms)), PartRecord([], kind.members))
        part.ranks = sorted([*part.ranks, *alike])
        found.append(part)
    return found


def _inventory(
    state: EntryState, members: Collection[str] | None, mutated_in_forward: Collection[int]
) -> tuple[_Inventory, list[int]]:
    """Describe an entry, and give the first rank of each of its meshes."""
    items, forms = [], []
    meshes: dict[Ranks | None, int] = {}
    for name, tensor in state.tensors.items():
        mesh = meshes.setdefault(tensor.ranks, len(meshes)) if isinstance(tensor, GlobalTensor) else _PLAIN
        learns = state.role == "optimizer" or (state.role == "weights" and name not in state.buffers)
        items.append(_HeldTensor(name, learns and id(tensor) not in mutated_in_forward, mesh, state.aliases.get(name)))
        if state.role == "weights" and not name.startswith("/"):
            forms.append(f"{name} {tensor.dtype} {tuple(tensor.shape)} {mesh == _PLAIN}")
    joinable = members is not None and not any(file.whole for file in state.weight_files)
    if members is None:
        members = [name for name in state.tensors if name[:1] != "/"] if state.role == "weights" else []
    return _Inventory(items, list(members), forms, joinable), [min(ranks or (0,)) for ranks in meshes]


def _key(inventory: _Inventory) -> int:
    return xxhash.xxh3_64_intdigest(repr(inventory).encode())

"""Compares what several ranks hold under one name. What is equal is written once, and what differs is rank-local."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash

from restpoint._dist.group import Channel
from restpoint._errors import CheckpointError
from restpoint._save.balance import ReplicaGroup
from restpoint._save.census import Census, Ranks, Standing
from restpoint._save.digests import digest_of
from restpoint._state.entry import EntryState
from restpoint._torch.shards import GlobalTensor, gathered, local_values

_PIPELINE_DIMENSIONS = frozenset({"pp", "pipe", "pipeline", "pipeline_parallel", "stage", "stages"})


class RankLocal(NamedTuple):
    """How this rank's entries differ from their common records."""

    tensors: dict[str, dict[str, Ranks]]
    """By entry, each tensor that is stored as a copy of its own, with the ranks that hold this copy."""
    trees: set[str]
    details: set[str]


class _RankDigests(NamedTuple):
    bundles: dict[int, int]
    trees: dict[str, int]
    details: dict[str, int]


class _Verdict(NamedTuple):
    bundles: dict[int, Ranks]
    trees: set[str]
    details: set[str]


def gather_whole_files(states: Sequence[EntryState]) -> None:
    """Gather the tensors of each file that must stay whole, such as an adapter's. This is a collective."""
    for state in states:
        if names := dict.fromkeys(name for file in state.weight_files if file.whole for name in file.tensors.values()):
            state.tensors = {**state.tensors, **{name: gathered(state.tensors[name]) for name in names}}


class Comparison:
    """Finds the rank-local state at each save, for as long as the state keeps the shape that a census has seen."""

    def __init__(self, census: Census, states: Sequence[EntryState]) -> None:
        self.standings = census.standings
        self._bundles = census.bundles
        self._last: list[dict[int, Ranks]] | None = None
        self._seeds = {
            number: _seed(state, standing.bundles[number], standing)
            for state in states
            for standing in [self.standings[state.name]]
            for number in standing.compared
        }

    def find_rank_local(self, states: Sequence[EntryState], channel: Channel) -> tuple[RankLocal, bool]:
        """Return this rank's own state, and whether any rank's own tensors are others than at the last call.

        Every byte counts, even under DDP: it averages gradients, and a forward pass, a hook or a local step can still
        change any part of a tensor on one rank.
        """
        mine = _RankDigests({}, {}, {})
        for state in states:
            standing = self.standings[state.name]
            for number in standing.compared:
                parts = (part for name in standing.bundles[number] for part in local_values(state.tensors[name]))
                mine.bundles[number] = digest_of(parts, seed=self._seeds[number])
            mine.trees[state.name] = _hash(state.tree)
            mine.details[state.name] = _hash(state.details) if state.role in ("weights", "optimizer") else 0
        verdict, changed = channel.scatter(mine, self._judge)
        tensors = {
            entry: {name: verdict.bundles[n] for n in standing.bundles.keys() & verdict.bundles for name in names[n]}
            for entry, standing in self.standings.items()
            for names in [standing.bundles]
        }
        return RankLocal(tensors, verdict.trees, verdict.details), changed

    def _judge(self, by_rank: list[_RankDigests]) -> list[tuple[_Verdict, bool]]:
        local: list[dict[int, Ranks]] = [{} for _ in by_rank]
        for number, (copies, is_common) in enumerate(self._bundles):
            if is_common:
                first, *others = ([by_rank[rank].bundles.get(number) for rank in copy] for copy in copies)
                copies = [copy for copy, digests in zip(copies[1:], others, strict=True) if digests != first]
            for copy in copies:
                for rank in copy:
                    local[rank][number] = copy
        changed, self._last = local != self._last, local
        return [
            (_Verdict(own, _unlike(ours.trees, by_rank[0].trees), _unlike(ours.details, by_rank[0].details)), changed)
            for own, ours in zip(local, by_rank, strict=True)
        ]


def compare_replicas(groups: Mapping[ReplicaGroup, Iterable[torch.Tensor]], channel: Channel) -> list[str]:
    """Compare every byte of the shards that several ranks hold of one copy, which has room for only one of them.

    Return the entries whose declared replicas have drifted apart. Shards that differ and were never declared to be
    replicas may be parts of the model, so for those it raises CheckpointError on every rank.
    """

    def differences(digests_by_rank: list[dict[ReplicaGroup, int]]) -> dict[ReplicaGroup, list[int]]:
        seen: dict[ReplicaGroup, dict[int, int]] = defaultdict(dict)
        for rank, digests in enumerate(digests_by_rank):
            for group, digest in digests.items():
                seen[group].setdefault(digest, rank)
        return {group: list(ranks.values())[:2] for group, ranks in seen.items() if len(ranks) > 1}

    differing = channel.gather_broadcast({group: digest_of(held) for group, held in groups.items()}, differences)
    for group, (one, other) in differing.items():
        if not group.declared:
            raise CheckpointError(
                f"state[{group.entry!r}] cannot be saved: ranks {one} and {other} hold the same part of one tensor, "
                "but their values differ, so a checkpoint would lose one rank's. Nothing was saved."
            )
    return sorted({group.entry for group in differing})


def _seed(state: EntryState, names: Sequence[str], standing: Standing) -> int:
    """Hash all that must be equal besides the bytes, for two ranks to hold the same."""
    tensors = [state.tensors[name] for name in names]
    forms = [(t.dtype, *t.shape, isinstance(t, GlobalTensor) and list(t.regions)) for t in tensors]
    # Stages with the same names start equal if they were built from one seed, but they never are replicas.
    is_namesake = state.role == "weights" and standing.part is None
    stages = [min(t.ranks or ()) for t in tensors if isinstance(t, GlobalTensor) and is_namesake and _is_stage(t)]
    return xxhash.xxh3_64_intdigest(repr((forms, stages)).encode())


def _is_stage(tensor: GlobalTensor) -> bool:
    """Tell whether a parameter is trained on a sub-mesh that leaves out a pipeline dimension."""
    mesh: Any = getattr(tensor.owner, "device_mesh", None)
    if mesh is None or tensor.ranks is None or not tensor.requires_grad:
        return False
    from torch.distributed.device_mesh import _mesh_resources

    # Up to torch 2.8, only a table in torch's module knows a mesh's root.
    root = mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else _mesh_resources.get_root_mesh(mesh)
    sizes = zip(root.mesh_dim_names or (), root.shape, strict=False)
    return any(name.lower() in _PIPELINE_DIMENSIONS and 1 < size <= root.size() // mesh.size() for name, size in sizes)


def _unlike(ours: Mapping[str, int], first: Mapping[str, int]) -> set[str]:
    return {name for name, digest in ours.items() if digest != first[name]}


def _hash(value: object) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.json.encode(value))

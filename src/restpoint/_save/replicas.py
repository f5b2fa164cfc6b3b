"""Finds out what the ranks hold alike. That is written once, and whatever differs is rank-local or refused."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch
import xxhash

from restpoint._dist.group import Channel
from restpoint._errors import CheckpointError
from restpoint._log import listed
from restpoint._save.balance import ReplicaGroup
from restpoint._save.digests import digest_of
from restpoint._state.app_state import AppState
from restpoint._state.entry import EntryState
from restpoint._torch.shards import GlobalTensor, gathered

_PIPELINE_DIMENSIONS = frozenset({"pp", "pipe", "pipeline", "pipeline_parallel", "stage", "stages"})
_Unsharded = dict[str, torch.Tensor]


class _EntryDigest(NamedTuple):
    structure: int
    """The hash of the names, types and shapes."""
    trained: int
    """The hash of the parameters or optimizer tensors that are not sharded."""
    rest: int
    """The hash of the tree, and of the other tensors that are not sharded."""


def gather_whole_files(states: Sequence[EntryState]) -> None:
    """Gather the tensors of each file that must stay whole, such as an adapter's. This is a collective."""
    for state in states:
        if names := dict.fromkeys(name for file in state.weight_files if file.whole for name in file.tensors.values()):
            state.tensors = {**state.tensors, **{name: gathered(state.tensors[name]) for name in names}}


def find_rank_local(states: Sequence[EntryState], app_state: AppState, channel: Channel) -> dict[str, set[str]]:
    """Find the entries in which this rank differs from rank 0, each with the tensors that it must store itself.

    Every byte counts, even under DDP: it averages gradients, and a forward pass, a hook or a local step can still
    change any part of a tensor on one rank.
    """
    mutated = app_state.mutated_in_forward()
    by_name = {state.name: state for state in states if state.role != "files"}
    splits = {name: _split(state, mutated) for name, state in by_name.items()}
    mine = {name: _digest(state, *splits[name]) for name, state in by_name.items()}
    first = channel.gather_broadcast(mine, lambda digests: digests[0])
    if odd := sorted(first.keys() ^ mine.keys()):
        raise CheckpointError(f"Every rank's state must have the same entries; only some have {listed(odd)}.")
    rank_local = {}
    for name, ours in mine.items():
        if ours == (theirs := first[name]):
            continue
        if by_name[name].role == "weights" and ours.structure != theirs.structure:
            raise CheckpointError(
                f"state[{name!r}] has other tensors here than on rank 0. restpoint does not support "
                "pipeline parallelism, or a model that is split by hand into unequal parts."
            )
        trained, rest = splits[name]
        same_training = (ours.structure, ours.trained) == (theirs.structure, theirs.trained)
        rank_local[name] = set(rest) if same_training else {*trained, *rest}
    return rank_local


def compare_replicas(groups: Mapping[ReplicaGroup, Iterable[torch.Tensor]], channel: Channel) -> list[str]:
    """Compare every byte of the shards that several ranks hold, of which a checkpoint has room for only one copy.

    Return the entries whose declared replicas have drifted apart. Shards that differ and were never declared to be
    replicas may be parts of the model, so for those it raises CheckpointError on every rank.
    """

    def differences(digests_by_rank: list[dict[ReplicaGroup, int]]) -> dict[ReplicaGroup, tuple[int, int]]:
        seen: dict[ReplicaGroup, tuple[int, int]] = {}
        found: dict[ReplicaGroup, tuple[int, int]] = {}
        for rank, digests in enumerate(digests_by_rank):
            for group, digest in digests.items():
                first_rank, first = seen.setdefault(group, (rank, digest))
                if digest != first:
                    found.setdefault(group, (first_rank, rank))
        return found

    differing = channel.gather_broadcast({group: digest_of(held) for group, held in groups.items()}, differences)
    for group, (one, other) in differing.items():
        if not group.declared:
            raise CheckpointError(
                f"state[{group.entry!r}] cannot be saved: ranks {one} and {other} hold the same shards of "
                "tensors with the same names, but their values differ, so a checkpoint would lose one rank's. "
                "Nothing was saved. restpoint does not support pipeline parallelism. Experts that differ "
                "between ranks must be sharded along a mesh dimension of their own."
            )
    return sorted({group.entry for group in differing})


def refuse_pipeline_stages(states: Sequence[EntryState]) -> None:
    """Raise CheckpointError if parameters are trained on a sub-mesh that leaves out a pipeline dimension.

    Stages that are built from one seed start equal, so comparing them would refuse them only after a step.
    """
    for state in states:
        owners = (t.owner for t in state.tensors.values() if isinstance(t, GlobalTensor) and t.requires_grad)
        for mesh in {owner.device_mesh for owner in owners if owner is not None and hasattr(owner, "device_mesh")}:
            root = mesh._get_root_mesh()
            for name, size in zip(root.mesh_dim_names or (), root.shape, strict=False):
                if name.lower() in _PIPELINE_DIMENSIONS and size > 1 and mesh.size() * size <= root.size():
                    raise CheckpointError(
                        f"state[{state.name!r}] cannot be saved: it is sharded within one of the {size} stages of "
                        f"the mesh dimension {name!r}, and restpoint does not support pipeline parallelism."
                    )


def _split(state: EntryState, mutated_in_forward: Collection[int]) -> tuple[_Unsharded, _Unsharded]:
    """Split the unsharded tensors into those that only an optimizer step changes, and the rest."""
    trained: _Unsharded = {}
    rest: _Unsharded = {}
    for name, tensor in state.tensors.items():
        if not isinstance(tensor, GlobalTensor) and name not in state.aliases:
            learns = state.role == "optimizer" or (state.role == "weights" and name not in state.buffers)
            (trained if learns and id(tensor) not in mutated_in_forward else rest)[name] = tensor
    return trained, rest


def _digest(state: EntryState, trained: _Unsharded, rest: _Unsharded) -> _EntryDigest:
    shapes = repr([(name, tensor.dtype, *tensor.shape) for name, tensor in state.tensors.items() if name[:1] != "/"])
    tree = xxhash.xxh3_64_intdigest(msgspec.json.encode(state.tree))
    return _EntryDigest(
        xxhash.xxh3_64_intdigest(shapes.encode()), digest_of(trained.values()), digest_of(rest.values(), seed=tree)
    )

"""Finds out what the ranks hold alike. That is written once, and whatever differs is rank-local or refused."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch
import xxhash

from restpoint._dist.group import Channel
from restpoint._errors import CheckpointError
from restpoint._format.blobs import BLOCK
from restpoint._log import listed
from restpoint._save.balance import ReplicaGroup
from restpoint._state.app_state import AppState
from restpoint._state.entry import EntryState
from restpoint._torch.shards import GlobalTensor, gathered
from restpoint._torch.tensors import flat_bytes

_SAMPLE = 256
_Tensors = dict[str, torch.Tensor]


class _EntryDigest(NamedTuple):
    structure: int
    """The hash of the names, types and shapes."""
    trained: int
    """The hash of the parameters or optimizer tensors. DDP keeps them equal, so under it their first bytes do."""
    rest: int
    """The hash of the tree, and of every byte of the other tensors that are not sharded."""


def gather_whole_files(states: Sequence[EntryState]) -> None:
    """Gather the tensors of each file that must stay whole, such as an adapter's. This is a collective."""
    for state in states:
        if names := dict.fromkeys(name for file in state.weight_files if file.whole for name in file.tensors.values()):
            state.tensors = {**state.tensors, **{name: gathered(state.tensors[name]) for name in names}}


def find_rank_local(states: Sequence[EntryState], app_state: AppState, channel: Channel) -> dict[str, set[str]]:
    """Find the entries in which this rank differs from rank 0, each with the tensors that it must store itself."""
    synchronized, mutated = app_state.synchronized(), app_state.mutated_in_forward()
    by_name = {state.name: state for state in states if state.role != "files"}
    splits = {name: _split(state, mutated) for name, state in by_name.items()}
    mine = {name: _digest(state, *splits[name], sample=name in synchronized) for name, state in by_name.items()}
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


def require_equal_replicas(groups: Mapping[ReplicaGroup, Iterable[torch.Tensor]], channel: Channel) -> None:
    """Compare every byte of the shards that several ranks hold, and raise CheckpointError on all if they differ.

    Only one copy of a shard is written, and the format has no place for a second one that differs.
    """

    def compare(digests_by_rank: list[dict[ReplicaGroup, int]]) -> str | None:
        seen: dict[ReplicaGroup, tuple[int, int]] = {}
        for rank, digests in enumerate(digests_by_rank):
            for group, digest in digests.items():
                first_rank, first = seen.setdefault(group, (rank, digest))
                if digest != first:
                    return (
                        f"state[{group[0]!r}] cannot be saved: ranks {first_rank} and {rank} hold the same shards of "
                        "tensors with the same names, but their values differ, so a checkpoint would lose one rank's. "
                        "Nothing was saved. restpoint does not support pipeline parallelism. Experts that differ "
                        "between ranks must be sharded along a mesh dimension of their own."
                    )
        return None

    mine = {group: _hash(tensors) for group, tensors in groups.items()}
    if problem := channel.gather_broadcast(mine, compare):
        raise CheckpointError(problem)


def _split(state: EntryState, mutated_in_forward: Collection[int]) -> tuple[_Tensors, _Tensors]:
    """Split the unsharded tensors into those that only an optimizer step changes, and the rest."""
    trained: _Tensors = {}
    rest: _Tensors = {}
    for name, tensor in state.tensors.items():
        if not isinstance(tensor, GlobalTensor) and name not in state.aliases:
            learns = state.role == "optimizer" or (state.role == "weights" and name not in state.buffers)
            (trained if learns and id(tensor) not in mutated_in_forward else rest)[name] = tensor
    return trained, rest


def _digest(state: EntryState, trained: _Tensors, rest: _Tensors, *, sample: bool) -> _EntryDigest:
    shapes = repr([(name, tensor.dtype, *tensor.shape) for name, tensor in state.tensors.items() if name[:1] != "/"])
    tree = xxhash.xxh3_64_intdigest(msgspec.json.encode(state.tree))
    return _EntryDigest(
        xxhash.xxh3_64_intdigest(shapes.encode()),
        _hash(trained.values(), most=_SAMPLE if sample else None),
        _hash(rest.values(), seed=tree),
    )


def _blocks(tensor: torch.Tensor, most: int | None) -> Iterable[torch.Tensor]:
    size = tensor.nbytes if most is None else min(most, tensor.nbytes)
    return (part for start in range(0, size, BLOCK) for part in flat_bytes(tensor, start, min(size, start + BLOCK)))


def _hash(tensors: Iterable[torch.Tensor], *, most: int | None = None, seed: int = 0) -> int:
    """Hash the tensors' bytes, or the first `most` of each. Small parts leave a device together, to save waits."""
    digest = xxhash.xxh3_64(seed=seed)
    waiting: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    held = 0

    def drain() -> None:
        for parts in waiting.values():
            digest.update(torch.cat(parts).cpu().numpy().data)
        waiting.clear()

    for part in (part for tensor in tensors for part in _blocks(tensor, most)):
        if part.is_cpu:
            digest.update(part.numpy().data)
            continue
        waiting[part.device].append(part)
        if (held := held + len(part)) >= BLOCK:
            drain()
            held = 0
    drain()
    return digest.intdigest()

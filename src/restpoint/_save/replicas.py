"""Finds what differs between ranks. What all hold alike is written once; a rank stores the rest as its own."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import torch
import xxhash

from restpoint._dist.group import Channel
from restpoint._errors import CheckpointError
from restpoint._format.blobs import BLOCK
from restpoint._log import listed
from restpoint._state.entry import EntryState
from restpoint._torch.tensors import flat_bytes, is_sharded

_SAMPLE = 256


class _EntryDigest(NamedTuple):
    structure: int
    trained: int
    """Of the parameters or optimizer tensors. Under DDP, which keeps them equal, only of their first bytes."""
    rest: int
    """Of the tree, and of every byte of the other tensors."""


def gather_whole_files(captures: Sequence[EntryState]) -> None:
    """An adapter is small, and its library loads no shards. This is a collective, on the training thread."""
    for capture in captures:
        for source in dict.fromkeys(s for file in capture.weight_files if file.whole for s in file.tensors.values()):
            if is_sharded(tensor := capture.tensors[source]):
                capture.tensors[source] = tensor.detach().full_tensor()  # type: ignore[attr-defined]


def find_own(captures: Sequence[EntryState], synchronized: set[str], channel: Channel) -> dict[str, set[str]]:
    """For each entry that this rank does not hold as rank 0 does, the tensors that it must store itself."""
    mine = {
        capture.name: _digest(capture, sample=capture.name in synchronized)
        for capture in captures
        if capture.role != "files"
    }
    first = channel.gather_broadcast(mine, lambda digests: digests[0])
    if odd := sorted(first.keys() ^ mine.keys()):
        raise CheckpointError(f"Every rank's state must have the same entries; only some have {listed(odd)}.")
    own = {}
    for capture in captures:
        ours, theirs = mine.get(capture.name), first.get(capture.name)
        if ours is None or theirs is None or ours == theirs:
            continue
        if capture.role == "weights" and ours.structure != theirs.structure:
            raise CheckpointError(
                f"state[{capture.name!r}] has other tensors here than on rank 0. restpoint does not support "
                "pipeline parallelism, or shards that are not DTensors."
            )
        trained, rest = _split(capture)
        own[capture.name] = set(rest) if ours[:2] == theirs[:2] else {*trained, *rest}
    return own


def _split(capture: EntryState) -> tuple[list[str], list[str]]:
    trained: list[str] = []
    rest: list[str] = []
    for name, tensor in capture.tensors.items():
        if not is_sharded(tensor) and name not in capture.ties:
            learns = capture.role == "optimizer" or (capture.role == "weights" and name not in capture.buffers)
            (trained if learns else rest).append(name)
    return trained, rest


def _digest(capture: EntryState, *, sample: bool) -> _EntryDigest:
    trained, rest = _split(capture)
    shapes = repr([(name, tensor.dtype, *tensor.shape) for name, tensor in capture.tensors.items() if name[:1] != "/"])
    samples = (
        part for t in map(capture.tensors.__getitem__, trained) for part in _parts(t, _SAMPLE if sample else t.nbytes)
    )
    values = (part for t in map(capture.tensors.__getitem__, rest) for part in _parts(t, t.nbytes))
    tree = xxhash.xxh3_64_intdigest(msgspec.json.encode(capture.tree))
    return _EntryDigest(xxhash.xxh3_64_intdigest(shapes.encode()), _hash(samples, 0), _hash(values, tree))


def _parts(tensor: torch.Tensor, most: int) -> Iterable[torch.Tensor]:
    size = min(most, tensor.nbytes)
    return (part for start in range(0, size, BLOCK) for part in flat_bytes(tensor, start, min(size, start + BLOCK)))


def _hash(parts: Iterable[torch.Tensor], seed: int) -> int:
    """Small parts leave a device together, since each transfer waits for it."""
    digest = xxhash.xxh3_64(seed=seed)
    waiting: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    held = 0

    def drain() -> None:
        for group in waiting.values():
            digest.update(torch.cat(group).cpu().numpy().data)
        waiting.clear()

    for part in parts:
        if part.is_cpu:
            digest.update(part.numpy().data)
            continue
        waiting[part.device].append(part)
        if (held := held + len(part)) >= BLOCK:
            drain()
            held = 0
    drain()
    return digest.intdigest()

"""Computes the evaluation weights of a run with a schedule-free optimizer.

Such an optimizer trains at a point y between its iterate z and their average x. Its result is x, to which
`optimizer.eval()` moves the parameters. A checkpoint that is saved in training holds y, and z in the optimizer's state.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from restpoint._adapters.details import details_of
from restpoint._adapters.names import LIVE, PEFT_PREFIX, TRAINED, name_in_base, peft_spelling
from restpoint._errors import CheckpointError
from restpoint._export.select import WeightChoice
from restpoint._format.blobs import MemorySource, blob_at
from restpoint._format.layouts import Layout
from restpoint._format.manifest import MANIFEST, read_manifest
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.tensors import Region, Shape, StoredChunk, StoredTensor, same_bits, tiles
from restpoint._log import log
from restpoint._stores import HubStore

_TILE_SIZE = 2 << 20
_NAME = re.compile("schedule_?free|^SPlus$", re.IGNORECASE)


class _Move(NamedTuple):
    """The move of one parameter to `lerp(parameter, end, weight) * scale`."""

    end: StoredTensor
    weight: float
    scale: float = 1.0


class _UnknownError(Exception):
    """The checkpoint does not say how to reach the evaluation weights. The message says what is lacking."""


class StoredOptimizer(NamedTuple):
    """An optimizer's state dict, with its class where the checkpoint records that."""

    kind: str
    state: Mapping[str, Any]

    @property
    def groups(self) -> list[Mapping[str, Any]]:
        groups = self.state.get("param_groups")
        return [group for group in groups if isinstance(group, Mapping)] if isinstance(groups, list) else []

    @property
    def parameters(self) -> list[str]:
        """Its parameters as `entry.name`, which only restpoint's own checkpoints record."""
        return [
            name for group in self.groups for name in group.get("params", ()) if self.kind and isinstance(name, str)
        ]


def optimizer_states(reader: Reader) -> list[StoredOptimizer]:
    """Read each optimizer's state, without the values of its tensors. One on the Hub is not downloaded for this."""
    found = []
    for entry in reader.entries.values():
        kind = str(entry.details.get("class", ""))
        if (entry.role == "optimizer" or _NAME.search(kind)) and not isinstance(reader.store, HubStore):
            try:
                state = entry.value()
            except CheckpointError as error:
                log.info(f"The weights are exported although {entry.name} cannot be read. {error}")
                state = None
            found.append(StoredOptimizer(kind, state if isinstance(state, Mapping) else {}))
    return found


def evaluation_weights(
    reader: Reader, optimizers: Sequence[StoredOptimizer], choice: WeightChoice
) -> tuple[StoredEntry, bool | None]:
    """Return a set as `optimizer.eval()` would leave it, and whether that was possible.

    The answer is None unless a schedule-free optimizer was in training mode. If it is False, a warning says why.
    """
    entry = choice.entry
    if choice.is_ema:
        return entry, None
    try:
        if reader.stripped and any(map(_has_evaluation_mode, _stripped_classes(reader))):
            raise _UnknownError("the checkpoint was stripped of its training state")
        prefix = f"{choice.path or entry.name}."
        moves = {name: move for optimizer in optimizers for name, move in _moves_of(optimizer, prefix)}
        tensors = _moved(entry, moves) if moves else None
    except _UnknownError as cause:
        log.warning(
            f"The run has a schedule-free optimizer, and the evaluation weights of {entry.name} cannot be computed: "
            f"{cause}. Unless optimizer.eval() was called before this save, these are its training weights, which are "
            "worse. To be sure, restore the checkpoint, call optimizer.eval(), and save the model."
        )
        return entry, False
    if tensors is None:
        return entry, None
    log.info(f"The optimizer is schedule-free, so {entry.name} is taken as optimizer.eval() would leave it.")
    return dataclasses.replace(entry, tensors=tensors), True


def _has_evaluation_mode(kind: str) -> bool:
    return bool(_NAME.search(kind)) and "Closure" not in kind  # With a closure, it is at y only within a step.


def _stripped_classes(reader: Reader) -> list[str]:
    manifest = read_manifest(blob_at(reader.store, MANIFEST))
    return [str(record.details.get("class")) for record in manifest.contents.entries if record.role != "weights"]


def _moves_of(optimizer: StoredOptimizer, prefix: str) -> Iterator[tuple[str, _Move]]:
    """Yield the move of each parameter whose name has this prefix, under the rest of its name."""
    kind, groups = optimizer.kind, optimizer.groups
    if not _has_evaluation_mode(kind):
        is_ours = not optimizer.parameters or any(name.startswith(prefix) for name in optimizer.parameters)
        if is_ours and any(group.get("train_mode") is True for group in groups):
            raise _UnknownError(f"restpoint does not know {kind or 'which of its parameters is which'}")
        return
    if optimizer.state.get("train_mode") is False:
        return
    if not groups or not all("train_mode" in group for group in groups):
        raise _UnknownError(f"the saved state of {kind} does not give its momentum")
    for group in (group for group in groups if group["train_mode"]):
        for name in (name for name in group["params"] if name.startswith(prefix)):
            if own := optimizer.state["state"].get(name):
                yield name.removeprefix(prefix), _move_of(kind, group, own)


def _move_of(kind: str, group: Mapping[str, Any], own: Mapping[str, Any]) -> _Move:
    momentum = group["betas"][0] if "betas" in group else group.get("momentum")
    if isinstance(own.get("x"), StoredTensor):
        return _Move(own["x"], 1.0)
    if isinstance(own.get("ema"), StoredTensor) and "ema_rate" in group and "step" in group:
        return _Move(own["ema"], 1.0, 1 / (1 - group["ema_rate"] ** group["step"]))
    if isinstance(own.get("z"), StoredTensor) and isinstance(momentum, float) and momentum > 0:
        return _Move(own["z"], 1 - 1 / momentum)
    raise _UnknownError(f"restpoint does not know the state of {kind}")


def _moved(entry: StoredEntry, moves: Mapping[str, _Move]) -> dict[str, StoredTensor]:
    """Apply each move to its tensor, under all of that tensor's tied names."""
    if any(name.startswith(LIVE) for name in entry.tensors):
        raise _UnknownError("the adapter's file is computed from its parameters")
    is_peft = entry.layout in (Layout.PEFT, Layout.DIFFUSERS_LORA)
    stored = {_spelled(name) if is_peft else name: tensor for name, tensor in entry.tensors.items()}
    moved = {}
    for name, move in moves.items():
        tensor = next(filter(None, map(stored.get, _names_in_file(entry, name) if is_peft else [name])), None)
        if tensor is None or tensor.shape != move.end.shape:
            raise _UnknownError(f"the weights have no tensor that fits the optimizer's {name}")
        chunks = [_moved_chunk(tensor, move, region) for region in tiles(tensor.shape, tensor.dtype.size, _TILE_SIZE)]
        moved[tensor] = dataclasses.replace(tensor, chunks=chunks)
    # A tie that the library would not make again on loading is stored under each name, and optimized under one.
    if rest := [t for t in entry.tensors.values() if t not in moved and not t.buffer and t.count]:
        shapes = {tensor.shape for tensor in rest}
        firsts = {_sample(tensor): tensor for tensor in moved if tensor.shape in shapes}
        for tensor in rest if firsts else ():
            if (first := firsts.get(_sample(tensor))) and same_bits(first, tensor):
                moved[tensor] = moved[first]
    return {name: moved.get(tensor, tensor) for name, tensor in entry.tensors.items()}


def _sample(tensor: StoredTensor) -> tuple[Shape, bytes]:
    return tensor.shape, tensor.read_bits(next(tiles(tensor.shape, tensor.dtype.size, 1 << 12))).tobytes()


def _spelled(name: str) -> str:
    """Spell a live or a stored name of PEFT's without the prefix that only some ways of attaching an adapter add."""
    return peft_spelling(name).replace(PEFT_PREFIX, "", 1)


def _names_in_file(entry: StoredEntry, live: str) -> list[str]:
    """List the names that a live parameter may have in an adapter's entry, where no name holds the adapter's own."""
    details, parts = details_of(entry), live.split(".")
    other = next((name for name in details.adapters or () if name in parts), None)
    dropped = (other or details.adapter or "default", "modules_to_save")
    name = _spelled(".".join(part for part in parts if part not in dropped))
    return [f"{other}/{name}"] if other else [name, TRAINED + name_in_base(name)]


def _moved_chunk(tensor: StoredTensor, move: _Move, region: Region) -> StoredChunk:
    # torch does the arithmetic, so that it rounds as it does for the optimizer.
    from restpoint._torch.tensors import as_bits, from_bits

    def values() -> memoryview:
        own, end = (from_bits(each.read_bits(region), each.dtype) for each in (tensor, move.end))
        return as_bits(own.lerp_(end.to(own.dtype), move.weight).mul_(move.scale)).reshape(-1).view(np.uint8).data

    size = math.prod(region.shape) * tensor.dtype.size
    return StoredChunk(region, MemorySource(values, size).blob("evaluation weights"), 0)

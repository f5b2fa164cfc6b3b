"""The weights in a training engine's shards, and their place beside a consolidated model of the same step."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from restpoint._adapters.detect import adapter_layout
from restpoint._adapters.names import peft_spelling
from restpoint._foreign.base import ForeignEntry
from restpoint._foreign.containers import Container
from restpoint._foreign.folder import Folder
from restpoint._foreign.weights import described_weights
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import MASTERS_OF
from restpoint._format.renaming import renamed
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log

_ADAPTER_NAME = re.compile(r"\.lora_[AB]\.([^.]+)\.weight$")


def sharded_weights(folder: Folder, at: str, name: str, state: Mapping[str, object], shards: Container) -> ForeignEntry:
    """Make a set of weights from a live model's state dict, with the config that lies in `at`."""
    entry = described_weights(folder, at, name, state, [shards], adapter_layout(state))
    if entry.layout == Layout.PEFT and len(_adapters_in(entry.tensors)) == 1:
        entry.tensors = _as_in_peft_file(entry.tensors)
    return entry


def beside_consolidated(
    consolidated: ForeignEntry | None, sharded: ForeignEntry, trained: Collection[StoredTensor]
) -> Iterator[ForeignEntry]:
    """Yield the default set of weights and then, if that is the consolidated one, the shards' set as its masters.

    `trained` has the tensors of the shards' set that an optimizer updates.
    """
    if consolidated is None:
        yield sharded
        return
    is_hollow = is_placeholder(consolidated)
    if not traits_of(consolidated.layout).whole_model:
        tensors = _as_in_peft_file({name: tensor for name, tensor in sharded.tensors.items() if tensor in trained})
        # A trained tensor may have further names, of which the adapter's file has only one.
        placed = {name: tensor for name, tensor in tensors.items() if name in consolidated.tensors or is_hollow}
        if lost := [name for name, tensor in tensors.items() if tensor not in placed.values()]:
            log.warning("The masters of %s are not read, since its file has no %s.", consolidated.name, listed(lost))
            yield consolidated
            return
        kept = {name: tensor for name, tensor in consolidated.tensors.items() if tensor.count}
        details = consolidated.details | sharded.details
        sharded = replace(consolidated, tensors=kept | placed, details=details, containers=sharded.containers)
    if is_hollow:
        yield replace(sharded, name=consolidated.name, containers=[*sharded.containers, *consolidated.containers])
        return
    yield consolidated
    name = "masters" if consolidated.name == "model" else f"{consolidated.name}_masters"
    yield replace(sharded, name=name, details=sharded.details | {MASTERS_OF: consolidated.name})


def is_placeholder(weights: ForeignEntry) -> bool:
    """Tell whether a file of weights was written without gathering them, so that it has no matrix with values."""
    shapes = [tensor.shape for tensor in weights.tensors.values()]
    return not shapes or ((0,) in shapes and not any(len(shape) > 1 for shape in shapes))


def _adapters_in(names: Collection[str]) -> set[str]:
    return {found[1] for name in names if (found := _ADAPTER_NAME.search(name))}


def _as_in_peft_file(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Take the adapter's name out of a live PEFT model's names, as `save_pretrained` does."""
    adapters = _adapters_in(tensors)
    dropped = ("modules_to_save", adapters.pop() if len(adapters) == 1 else "default")
    return renamed(
        tensors, lambda name: peft_spelling(".".join(p for p in name.split(".") if p not in dropped)), "The adapter"
    )

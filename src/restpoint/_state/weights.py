"""What all entries of weights share: splitting a state dict, and describing its parts for a save."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from restpoint._format.renaming import renamed
from restpoint._state.entry import Entry, EntryState, WeightFile
from restpoint._state.strides import stride_details
from restpoint._torch.shards import LiveTensor
from restpoint._torch.tensors import TiedTensorIndex
from restpoint._torch.trees import encode_tree
from restpoint._torch.wrappers import bare_name


class BareNames(dict[str, str]):
    """Maps the state-dict keys of one module to their names without wrappers. Each is worked out once."""

    def __init__(self, module: torch.nn.Module, stand_ins: Mapping[int, torch.Tensor] | None = None) -> None:
        """`stand_ins` are those of the module's entry."""
        super().__init__()
        self._module, self._stand_ins = module, {} if stand_ins is None else stand_ins

    def __missing__(self, key: str) -> str:
        return self.setdefault(key, bare_name(self._module, key))

    def split(self, state_dict: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Split a state dict, by bare name, into its tensors and its extra state, whose shape and type may change."""
        tensors, extra = {}, {}
        for key, value in state_dict.items():
            name = self[key]
            if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
                tensors[name] = self._stand_ins.get(id(value), value)
            else:
                extra[name] = value
        if len(tensors) + len(extra) < len(state_dict):
            renamed(state_dict, self.__getitem__, type(self._module).__name__)
        return tensors, extra


def find_aliases(tensors: Mapping[str, LiveTensor]) -> dict[str, str]:
    """Map each later name of a tied tensor to its first name."""
    index = TiedTensorIndex()
    return {name: first for name, tensor in tensors.items() if (first := index.first_name(tensor, name)) != name}


def weights_state(
    entry: Entry,
    tensors: Mapping[str, LiveTensor],
    extra: Mapping[str, Any],
    *,
    layout: str,
    weight_files: str | Iterable[WeightFile],
    aliases: Mapping[str, str],
    buffers: Collection[str],
    details: dict[str, Any],
    files: Mapping[str, bytes] | None = None,
) -> EntryState:
    """Describe a module's tensors and extra state for a save.

    `weight_files` is the name of one file that takes every tensor but the aliases, or else the files themselves.
    The keys of those and of `files` start from the entry's folder.
    """
    if isinstance(weight_files, str):
        weight_files = [WeightFile(weight_files, {name: name for name in tensors if name not in aliases})]
    prefix = f"{entry.folder}/" if entry.folder else ""
    # The slash sets the tensors inside extra state apart from the weights.
    tree, inner = encode_tree(dict(extra), entry.name, prefix="/") if extra else (None, {})
    return EntryState(
        entry.name,
        entry.role,
        {**tensors, **inner} if inner else tensors,
        tree,
        [WeightFile(prefix + file.key, file.tensors, file.metadata, file.whole) for file in weight_files],
        {prefix + key: data for key, data in (files or {}).items()},
        dict(aliases),
        {*buffers, *inner},
        str(layout),
        entry.folder,
        details | stride_details({name: tensors[name] for name in buffers if name in tensors} | inner),
    )

"""Lightning's checkpoint, which is one dict, as entries: its weights where every tool finds them, and the rest."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from restpoint._dist.group import ProcessGroup
from restpoint._errors import MismatchError
from restpoint._format.reader import StoredEntry
from restpoint._native.reader import NativeReader
from restpoint._restore.restore import restore
from restpoint._state.entry import MAIN, Entry, EntryState, WeightFile
from restpoint._state.objects import ValueEntry
from restpoint._state.plan import RestorePlan
from restpoint._torch.tensors import TiedTensorIndex, unsavable
from restpoint._torch.trees import encode_tree

_REST = "lightning"
_SETTINGS = ("hyper_parameters", "datamodule_hyper_parameters")
_SETTINGS_TYPES = ("hparams_type", "datamodule_hparams_type")


class _StateDictEntry(Entry):
    """A module's `state_dict()`, without the module."""

    role = "weights"

    def __init__(self, name: str, key: str, values: Mapping[str, Any], buffers: Collection[str] = ()) -> None:
        super().__init__(name)
        self.key, self.values, self._buffers = key, values, buffers

    def capture(self) -> EntryState:
        tensors = {name: x for name, x in self.values.items() if isinstance(x, torch.Tensor) and not unsavable(x)}
        firsts = TiedTensorIndex()
        ties = {name: first for name, x in tensors.items() if (first := firsts.first_name(x, name)) != name}
        extra = {name: value for name, value in self.values.items() if name not in tensors}
        tree, inner = encode_tree(extra, self.key, prefix="/") if extra else (None, {})
        file = WeightFile(f"{self.folder}/model.safetensors".lstrip("/"), {n: n for n in tensors if n not in ties})
        return EntryState(
            self.name,
            self.role,
            tensors | inner,
            tree,
            [file],
            ties=ties,
            buffers={name for name in tensors if name in self._buffers} | set(inner),
            layout="module",
            folder=self.folder,
            # A module reads its version from there, to tell an old state_dict from a new one.
            details={"key": self.key, "versions": dict(getattr(self.values, "_metadata", {}))},
        )

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        values: Any = _StateDict(plan.build(self.name, {**saved.tensors, **(saved.value() or {})}))
        values._metadata = saved.details["versions"] or None
        self.values = values


class _StateDict(dict[str, Any]):
    """A dict that can carry `_metadata`."""


def as_state(checkpoint: Mapping[str, Any], buffers: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The state to save, and the hyperparameters that are left out because they are not plain data."""
    state: dict[str, Any] = {}
    rest, left_out = {}, []
    for key, value in checkpoint.items():
        name = MAIN if key == "state_dict" and MAIN not in checkpoint else key
        if _are_weights(key, value):
            state[name] = _StateDictEntry(name, key, value, buffers)
        elif key in _SETTINGS:
            rest[key] = {name: _plain(setting) for name, setting in value.items() if _is_plain(_plain(setting))}
            left_out += [name for name in value if name not in rest[key]]
        elif key not in _SETTINGS_TYPES:
            rest[key] = value
    return state | {_REST: rest}, left_out


def read_checkpoint(reader: NativeReader) -> dict[str, Any]:
    """Every byte is checked."""
    if _REST not in reader.entries:
        raise MismatchError(
            f"{reader.location} was not saved through Lightning, or keeps only weights. To load it: "
            "restpoint.open(path).restore({'model': model})."
        )
    state: dict[str, Any] = {_REST: None}
    weights = {name: _StateDictEntry(name, saved.details["key"], {}) for name, saved in reader.weight_sets().items()}
    restore(reader, {**weights, _REST: ValueEntry(_REST, state)}, ProcessGroup(), scope="everything")
    return {**state[_REST], **{entry.key: entry.values for entry in weights.values()}}


def _are_weights(key: object, value: object) -> bool:
    if not (isinstance(key, str) and key.isidentifier() and isinstance(value, Mapping) and value):
        return False
    # torch marks what a module's state_dict() returns. Fabric's filter and some strategies drop the mark.
    tensors = all(isinstance(name, str) and isinstance(item, torch.Tensor) for name, item in value.items())
    return key not in (_REST, "state", *_SETTINGS) and (key == "state_dict" or hasattr(value, "_metadata") or tensors)


def _plain(value: Any) -> Any:
    """Lightning's AttributeDict and OmegaConf's containers become dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if type(value).__name__ in ("list", "ListConfig") else value


def _is_plain(value: object) -> bool:
    try:
        encode_tree(value, _REST)
    except TypeError:
        return False
    return True

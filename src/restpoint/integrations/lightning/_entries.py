"""Splits Lightning's checkpoint, which is one dict, into entries: weights where every tool finds them, and the rest."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from restpoint._binders import bind_state
from restpoint._dist.group import ProcessGroup
from restpoint._errors import MismatchError
from restpoint._format.layouts import Layout
from restpoint._format.reader import Reader, StoredEntry
from restpoint._restore.restore import restore
from restpoint._state.app_state import AppState
from restpoint._state.entry import MAIN, Entry, EntryState, tree_state
from restpoint._state.plan import RestorePlan
from restpoint._state.terms import CallerTerms
from restpoint._state.weights import find_aliases, weights_state
from restpoint._torch.tensors import unsavable
from restpoint._torch.trees import encode_tree

SHARDED = "sharded"
"""The note which says that the live model and optimizers were saved, each as an entry, by all ranks."""
_REST = "lightning"
_SETTINGS = ("hyper_parameters", "datamodule_hyper_parameters")
_SETTINGS_TYPES = ("hparams_type", "datamodule_hparams_type")
_ON_CPU = torch.empty((), device="cpu")
"""Tensors are loaded to where this is, as Lightning's own plugin loads them, and not to the device that saved them."""
TERMS = CallerTerms(
    target="what Lightning loads", entry="the checkpoint's {name}", on_mismatch="", on_other_base="", on_weights_only=""
)


class _StateDictEntry(Entry):
    """A module's `state_dict()`, without the module."""

    role = "weights"

    def __init__(self, name: str, key: str, values: Mapping[str, Any], buffers: Collection[str] = ()) -> None:
        super().__init__(name)
        self.key, self.values, self._buffers = key, values, buffers

    def capture(self) -> EntryState:
        tensors = {name: x for name, x in self.values.items() if isinstance(x, torch.Tensor) and not unsavable(x)}
        return weights_state(
            self,
            tensors,
            {name: value for name, value in self.values.items() if name not in tensors},
            layout=Layout.MODULE,
            weight_files="model.safetensors",
            aliases=find_aliases(tensors),
            buffers={name for name in tensors if name in self._buffers},
            # A module reads its version from there, to tell an old state_dict from a new one.
            details={"key": self.key, "versions": dict(getattr(self.values, "_metadata", {}))},
        )

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        values: Any = _StateDict(plan.build(self.name, {**saved.tensors, **(saved.value() or {})}, like=_ON_CPU))
        values._metadata = saved.details["versions"] or None
        self.values = values


class RestEntry(Entry):
    """All of the checkpoint that is not weights, with notes on it for the manifest."""

    role = "value"

    def __init__(
        self, value: Any = None, notes: Mapping[str, Any] | None = None, *, reader: Reader | None = None
    ) -> None:
        """With a `reader`, a restore gives every rank what rank 0 saved in that checkpoint."""
        super().__init__(_REST)
        self.value, self._notes, self._reader = value, notes, reader

    def capture(self) -> EntryState:
        state = tree_state(self, self.value, self._notes)
        state.optimizer_state = {name for name in state.tensors if name.startswith("optimizer_states/")}
        return state

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        saved = saved if self._reader is None else self._reader.entries[_REST]
        self.value = plan.build(self.name, saved.value(), like=_ON_CPU)


class _StateDict(dict[str, Any]):
    """A dict that can carry `_metadata`."""


def bind_checkpoint(
    checkpoint: Mapping[str, Any], buffers: Collection[str], notes: Mapping[str, Any]
) -> tuple[AppState, list[str]]:
    """Return the state to save, and the hyperparameters that are left out because they are not plain data."""
    weights = [
        _StateDictEntry(MAIN if key == "state_dict" and MAIN not in checkpoint else key, key, value, buffers)
        for key, value in checkpoint.items()
        if _are_weights(key, value)
    ]
    taken = {entry.key for entry in weights}
    rest, left_out = plain_rest({key: value for key, value in checkpoint.items() if key not in taken})
    return bind_state({}, rng=False, extra=[*weights, RestEntry(rest, notes)]), left_out


def plain_rest(checkpoint: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return a checkpoint without the hyperparameters that are not plain data, and the names of those."""
    rest, left_out = {}, []
    for key, value in checkpoint.items():
        if key in _SETTINGS:
            rest[key] = {name: _plain(setting) for name, setting in value.items() if _is_plain(_plain(setting))}
            left_out += [name for name in value if name not in rest[key]]
        elif key not in _SETTINGS_TYPES:
            rest[key] = value
    return rest, left_out


def notes_of(reader: Reader) -> Mapping[str, Any]:
    """Give the notes that were saved with a checkpoint. Those of release 0.1.0 have none."""
    return reader.entries[_REST].details if _REST in reader.entries else {}


def require_lightning(reader: Reader) -> None:
    if _REST not in reader.entries:
        raise MismatchError(
            f"{reader.location} was not saved through Lightning, or keeps only weights. To load it: "
            "restpoint.open(path).restore({'model': model})."
        )


def read_checkpoint(reader: Reader, *, for_fit: bool = False) -> dict[str, Any]:
    """Read a checkpoint back into the dict that Lightning saved, on the CPU, checking every byte.

    Of one that a sharding strategy saved, this gives the whole weights, and no optimizer.
    """
    require_lightning(reader)
    is_sharded = notes_of(reader).get(SHARDED, False)
    if is_sharded and for_fit:
        raise MismatchError(
            f"{reader.location} was saved under the FSDP or the model-parallel strategy, and only a fit under one of "
            "those can go on from it. To start from its weights, use restpoint's load_from_checkpoint."
        )
    rest = RestEntry()
    sets = {name: reader.weight_set(name) for name in reader.weight_sets()}
    weights = {name: _StateDictEntry(name, saved.details.get("key", "state_dict"), {}) for name, saved in sets.items()}
    restore(
        reader, {**weights, _REST: rest}, ProcessGroup(), scope="given" if is_sharded else "everything", terms=TERMS
    )
    return {**rest.value, **{entry.key: entry.values for entry in weights.values()}}


def _are_weights(key: object, value: object) -> bool:
    if not (isinstance(key, str) and key.isidentifier() and isinstance(value, Mapping) and value):
        return False
    # torch marks what a module's state_dict() returns. Fabric's filter and some strategies drop the mark.
    tensors = all(isinstance(name, str) and isinstance(item, torch.Tensor) for name, item in value.items())
    return key not in (_REST, "state", *_SETTINGS) and (key == "state_dict" or hasattr(value, "_metadata") or tensors)


def _plain(value: Any) -> Any:
    """Turn Lightning's AttributeDict and OmegaConf's containers into dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if type(value).__name__ in ("list", "ListConfig") else value


def _is_plain(value: object) -> bool:
    try:
        encode_tree(value, _REST)
    except TypeError:
        return False
    return True

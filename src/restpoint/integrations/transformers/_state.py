"""The state of a Trainer, and how the files of its subclass find a place beside it."""

import dataclasses
import posixpath
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from typing import Any

from restpoint._binders import BINDERS
from restpoint._data import Resumable
from restpoint._format.layouts import Layout
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import RNG_ENTRY, StoredEntry
from restpoint._hf.models import PretrainedFiles, layout_of
from restpoint._log import listed
from restpoint._state.app_state import AppState
from restpoint._state.entry import MAIN, Entry, EntryState, WeightFile
from restpoint._state.modules import ModuleEntry
from restpoint._state.plan import RestorePlan
from restpoint._state.rng import GlobalRngEntry
from restpoint._stores import store_at
from restpoint._torch.wrappers import bare_name, unwrap
from restpoint.integrations.transformers._companions import COMPANIONS, Companions
from restpoint.integrations.transformers._draft import SubclassFiles
from restpoint.integrations.transformers._record import RECORD

_RESERVED = (MAIN, "optimizer", "scheduler", "scaler", "data", "tokenizer", COMPANIONS, RECORD, RNG_ENTRY)
_OWN_FOLDER = "training_model"
"""Where the model's weights go when a subclass has written others under their name."""
_OTHER_PARTS = "other_parts.safetensors"


def check_extra_state(extra: object) -> None:
    """Raise if `extra_state` is not a dict of further entries."""
    if not isinstance(extra, MutableMapping):
        raise TypeError(f"extra_state must be a dict, such as {{'ema': ema}}; got a {type(extra).__name__}.")
    if taken := [name for name in extra if name in _RESERVED]:
        raise ValueError(f"The Trainer saves {listed(map(repr, taken))} itself. Use another name in extra_state.")


class TrainerAppState(AppState):
    """A Trainer's objects, those of its `extra_state`, and the files that its subclass wrote for the next save."""

    def __init__(self, trainer: Any, data: Resumable, extra: MutableMapping[str, Any], record: Entry) -> None:
        check_extra_state(extra)
        self.model = unwrap(trainer.model)
        self.tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        self.companions = Companions(trainer, [self.model, *extra.values()])
        self.subclass_files = SubclassFiles()
        self.weights_left = False
        """Whether the resume has left the model's weights for the subclass to load."""
        self._pretrained: dict[str, PretrainedFiles] = {}
        # Under DDP only the wrapper shows that the ranks hold the same weights. DeepSpeed's holds the weights.
        is_wrapped = trainer.is_deepspeed_enabled or unwrap(trainer.model_wrapped) is self.model
        own = {
            MAIN: trainer.model_wrapped if is_wrapped else trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "data": data,
            "tokenizer": self.tokenizer,
            COMPANIONS: self.companions,
        }
        # A restore puts plain values into the first of these, which is the user's own dict.
        state = ChainMap(extra, {name: value for name, value in own.items() if value is not None})
        super().__init__(state, [Companions.bind, *BINDERS], [record, GlobalRngEntry(state)])

    def written_anyway(self) -> tuple[list[Any], dict[str, Any]]:
        """Give the objects whose `save_pretrained` a save stands in for: those at its top, and parts of the model."""
        whole = [value for value in (self.tokenizer, self.model) if _saves_plainly(value)]
        entry = self.entries()[MAIN]
        if not (isinstance(entry, ModuleEntry) and entry.layout == Layout.MODULE):
            return whole, {}
        modules = {bare_name(self.model, name): part for name, part in self.model.named_modules()}
        if any(hasattr(part, "peft_config") or hasattr(part, "hf_quantizer") for part in modules.values()):
            return whole, {}  # Such a part writes other tensors than it holds.
        parts = {name: part for name, part in modules.items() if layout_of(part) == Layout.TRANSFORMERS}
        return whole, {name: part for name, part in parts.items() if _saves_plainly(part)}

    def let_subclass_load_weights(self) -> None:
        """Leave the weights of a stock checkpoint to the subclass, if it has saved them in a layout of its own."""
        entry = self.entries()[MAIN]
        plan_restore = entry.plan_restore

        def unless_in_another_layout(saved: StoredEntry, plan: RestorePlan) -> None:
            is_stock = store_at(plan.location).size(MANIFEST) is None
            self.weights_left = is_stock and saved.tensors.keys().isdisjoint(entry.parameters())
            return plan.pass_over(saved.tensors.values()) if self.weights_left else plan_restore(saved, plan)

        if isinstance(entry, ModuleEntry):
            entry.plan_restore = unless_in_another_layout  # type: ignore[method-assign]

    def capture(self, *, preview: bool = False) -> list[EntryState]:
        states = {state.name: state for state in super().capture(preview=preview)}
        if not states[COMPANIONS].tensors:
            del states[COMPANIONS]
        theirs = self.subclass_files
        if theirs.parts:
            self._write_as_parts(states[MAIN], theirs.parts)
        if _shares_weight_files(states[MAIN], theirs.keys):
            _move(states[MAIN], _OWN_FOLDER)
        record, taken = states[RECORD], set(theirs.keys)
        for state in states.values() if taken else ():
            if state is not record:
                state.files = {key: data for key, data in state.files.items() if key not in taken}
        record.files = theirs.contents | record.files
        return list(states.values())

    def _write_as_parts(self, state: EntryState, parts: Mapping[str, str]) -> None:
        """Lay the model's tensors out as each part's `save_pretrained` would. Their names in the manifest stay."""
        stored: set[str] = set()
        files, configs = [], dict(state.files)
        for folder, name in parts.items():
            if name not in self._pretrained:
                self._pretrained[name] = PretrainedFiles(self.written_anyway()[1][name])
            names = {key.removeprefix(f"{name}."): key for key in state.tensors if key.startswith(f"{name}.")}
            tensors: dict[str, Any] = {inner: state.tensors[key] for inner, key in names.items()}
            tied = self._pretrained[name].aliases(tensors)
            names = {inner: key for inner, key in names.items() if inner not in tied}
            files.append(WeightFile(posixpath.join(folder, "model.safetensors"), names, {"format": "pt"}))
            stored.update(names.values())
            rendered = self._pretrained[name].configs(tensors.values())
            configs |= {posixpath.join(folder, key): data for key, data in rendered.items()}
        state.aliases = {name: source for name, source in state.aliases.items() if name not in stored}
        rest = {key: key for file in state.weight_files for key in file.tensors.values() if key not in stored}
        state.weight_files, state.files = files + [WeightFile(_OTHER_PARTS, rest)] * bool(rest), configs


def _saves_plainly(value: object) -> bool:
    """Tell whether an object has its library's `save_pretrained`, and not one that may write more."""
    method = getattr(type(value), "save_pretrained", None)
    return method is not None and method.__module__.startswith(("transformers.", "peft."))


def _shares_weight_files(state: EntryState, keys: list[str]) -> bool:
    """Tell whether any of these files is named as the entry's weights are, or would be read together with them."""
    if state.layout == Layout.MODULE and "adapter_config.json" in keys:  # They would be taken for the adapter's base.
        return True
    stems = [file.key.removesuffix(".safetensors") for file in state.weight_files]
    names = tuple(stem + ending for stem in stems for ending in (".safetensors", "-0"))
    return any(key.startswith(names) for key in keys)


def _move(state: EntryState, folder: str) -> None:
    state.folder = folder
    state.weight_files = [dataclasses.replace(file, key=f"{folder}/{file.key}") for file in state.weight_files]
    state.files = {f"{folder}/{key}": data for key, data in state.files.items()}

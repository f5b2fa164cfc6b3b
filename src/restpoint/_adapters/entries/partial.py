"""The entry that saves only what training changes, and binds it to the frozen rest of the model: the base."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from restpoint._adapters.details import AdapterDetails, Settings, details_of
from restpoint._adapters.entries.base_check import filled_by, let_base_grow, live_base, plan_base_check
from restpoint._adapters.entries.configs import LiveConfigs
from restpoint._adapters.entries.history import History
from restpoint._adapters.entries.method_state import METHOD_STATE, MethodState
from restpoint._adapters.entries.origins import find_origin
from restpoint._adapters.entries.split import Split
from restpoint._adapters.files import adapter_files
from restpoint._adapters.fingerprints.base import Base, recorded_base
from restpoint._errors import CheckpointError
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import StoredEntry
from restpoint._format.renaming import renamed
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log
from restpoint._state.entry import Entry, EntryState, WeightFile
from restpoint._state.modules import ModuleEntry
from restpoint._state.plan import RestorePlan
from restpoint._state.weights import BareNames, find_aliases, weights_state
from restpoint._torch.shards import local_values
from restpoint._torch.tensors import unsavable
from restpoint._torch.wrappers import unwrap


class PartialEntry(Entry):
    """What PEFT, LyCORIS and `trainable` share. A subclass says how its model splits into adapter and base."""

    role = "weights"
    layout: Layout

    def __init__(
        self, name: str, module: nn.Module, base: nn.Module, history: History | None = None, subject: str | None = None
    ) -> None:
        """Without a `history`, the entry has its own. `subject` is how the errors of a save call the entry."""
        super().__init__(name)
        self.module: Any = module
        self.base = base
        self._subject = subject or f"state[{name!r}]"
        self._owns_history = history is None
        self._history = history or History()
        self._tracker = self._history.tracker
        self._fingerprints_may_be_stale = bool(self._tracker.fingerprints)
        self._steps_at_start: int | None = None
        self._displaced: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._origin: tuple[str | None, str | None] | None = None
        self._rendered_base: tuple[Base, dict[str, Any]] | None = None
        self._configs = LiveConfigs(base, self._subject)
        self._bare_names = {id(part): BareNames(part, self.stand_ins) for part in (module, base)}
        self._method_state: tuple[int, MethodState] | None = None

    @abstractmethod
    def split(self) -> Split:
        """Sort the live tensors by what a save does with them."""

    def computed(self, split: Split) -> dict[str, torch.Tensor]:
        """Return what a save holds beside the live tensors, or in their place, since its library's file differs."""
        return {}

    def describe(self) -> AdapterDetails:
        """Return the details that are particular to the adapter's library."""
        return AdapterDetails()

    def pair(self, saved: StoredEntry, split: Split, plan: RestorePlan) -> dict[str, StoredTensor]:
        """Return the saved tensors under the names that a save would give them, and report settings that differ."""
        return dict(saved.tensors)

    def saved_settings(self, saved: StoredEntry) -> Mapping[str, Settings | None]:
        """Return the saved settings of each PEFT adapter, by its live name."""
        return {}

    def label(self, name: str) -> str:
        """Spell a tensor's name in the checkpoint as messages and `skip` do."""
        return name

    def origin(self) -> tuple[str | None, str | None]:
        """Return the base's name and revision."""
        self._origin = self._origin or find_origin(self.base)
        return self._origin

    def name_base(self, name: str) -> None:
        """Give the base a name in place of the one that it was loaded by."""
        self._origin = name, None

    def state_of(self, module: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Return the tensors and the extra state of the entry's module or its base, by bare name."""
        return self._bare_names[id(module)].split(module.state_dict(keep_vars=True))

    def held(self) -> dict[str, torch.Tensor]:
        return self.split().by_stored_name()

    def preview(self) -> EntryState:
        """Describe what a save would hold, without counting it as a checkpoint of the run."""
        split = self._observe()
        return self._state(split, self._history.to_save(split))

    def capture(self) -> EntryState:
        """Describe what this save holds, and record that every later one must hold it too."""
        split = self._observe()
        names = self._history.to_save(split)
        state = self._state(split, names)
        if late := self._history.newly_changed(split):
            log.info(f"{self.name}: {listed(late, 3)} changed in this run, and will be saved from now on.")
        self._history.record_save(split, names)
        return state

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        """Plan to fill what was saved, and to check the rest of the model against the recorded base."""
        self._undo_failed_restore()
        if not traits_of(saved.layout).needs_base:
            return self._plan_whole(saved, plan)
        there, here = (traits_of(layout).description for layout in (saved.layout, self.layout))
        if there != here:
            return plan.mismatch(f"{self.name} is {here} here, but {there} in the checkpoint")
        split, tracker, details = self.split(), self._tracker, details_of(saved)
        tracker.changed.clear()
        if self._fingerprints_may_be_stale:
            tracker.forget(tracker.fingerprints)
        self._fingerprints_may_be_stale = True  # A restore that fails midway writes without a sign.
        self._refresh(split)
        tensors = self.pair(saved, split, plan)
        filled = {name for name in split.base if split.stored[name] in tensors}
        live = split.adapter_tensors | {split.stored[name]: split.base[name] for name in split.base if name in filled}
        expected = recorded_base(saved) or Base()
        # Saved weights follow a base that is loaded in another precision.
        recast = any(
            name in split.base and tracker.fingerprints[split.stored[name]].dtype != recorded.dtype
            for name, recorded in expected.fingerprints.items()
        )
        cast, plan.cast = plan.cast, plan.cast or recast
        plan.match(self.name, renamed(tensors, self.label, self.name), renamed(live, self.label, self.name))
        plan.cast = cast
        self._plan_extra(saved, split, plan)
        found = live_base(self.origin(), split, tracker.fingerprints)
        grown = let_base_grow(self.name, expected, found, split, plan)
        plan.lastly(lambda: plan_base_check(self.name, expected, found, split, plan))
        # To an older checkpoint these are a part of the base, which a fallback must find as it was.
        joined = filled.intersection(details.joined or ())
        displaced = (split.base[name] for name in joined if not unsavable(split.base[name]))
        parts = [part.detach() for tensor in displaced for part in local_values(tensor)]
        self._displaced = [(part, part.to("cpu", copy=True)) for part in parts]

        def remember() -> None:
            self._displaced = []
            # The new rows of a frozen tensor are in none of the base's files, so it is saved from now on.
            self._history.record_restore(filled | grown, joined | grown)
            tracker.forget(live)
            tracker.changed |= live.keys() - set(details.unchanged or ())
            # Another entry may have filled more of the base, and will do so again at the next resume.
            tracker.forget(split.stored[name] for name in filled_by(plan, split))
            self._refresh(split)

        return plan.then(self.name, remember)

    def close(self) -> None:
        """Stop tracking changes, unless the history outlives the entry."""
        if self._owns_history:
            self._tracker.stop()

    def _observe(self) -> Split:
        """Split the model, and find what has changed. The first call fixes the state that changes are measured from."""
        split = self.split()
        if self._steps_at_start is None:
            self._steps_at_start = self._tracker.steps
            self._history.record_start(split)
        self._refresh(split)
        return split

    def _refresh(self, split: Split) -> None:
        tensors = split.by_stored_name()
        for name, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise TypeError(f"{self._subject} cannot be saved at {self.label(name)}: {unsavable(tensor)}.")
        self._tracker.refresh(tensors)

    def _state(self, split: Split, names: list[str]) -> EntryState:
        """Describe a save of the adapter and of these tensors of the base."""
        trained = {split.stored[name]: split.base[name] for name in names}
        tensors = split.adapter_tensors | trained
        buffers = {name for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)}
        self._refuse_unfit(tensors, buffers)
        details = self.describe()
        details.model_config, details.generation_config = self._configs.current(split.base.values())
        details.base = self._base_json(split, set(names))
        details.joined = self._history.joined(names) or None
        if self._tracker.steps != self._steps_at_start:
            details.unchanged = sorted(tensors.keys() - buffers - self._tracker.changed)
        tensors |= self.computed(split)
        aliases = find_aliases(trained)
        files = adapter_files(self.layout, (name for name in tensors if name not in aliases), details)
        extra = {name: value for name, value in split.extra.items() if name.endswith("_extra_state")}
        if method_state := self._methods(split).get():
            extra[METHOD_STATE] = method_state
        return weights_state(
            self,
            tensors,
            extra,
            layout=self.layout,
            weight_files=[WeightFile(key, *file, whole=True) for key, file in files.weights.items()],
            aliases=aliases,
            buffers=buffers,
            details=details.to_json(),
            files=files.configs,
        )

    def _refuse_unfit(self, tensors: Mapping[str, torch.Tensor], buffers: set[str]) -> None:
        if tensors.keys() <= buffers:
            raise CheckpointError(
                f"{self._subject} has no tensors to save: none of its parameters needs gradients. Nothing was "
                "written. Unfreeze the part that should train, or name it with modules=[...]."
            )
        for name, tensor in tensors.items():
            if cause := unsavable(tensor):
                raise TypeError(f"{self._subject} cannot be saved at {self.label(name)}: {cause}.")
            if tensor.shape == (0,) and name not in buffers:
                raise CheckpointError(
                    f"{self._subject} cannot be saved: {self.label(name)} is empty, with shape "
                    f"{list(tensor.shape)}, as a sharding engine leaves a parameter. Nothing was written. "
                    "Gather the parameters first, or use FSDP2 (fully_shard)."
                )

    def _base_json(self, split: Split, saved: set[str]) -> dict[str, Any]:
        """Render the record of the base, or reuse the last one, since it seldom changes between saves."""
        base = live_base(self.origin(), split, self._tracker.fingerprints, without=saved)
        if self._rendered_base is None or self._rendered_base[0] != base:
            self._rendered_base = base, base.to_json()
        return self._rendered_base[1]

    def _methods(self, split: Split) -> MethodState:
        """Find the state of PEFT's methods. The search is repeated only after an adapter has been added or removed."""
        size = len(split.base) + len(split.adapter_tensors)
        if self._method_state is None or self._method_state[0] != size:
            self._method_state = size, MethodState(self.module)
        return self._method_state[1]

    def _undo_failed_restore(self) -> None:
        for part, values in self._displaced:
            part.copy_(values)
        self._displaced = []

    def _plan_extra(self, saved: StoredEntry, split: Split, plan: RestorePlan) -> None:
        extra = dict(saved.value() or {})
        method_state = extra.pop(METHOD_STATE, {})
        if not plan.cast:  # Starting weights bring no training state with them.
            self._methods(split).plan_restore(self.name, method_state, self.saved_settings(saved), plan)
        for name, value in extra.items():
            if plan.skips(self.name, name):
                continue
            if name not in split.extra:
                plan.mismatch(f"{self.name}: only the checkpoint has the extra state {name}")
                continue
            owner: Any = self.base
            for part in name.split(".")[:-1]:
                owner = unwrap(getattr(owner, part))
            built = plan.build(f"{self.name}.{name}", value, split.extra[name])
            plan.then(self.name, lambda owner=owner, built=built: owner.set_extra_state(built))  # type: ignore[misc]

    def _plan_whole(self, saved: StoredEntry, plan: RestorePlan) -> None:
        """Plan a restore from a whole model, such as Accelerate saves. What it changes is saved from then on."""
        split, traits = self.split(), traits_of(self.layout)
        self._refresh(split)
        problems = len(plan.problems)
        whole = ModuleEntry(self.name, self.module)
        whole.stand_ins.update(self.stand_ins)
        whole.plan_restore(saved, plan)
        if len(plan.problems) > problems and traits.adapter:
            there = traits_of(saved.layout).description
            plan.mismatch(f"{self.name} is {traits.description} here, but the checkpoint holds {there}")
        plan.then(self.name, lambda: self._tracker.mark_dirty([*split.base.values(), *split.adapter_tensors.values()]))

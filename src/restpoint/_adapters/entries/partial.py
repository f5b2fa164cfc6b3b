"""An entry that saves only what training changes, and binds it to the rest: the base."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from restpoint._adapters.entries.changes import ChangeTracker
from restpoint._adapters.entries.origins import find_origin
from restpoint._adapters.entries.split import Split
from restpoint._adapters.files import place
from restpoint._adapters.fingerprints.base import Base, check_base, recorded_base
from restpoint._adapters.fingerprints.live import is_packed
from restpoint._adapters.fingerprints.match import is_quantised
from restpoint._adapters.parts import LAYOUTS
from restpoint._errors import CheckpointError
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log
from restpoint._state.entry import Entry, EntryState, WeightFile
from restpoint._state.modules import ModuleEntry
from restpoint._state.plan import RestorePlan
from restpoint._stores import join
from restpoint._torch.tensors import identity, local, unsavable
from restpoint._torch.trees import encode_tree
from restpoint._torch.wrappers import bare_name, refuse_other_engines, unwrap

WAIVER = "restpoint.base"
"""The name in `skip` that lets a restore go on with another base."""

_KINDS = {"peft": "a PEFT adapter", "diffusers-lora": "a PEFT adapter", "lycoris": "a LyCORIS network"}


@dataclass
class History:
    """What a run has to remember of a model."""

    watch: ChangeTracker = field(default_factory=ChangeTracker)
    trained: set[str] = field(default_factory=set)
    """The base's tensors that were ever wanted, or came from a checkpoint. They may have been frozen since."""
    first: set[str] | None = None
    """Those of `trained` that every checkpoint of the run holds."""


class PartialEntry(Entry):
    role = "weights"
    layout: str
    waiver_hint = f"To use this base all the same, pass skip=[{WAIVER!r}]"

    def __init__(self, name: str, module: nn.Module, base: nn.Module, history: History | None = None) -> None:
        super().__init__(name)
        refuse_other_engines(name, module)
        self.subject = f"state[{name!r}]"
        self.module: Any = module
        self.base = base
        self._owns_history = history is None
        self._history = history or History()
        self._prints_may_be_stale = bool(self._history.watch.fingerprints)
        self._steps_before: int | None = None
        self._displaced: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._origin: tuple[str | None, str | None] | None = None
        self._record: tuple[Base, dict[str, Any]] | None = None
        self._bare: dict[tuple[int, str], str] = {}

    @abstractmethod
    def split(self) -> Split: ...

    def computed(self, split: Split) -> dict[str, torch.Tensor]:
        """What the adapter's file holds that no live tensor does. It is written, and never read back."""
        return {}

    def describe(self) -> dict[str, Any]:
        """The entry's details, as `_adapters.parts` lists them."""
        return {}

    def pair(self, saved: StoredEntry, split: Split, plan: RestorePlan) -> dict[str, StoredTensor]:
        """The saved tensors under the names that a save would give them now. Reports settings that differ."""
        return dict(saved.tensors)

    def label(self, name: str) -> str:
        """A tensor's name in the checkpoint, as messages and `skip` spell it."""
        return name

    def capture(self) -> EntryState:
        split = self.split()
        self._history.watch.start()
        if self._steps_before is None:
            self._steps_before = self._history.watch.steps
        names = self._to_save(split)
        tensors = split.own | {split.stored[name]: split.base[name] for name in names}
        buffers = {name for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)}
        self._refuse_unfit(tensors, buffers)
        firsts: dict[Hashable, str] = {}
        sources = {name: firsts.setdefault(identity(split.base[name]), name) for name in names}
        ties = {split.stored[name]: split.stored[first] for name, first in sources.items() if name != first}
        details = self.describe() | {"base": self._base_json(split, set(names))}
        if self._history.first is None:
            self._history.first = set(names)
        if joined := [name for name in names if name not in self._history.first]:
            details["joined"] = joined
        if self._history.watch.steps > self._steps_before:
            details["unchanged"] = sorted(tensors.keys() - buffers - self._history.watch.moved)
        tensors |= self.computed(split)
        capture = EntryState(self.name, self.role, tensors, ties=ties, buffers=buffers, details=details)
        capture.layout, capture.folder = self.layout, self.folder
        placement = place(self.layout, (name for name in tensors if name not in ties), details)
        for key, (contents, metadata) in placement.weights.items():
            capture.weight_files.append(WeightFile(join(self.folder, key), contents, metadata, whole=True))
        capture.files = {join(self.folder, key): data for key, data in placement.configs.items()}
        if extra := {name: value for name, value in split.extra.items() if name.endswith("_extra_state")}:
            capture.tree, inner = encode_tree(extra, self.name, prefix="/")
            capture.tensors = tensors | inner
            capture.buffers |= set(inner)
        return capture

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        self._undo_failed_restore()
        if saved.layout not in LAYOUTS:
            return self._plan_whole(saved, plan)
        there, here = (_KINDS.get(layout, "trainable(...)") for layout in (saved.layout, self.layout))
        if there != here:
            return plan.mismatch(f"{self.name} is {here} here, but {there} in the checkpoint")
        split = self.split()
        watch = self._history.watch
        watch.moved.clear()
        if self._prints_may_be_stale:
            watch.forget(list(watch.fingerprints))
        self._prints_may_be_stale = True  # A restore that fails midway writes without a sign.
        self._look(split)
        tensors = self.pair(saved, split, plan)
        filled = {name for name in split.base if split.stored[name] in tensors}
        live = split.own | {split.stored[name]: split.base[name] for name in split.base if name in filled}
        expected = recorded_base(saved) or Base()
        # Saved weights follow a base that is loaded in another precision.
        recast = any(
            name in split.base and watch.fingerprints[split.stored[name]].dtype != known.dtype
            for name, known in expected.fingerprints.items()
        )
        cast, plan.cast = plan.cast, plan.cast or recast
        labelled = {self.label(name): tensor for name, tensor in tensors.items()}
        plan.match(self.name, labelled, {self.label(name): tensor for name, tensor in live.items()})
        plan.cast = cast
        self._plan_extra(saved, split, plan)
        plan.lastly(lambda: self._check_base(expected, split, plan))
        # To an older checkpoint these are a part of the base, which a fallback must find as it was.
        joined = filled.intersection(saved.details.get("joined") or ())
        parts = [local(split.base[name]).detach() for name in joined if not unsavable(split.base[name])]
        self._displaced = [(part, part.to("cpu", copy=True)) for part in parts]
        still = set(saved.details.get("unchanged") or ())

        def remember() -> None:
            self._displaced = []
            self._history.trained |= filled
            self._history.first = filled - joined
            watch.forget(live)
            watch.moved |= {name for name in live if name not in still}
            # Another entry may have filled more of the base, and will do so again at the next resume.
            theirs = {identity(target) for _, target in plan.fills}
            watch.forget(split.stored[name] for name, t in split.base.items() if _is_among(t, theirs))
            self._look(split)

        return plan.then(self.name, remember)

    def close(self) -> None:
        if self._owns_history:
            self._history.watch.stop()

    def state_of(self, module: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """By bare name: a module's tensors, and what else its state dict has."""
        tensors, extra = {}, {}
        for key, value in module.state_dict(keep_vars=True).items():
            name = self._bare.get((id(module), key)) or self._bare.setdefault((id(module), key), bare_name(module, key))
            if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
                tensors[name] = value
            else:
                extra[name] = value
        return tensors, extra

    def _undo_failed_restore(self) -> None:
        for part, values in self._displaced:
            part.copy_(values)
        self._displaced = []

    def _look(self, split: Split) -> None:
        tensors = split.own | {split.stored[name]: tensor for name, tensor in split.base.items()}
        for name, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise TypeError(f"{self.subject} cannot be saved at {self.label(name)}: {unsavable(tensor)}.")
        self._history.watch.look(tensors)

    def _to_save(self, split: Split) -> list[str]:
        history, watch = self._history, self._history.watch
        self._look(split)
        history.trained |= split.wanted
        late = [
            name
            for name, tensor in split.base.items()
            if name not in history.trained and (split.stored[name] in watch.moved or watch.was_stepped(tensor))
        ]
        if late:
            log.info(f"{self.name}: {listed(late, 3)} changed in this run, and will be saved from now on.")
        history.trained.update(late)
        chosen = {id(split.base[name]) for name in history.trained if name in split.base}
        return [name for name, tensor in split.base.items() if id(tensor) in chosen]

    def _refuse_unfit(self, tensors: Mapping[str, torch.Tensor], buffers: set[str]) -> None:
        if tensors.keys() <= buffers:
            raise CheckpointError(
                f"{self.subject} has no tensors to save: none of its parameters needs gradients. Nothing was "
                "written. Unfreeze the part that should train, or name it with modules=[...]."
            )
        for name, tensor in tensors.items():
            if cause := unsavable(tensor):
                raise TypeError(f"{self.subject} cannot be saved at {self.label(name)}: {cause}.")
            if not tensor.numel() and name not in buffers:
                raise CheckpointError(
                    f"{self.subject} cannot be saved: {self.label(name)} is empty, with shape "
                    f"{list(tensor.shape)}, as a sharding engine leaves a parameter. Nothing was written. "
                    "Gather the parameters first, or use FSDP2 (fully_shard)."
                )

    def origin(self) -> tuple[str | None, str | None]:
        """The base's name and revision."""
        self._origin = self._origin or find_origin(self.base)
        return self._origin

    def name_base(self, name: str) -> None:
        self._origin = name, None

    def _live_base(self, split: Split, without: set[str]) -> Base:
        base, fingerprints = Base(*self.origin()), self._history.watch.fingerprints
        firsts: dict[int, str] = {}
        for name, tensor in split.base.items():
            if name in without or name in split.bypassed:
                continue
            if (first := firsts.setdefault(id(tensor), name)) != name:
                base.ties[name] = first
            else:
                base.fingerprints[name] = known = fingerprints[split.stored[name]]
                base.quantised |= is_quantised(name, known.dtype) or is_packed(local(tensor))
        base.quantised |= any("_packed_params" in name for name in split.extra)
        return base

    def _base_json(self, split: Split, saved: set[str]) -> dict[str, Any]:
        base = self._live_base(split, saved)
        if self._record is None or self._record[0] != base:
            self._record = base, base.to_json()
        return self._record[1]

    def _check_base(self, expected: Base, split: Split, plan: RestorePlan) -> None:
        filled = {identity(target) for _, target in plan.fills}
        free = {name for name, t in split.base.items() if _is_among(t, filled) or name in split.bypassed}
        if plan.skip:
            free |= {name for name in (*split.base, *expected.fingerprints) if plan.skips(self.name, name)}
        found = self._live_base(split, set())
        known = {
            *expected.fingerprints,
            *expected.ties,
            *free,
            *(found.ties.get(name) for name in expected.fingerprints),
        }
        unknown = [name for name, mine in found.fingerprints.items() if name not in known and not mine.buffer]
        if WAIVER in plan.skip and plan.skips(WAIVER):
            plan.note(f"{self.name}: its base, {expected}, was not checked, as you asked.")
            # Another base may have other layers, but a saved module must still be whole.
            saved = {name.partition(".")[0] for name in free} - {
                name.partition(".")[0] for name in expected.fingerprints
            }
            unknown = [name for name in unknown if name.partition(".")[0] in saved]
        else:
            fingerprints = {name: theirs for name, theirs in expected.fingerprints.items() if name not in free}
            check = check_base(replace(expected, fingerprints=fingerprints), found)
            if check.outcome == "failed":
                plan.mismatch(f"{self.name}: {check.detail}. {self.waiver_hint}")
            elif check.outcome == "not checked":
                plan.note(f"{self.name}: its base was not checked: {check.detail}.")
        if unknown and expected.fingerprinted and not (expected.quantised or found.quantised):
            plan.mismatch(f"{self.name}: neither saved nor a part of its base, {expected}: {listed(unknown)}")

    def _plan_extra(self, saved: StoredEntry, split: Split, plan: RestorePlan) -> None:
        for name, value in (saved.value() or {}).items():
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
        """From a checkpoint of the whole model, such as Accelerate writes. What it changes is saved from then on."""
        split = self.split()
        self._look(split)
        problems = len(plan.problems)
        ModuleEntry(self.name, self.module).plan_restore(saved, plan)
        if len(plan.problems) > problems and self.layout in _KINDS:
            plan.mismatch(f"{self.name} is {_KINDS[self.layout]} here, but the checkpoint holds a whole model")
        plan.then(self.name, lambda: self._history.watch.doubt([*split.base.values(), *split.own.values()]))


def _is_among(tensor: torch.Tensor, identities: set[Hashable]) -> bool:
    return not unsavable(tensor) and identity(tensor) in identities

"""Plans the restore of a whole module, so that it ends as its own `load_state_dict` would leave it.

Tensors are filled in place, which needs no second copy of the model. Code of the module's own could tell the
difference, so the parts that have such code are loaded from copies instead.
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed
from restpoint._state.expectations import Converted, expected_in
from restpoint._state.load_hooks import LoadHooks, load_strictly
from restpoint._state.plan import RestorePlan
from restpoint._state.replacements import MOVED, REPLACED
from restpoint._state.weights import BareNames
from restpoint._torch.stand_ins import StandIn
from restpoint._torch.tensors import (
    TORCH_DTYPES,
    checksum_of,
    holds_if_expanded,
    identity,
    is_alias,
    is_expanded,
    is_sharded,
    local,
    unsavable,
)

UNINITIALIZED = "uninitialized"
"""The detail that names the tensors of lazy layers which had not run yet, and so were not saved."""
VERSIONS = "versions"
"""The detail that has each submodule's `_version`, where that is not 1, in the form of a state dict's `_metadata`."""


class ModuleRestore:
    """The restore of one module from one stored entry. `state_dict` is the module's own, with its live tensors."""

    def __init__(
        self, name: str, module: nn.Module, bare: BareNames, state_dict: Any, saved: StoredEntry, plan: RestorePlan
    ) -> None:
        self._name, self._module, self._saved, self._plan = name, module, saved, plan
        self._bare, self._hooks = bare, LoadHooks(module)
        self._keys = {self._bare[key]: key for key in state_dict}
        self._live, self._extra = self._bare.split(state_dict)
        self._stored = dict(saved.tensors)
        self._given = _copy_of_dict(state_dict, {})
        """What `load_state_dict` is called with."""
        self._new: set[str] = set()
        """The keys under which that has something else than a live tensor."""
        self._copies: dict[Hashable, torch.Tensor] = {}
        """By the identity of a live tensor, the tensor that is filled in its stead."""

    def plan(self, saved_extra: dict[str, Any], updates: Mapping[str, str]) -> None:
        """Add the fills, the load and what to expect of it to the plan."""
        self._stored = self._plan.growth.apply(self._name, self._stored, self._live)
        self._plan_versions()
        self._plan_lazy_layers()
        self._plan_resized_buffers()
        self._plan_replaced_buffers(updates)
        self._plan_conversion(saved_extra)
        first = len(self._plan.fills)
        self._plan.match(self._name, self._stored, self._live)
        self._divert_fills(first)
        self._plan.then(self._name, self._load)

    def _skips(self, name: str) -> bool:
        return bool(self._plan.skip) and self._plan.skips(self._name, name)

    def _give(self, name: str, value: Any) -> None:
        key = self._keys.get(name) or self._hooks.key_of(name)
        self._given[key] = value
        self._new.add(key)

    def _give_stored(self, name: str) -> torch.Tensor:
        """Hand a stored tensor to `load_state_dict` as a new one, rather than fill the live one."""
        tensor = self._plan.new_tensor(self._stored.pop(name), live=self._live.pop(name, None))
        self._give(name, tensor)
        return tensor

    def _plan_versions(self) -> None:
        """Tell each submodule the version that it was saved in. One that has moved on may convert its values."""
        if (versions := self._saved.details.get(VERSIONS)) is None:
            return
        for path, part in self._hooks.parts.items():
            prefix = self._hooks.bare_prefix(path)
            version = versions.get(prefix[:-1], {}).get("version", 1)
            if version != part._version and self._hooks.covers(prefix) and self._hooks.owner_of(prefix)[0] is part:
                self._given._metadata.setdefault(path, {})["version"] = version
                self._plan.may_change.update(t for name, t in self._stored.items() if name.startswith(prefix))

    def _plan_lazy_layers(self) -> None:
        for name, tensor in list(self._live.items()):
            if not nn.parameter.is_lazy(tensor):
                continue
            if self._skips(name) or name in self._saved.details.get(UNINITIALIZED, ()):
                self._plan.pass_over([self._stored.pop(name)] if name in self._stored else [])
                self._plan.fresh.add(id(self._live.pop(name)))
            elif name in self._stored and self._plan.accepts_dtype(f"{self._name}.{name}", self._stored[name], tensor):
                self._give_stored(name)

    def _plan_resized_buffers(self) -> None:
        """Leave a buffer of another shape to its module if that loads it itself, as quantisation observers do."""
        for name in self._live.keys() & self._stored.keys():
            if not unsavable(self._live[name]) and self._live[name].shape != self._stored[name].shape:
                owner, leaf = self._hooks.owner_of(name)
                is_custom = not owner._load_from_state_dict.__module__.startswith("torch.nn.")
                if is_custom and leaf in owner._buffers and not self._skips(name):
                    self._give_stored(name)

    def _plan_replaced_buffers(self, updates: Mapping[str, str]) -> None:
        """Give new memory to each buffer that training did not write in place, or that cannot be written so."""
        moved: dict[int, StoredTensor] = {}
        for name, buffer in list(self._live.items()):
            stored, how = self._stored.get(name), updates.get(name)
            if stored is None or type(buffer) is not torch.Tensor or unsavable(buffer):
                continue
            if how not in (MOVED, REPLACED) and not is_expanded(buffer):
                continue
            owner, leaf = self._hooks.owner_of(name)
            fits = (buffer.shape, buffer.dtype) == (stored.shape, TORCH_DTYPES.get(stored.dtype))
            if not fits or owner._buffers.get(leaf) is not buffer or self._skips(name):
                continue
            if how not in (MOVED, REPLACED) and holds_if_expanded(buffer, stored):
                continue
            memory = self._give_stored(name)
            self._new.discard(self._keys[name])  # It is live by the time of the load.
            if how == MOVED and moved.setdefault(id(buffer), stored) is stored:
                self._plan.then(self._name, lambda b=buffer, m=memory: setattr(b, "data", m))  # type: ignore[misc]
            else:
                self._plan.then(self._name, lambda o=owner, n=leaf, m=memory: o._buffers.update({n: m}))  # type: ignore[misc]

    def _plan_conversion(self, saved_extra: dict[str, Any]) -> None:
        """Plan the extra state, and leave names and shapes that do not fit to the load hooks, if those take them."""
        plan, live, stored = self._plan, self._live, self._stored
        extra = {name for name in (*self._extra, *saved_extra) if not self._skips(name)}
        odd_extra = sorted(name for name in extra if (name in self._extra) != (name in saved_extra))
        for name in sorted(extra & saved_extra.keys()):
            self._give(name, plan.build(f"{self._name}.{name}", saved_extra[name], self._extra.get(name)))
        if any(name in saved_extra and name in self._extra for name in extra):
            kept = {name: saved_extra[name] for name in extra if name in saved_extra and name in self._extra}
            plan.expect(self._name, lambda: expected_in(self._name, kept, self._now()[1], strict=False))
        odd = [
            name
            for name in {**stored, **live}
            if not (
                name in live and name in stored and (unsavable(live[name]) or live[name].shape == stored[name].shape)
            )
            and not self._skips(name)
        ]
        if not (odd or odd_extra):
            return
        if not (all(map(self._hooks.covers, (*odd, *odd_extra))) and self._hooks_accept(odd, odd_extra)):
            if odd_extra:
                plan.mismatch(f"{self._name}: only one side has the extra state {listed(odd_extra)}")
            return
        taken, left = {name: stored[name] for name in odd if name in stored}, [name for name in odd if name in live]
        plan.pass_over(taken.values())
        for name in left:
            del live[name]
        for name in taken:
            self._give_stored(name)
        plan.expect(
            self._name, lambda: [Converted(self._name, taken, {n: t for n, t in self._now()[0].items() if n in left})]
        )

    def _hooks_accept(self, odd: list[str], odd_extra: list[str]) -> bool:
        for name in (*odd, *odd_extra):
            if name in self._keys:
                del self._given[self._keys[name]]
            if VERSIONS not in self._saved.details:  # Other names are the sign of an older version, then.
                owner = self._hooks.owner_of(name)[0]
                for path in (path for path, part in self._hooks.parts.items() if part is owner):
                    self._given._metadata.get(path, {}).pop("version", None)
        stored = {self._hooks.key_of(name): self._stored[name] for name in odd if name in self._stored}
        return self._hooks.would_accept(_copy_of_dict(self._given, stored))

    def _now(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        return self._bare.split(self._module.state_dict())

    def _divert_fills(self, first: int) -> None:
        """Read into copies what the module's own code loads, so that it finds the module as the script built it."""
        filled = {id(target) for _, target in self._plan.fills[first:]}
        names = [name for name, live in self._live.items() if id(live) in filled and self._hooks.covers(name)]
        if not (covered := {name: self._live[name] for name in names if _can_copy(self._live[name])}):
            return
        for live in covered.values():
            self._copies[identity(live)] = torch.empty_like(live, device=_device_of_copy(live), requires_grad=False)
        self._plan.divert(first, {id(live): self._copies[identity(live)] for live in covered.values()})
        stored = {name: self._stored[name] for name in covered if name in self._stored}
        self._plan.expect(self._name, lambda: expected_in(self._name, stored, self._now()[0], strict=True))

    def _copy_of(self, live: torch.Tensor) -> torch.Tensor:
        filled = self._copies.get(identity(live))
        return live.detach().to(_device_of_copy(live), copy=True) if filled is None else filled

    def _load(self) -> None:
        # Where torch's own code does the loading, it copies each filled tensor onto itself, which is free.
        copies = {
            key: self._copy_of(value)
            for key, value in self._given.items()
            if key not in self._new and self._hooks.covers(self._bare[key]) and _can_copy(value)
        }
        before = {key: checksum_of(self._given[key]) for key in copies}
        load_strictly(self._module, _copy_of_dict(self._given, copies))
        left_out = []
        for key, copy in copies.items():
            live, (owner, leaf) = self._given[key], self._hooks.owner_of(self._bare[key])
            slots: Any = owner._parameters if leaf in owner._parameters else owner._buffers
            if is_alias(slots.get(leaf), copy) and isinstance(live, nn.Parameter) == (leaf in owner._parameters):
                # The module loaded with assign=True, while its optimizer and its ties hold the original.
                slots[leaf] = live
            elif is_alias(slots.get(leaf), live) and checksum_of(live) == before[key] != checksum_of(copy):
                left_out.append(self._bare[key])
            else:
                continue
            live.detach().copy_(copy)
        if left_out:
            self._plan.note(
                f"The loading code of {self._name} left out {listed(left_out)}, so restpoint filled that in. "
                "To keep the script's values, name them in skip."
            )


def _copy_of_dict(state_dict: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    copy: Any = OrderedDict({**state_dict, **changes})
    copy._metadata = {path: dict(item) for path, item in getattr(state_dict, "_metadata", {}).items()}
    return copy


def _can_copy(value: object) -> bool:
    """Tell whether a value is a tensor that torch can load from a copy, as an expanded one is not."""
    if not isinstance(value, torch.Tensor) or isinstance(value, StandIn):
        return False
    return not unsavable(value) and not is_expanded(local(value))


def _device_of_copy(live: torch.Tensor) -> torch.device:
    """Put a parameter's copy on the host, since a device may have no room for a second model."""
    return torch.device("cpu") if isinstance(live, nn.Parameter) and not is_sharded(live) else live.device

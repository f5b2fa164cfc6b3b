"""The entry of plain data: numbers, strings, tensors, and containers of those."""

from collections import deque
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._state.entry import Entry, EntryState, tree_state
from restpoint._state.plan import RestorePlan
from restpoint._state.replacements import IN_PLACE, MOVED, REPLACED, UpdateLog, is_partial_view
from restpoint._state.settings import flat_settings
from restpoint._torch.tensors import TORCH_DTYPES, holds, identity, is_expanded, is_sharded, unsavable
from restpoint._trees import KeyPath, leaves

if TYPE_CHECKING:
    from restpoint._state.app_state import AppState


class ValueEntry(Entry):
    """Plain data, such as a counter or a list. It is looked up at each use, since the user replaces it in the dict."""

    role = "value"

    @classmethod
    def bind(cls, name: str, value: object, app_state: "AppState") -> "ValueEntry":
        return cls(name, app_state.state)

    def __init__(self, name: str, state: MutableMapping[str, Any]) -> None:
        super().__init__(name)
        self._state = state
        self._updates = UpdateLog()

    def parameters(self) -> dict[str, torch.Tensor]:
        return self.capture().torch_tensors()

    def settings(self) -> dict[str, object]:
        return flat_settings(self._state[self.name], self.name)

    def capture(self) -> EntryState:
        state = tree_state(self, self._state[self.name])
        if state.tensors:
            state.details |= self._updates.details(self._arrays())
        return state

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        live, updates = self._state[self.name], self._updates.recorded(saved)
        stored = plan.growth.apply_to_tree(self.name, saved.value(), live, plan.fill)
        built = plan.build(self.name, stored, live, reuse=partial(self._reuse, plan, updates))
        for name, array in self._arrays().items():
            if updates.get(name) == REPLACED:
                plan.containers.add(id(array))
                plan.note(
                    f"{name} was replaced in the dict, as training had done, and not filled in place. "
                    f"Read it from {plan.terms.name_of(self.name)}."
                )
        if isinstance(live, torch.Tensor) and built is not live and updates.get(self.name) != REPLACED:
            plan.note(f"{plan.terms.name_of(self.name)} could not be filled in place, so it was replaced in the dict.")

        def put() -> None:
            self._state[self.name] = _merge(live, built, plan.containers)

        plan.then(self.name, put)

    def _label(self, path: KeyPath) -> str:
        return ".".join(map(str, (self.name, *path)))

    def _arrays(self) -> dict[str, Any]:
        kinds: Any = torch.Tensor | np.ndarray
        return {self._label(path): array for path, array in leaves(self._state[self.name], kinds)}

    def _reuse(
        self, plan: RestorePlan, updates: Mapping[str, str], path: KeyPath, stored: StoredTensor, live: torch.Tensor
    ) -> bool:
        """Keep the live tensor object where that is safe, since the script may hold it in a variable too."""
        label = self._label(path)
        how = updates.get(label)
        if live.requires_grad and live.is_leaf:  # An optimizer may hold it, so it cannot be replaced.
            plan.fill(label, stored, live, strict=False)
            return True
        if how == REPLACED or unsavable(live) or live.requires_grad or live.is_inference():
            return False
        if (live.shape, live.dtype) != (stored.shape, TORCH_DTYPES.get(stored.dtype)):
            return False
        if plan.is_filled_with(live, stored):  # Another entry has it too, as a module has its buffer.
            return True
        if stored in plan.built or plan.reserved.overlaps(live):  # A script may start with one tensor in two roles.
            return False
        if not is_sharded(live) and self._needs_own_memory(plan, label, how, stored, live):
            memory = plan.new_tensor(stored, live=live)
            plan.built[stored] = live
            plan.reserved.add(live)
            plan.then(self.name, lambda: setattr(live, "data", memory))
        else:
            plan.fill(label, stored, live, strict=False)
        return True

    def _needs_own_memory(
        self, plan: RestorePlan, label: str, how: str | None, stored: StoredTensor, live: torch.Tensor
    ) -> bool:
        if how == MOVED or is_expanded(live):
            return True
        if how == IN_PLACE:
            return False
        if not is_partial_view(live):
            return plan.strides_of(stored) not in (None, live.stride())
        if self._lies_within_state(live) or holds(live, stored):
            return False
        plan.note(
            f"{label} was a view of memory outside the state, which a restore does not overwrite. It now has memory "
            "of its own. To restore what it viewed, put that in the state."
        )
        return True

    def _lies_within_state(self, view: torch.Tensor) -> bool:
        """Tell whether this view and others in the state are pieces that make up the whole of their memory."""
        storage = view.untyped_storage()
        pieces = {
            identity(tensor): tensor.nbytes
            for _, tensor in leaves(dict(self._state), torch.Tensor)
            if is_partial_view(tensor) and tensor.untyped_storage().data_ptr() == storage.data_ptr()
        }
        return sum(pieces.values()) >= storage.nbytes()


def _merge(live: Any, saved: Any, used: set[int]) -> Any:
    """Move saved values into the live containers of the same type, so that other references to those see them."""
    if type(live) is not type(saved) or id(live) in used:
        return saved
    used.add(id(live))
    if isinstance(live, dict):
        items = {key: _merge(live.get(key), item, used) for key, item in saved.items()}
        live.clear()
        for key, item in items.items():  # Not update(): a Counter would add.
            live[key] = item
    elif isinstance(live, list | tuple):
        merged = [_merge(live[i] if i < len(live) else None, item, used) for i, item in enumerate(saved)]
        if isinstance(live, tuple):
            return tuple(merged) if type(live) is tuple else saved
        live[:] = merged
    elif isinstance(live, set):
        live.clear()
        live.update(saved)
    elif isinstance(live, deque) and live.maxlen == saved.maxlen:
        live.clear()
        live.extend(saved)
    elif isinstance(live, np.ndarray) and (live.shape, live.dtype) == (saved.shape, saved.dtype) and _owns(live):
        live[...] = saved
    else:
        return saved
    return live


def _owns(array: Any) -> bool:
    return bool(array.flags.writeable and array.flags.owndata)

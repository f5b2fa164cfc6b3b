"""The entries whose state is a tree of values: objects with a `state_dict`, data loaders, and plain data."""

from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from restpoint._data import Resumable, adopt
from restpoint._format.reader import Role, StoredEntry
from restpoint._log import listed
from restpoint._state.entry import Entry, EntryState
from restpoint._state.plan import RestorePlan
from restpoint._state.settings import flat_settings
from restpoint._torch.trees import encode_tree
from restpoint._torch.wrappers import is_instance, unwrap

if TYPE_CHECKING:
    from restpoint._state.app_state import AppState

# A scheduler's keys that move as it steps; the other numbers are its settings.
_PROGRESS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i")


class ObjectEntry(Entry):
    """Any object with `state_dict` and `load_state_dict`, such as a scheduler or a gradient scaler."""

    @classmethod
    def bind(cls, name: str, value: object, app_state: object) -> Self | None:
        inner = unwrap(value)
        if not callable(getattr(inner, "state_dict", None)) or isinstance(inner, type):
            return None
        if not callable(getattr(inner, "load_state_dict", None)):
            raise TypeError(f"state[{name!r}] has state_dict() but no load_state_dict(), so it could not be restored.")
        return cls(name, inner, _role_of(inner))

    def __init__(self, name: str, value: Any, role: Role = "object") -> None:
        super().__init__(name)
        self.value = value
        self.role = role

    def parameters(self) -> dict[str, torch.Tensor]:
        return _torch_tensors(self.capture()) if self.role == "object" else {}

    def settings(self) -> dict[str, object]:
        # A loader's state is a position, and asking for it may start its workers.
        return {} if self.role == "data" else flat_settings(self.value.state_dict(), self.name)

    def capture(self) -> EntryState:
        tree, tensors = encode_tree(self.value.state_dict(), self.name)
        return EntryState(self.name, self.role, tensors, tree, details={"class": type(self.value).__name__})

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        live, stored = self.value.state_dict(), saved.value()
        before = len(plan.problems)
        for problem in self._problems(saved, stored, live):
            plan.mismatch(f"{self.name}: {problem}")
        if len(plan.problems) > before:
            return
        if self.role == "scheduler" and isinstance(stored, Mapping):
            settings = {key: value for key, value in live.items() if key not in _PROGRESS and key[:1] != "_"}
            note_overrides(plan, self.name, stored, settings)
        built = plan.build(self.name, stored, live)
        plan.then(self.name, lambda: self.value.load_state_dict(built))

    def _problems(self, saved: StoredEntry, stored: Any, live: Any) -> Iterator[str]:
        kind, saved_kind = type(self.value).__name__, saved.details.get("class")
        if self.role == "scheduler" and saved_kind not in (None, kind):
            yield f"the checkpoint has a {saved_kind}, and this is a {kind}"
        elif self.role == "scaler" and live and not stored:
            yield "it is enabled here, and was disabled in the checkpoint"
        elif self.role == "data" and hasattr(self.value, "check_state"):
            yield from self.value.check_state(stored)
        elif isinstance(live, Mapping) and isinstance(stored, Mapping):
            missing = [key for key, item in live.items() if isinstance(item, torch.Tensor) and key not in stored]
            if missing:
                yield f"not in the checkpoint: {listed(missing)}"


class DataEntry(ObjectEntry):
    """The position of a resumable loader, or of a loader that Accelerate or Fabric has prepared."""

    @classmethod
    def bind(cls, name: str, value: object, app_state: object) -> Self | None:
        if isinstance(value, Resumable):
            return cls(name, value, "data")
        if not (isinstance(value, torch.utils.data.DataLoader) or is_instance(value, "lightning", "_FabricDataLoader")):
            return None
        if (adopted := adopt(value, name)) is None:
            raise TypeError(
                f"state[{name!r}] is a bare DataLoader, which cannot resume exactly. "
                "Wrap it, and loop over the wrapper: data = restpoint.resumable(loader)."
            )
        return cls(name, adopted, "data")


def _torch_tensors(state: EntryState) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in state.tensors.items() if isinstance(tensor, torch.Tensor)}


def _role_of(value: object) -> Role:
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler) or is_instance(value, "timm", "Scheduler"):
        return "scheduler"
    return "scaler" if isinstance(value, torch.amp.GradScaler) else "object"


def note_overrides(plan: RestorePlan, label: str, saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    """Add a note that names the script's settings which the checkpoint replaces."""

    def is_setting(value: object) -> bool:
        if isinstance(value, tuple):
            return all(map(is_setting, value))
        return isinstance(value, bool | int | float | str) and value == value

    changed = [
        f"{key} is {saved[key]!r}, not {value!r}"
        for key, value in live.items()
        if key in saved and is_setting(value) and is_setting(saved[key]) and saved[key] != value
    ]
    if changed and plan.guess_overrides:
        plan.note(f"The checkpoint overrode settings of {label}: {'; '.join(changed)}.")


class ValueEntry(Entry):
    """Plain data, such as a counter or a list. It is looked up at each use, since the user replaces it in the dict."""

    role = "value"

    @classmethod
    def bind(cls, name: str, value: object, app_state: "AppState") -> Self:
        return cls(name, app_state.state)

    def __init__(self, name: str, state: MutableMapping[str, Any]) -> None:
        super().__init__(name)
        self._state = state

    def parameters(self) -> dict[str, torch.Tensor]:
        return _torch_tensors(self.capture())

    def settings(self) -> dict[str, object]:
        return flat_settings(self._state[self.name], self.name)

    def capture(self) -> EntryState:
        tree, tensors = encode_tree(self._state[self.name], self.name)
        return EntryState(self.name, self.role, tensors, tree)

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        live = self._state[self.name]
        built = plan.build(self.name, saved.value(), live)
        if isinstance(live, torch.Tensor) and built is not live:
            plan.note(f"{plan.terms.name_of(self.name)} could not be filled in place, so it was replaced in the dict.")

        def put() -> None:
            self._state[self.name] = _merge(live, built, plan.containers)

        plan.then(self.name, put)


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

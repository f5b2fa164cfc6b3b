"""The entries of objects with a `state_dict`: schedulers, scalers, data loaders and the user's own."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from typing_extensions import Self

from restpoint._data import Resumable, adopt
from restpoint._format.reader import Role, StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed
from restpoint._state.entry import Entry, EntryState, tree_state
from restpoint._state.expectations import expected_in
from restpoint._state.plan import RestorePlan
from restpoint._state.settings import flat_settings
from restpoint._torch.tensors import is_alias
from restpoint._torch.versions import scheduler_state
from restpoint._torch.wrappers import is_instance, unwrap
from restpoint._trees import KeyPath, copy_containers, tree_map, value_at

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
        return self.capture().torch_tensors() if self.role == "object" else {}

    def settings(self) -> dict[str, object]:
        # A loader's state is a position, and asking for it may start its workers.
        return {} if self.role == "data" else flat_settings(self._state_dict(), self.name)

    def capture(self) -> EntryState:
        return tree_state(self, self._state_dict(), {"class": type(self.value).__name__})

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        live, stored = self._state_dict(), saved.value()
        before = len(plan.problems)
        for problem in self._problems(saved, stored, live):
            plan.mismatch(f"{self.name}: {problem}")
        if len(plan.problems) > before:
            return
        if self.role == "scheduler" and isinstance(stored, Mapping):
            settings = {key: value for key, value in live.items() if key not in _PROGRESS and key[:1] != "_"}
            note_overrides(plan, self.name, stored, settings)
        stored = plan.growth.apply_to_tree(self.name, stored, live, plan.fill)
        parameters: dict[KeyPath, torch.Tensor] = {}

        def fill_parameter(path: KeyPath, tensor: StoredTensor, own: torch.Tensor) -> bool:
            if own.requires_grad and own.is_leaf:
                plan.fill(".".join(map(str, (self.name, *path))), tensor, own, strict=False)
                parameters[path] = own
            return False

        built = plan.build(self.name, stored, live, reuse=fill_parameter)
        plan.then(self.name, lambda: self._load(built, parameters))
        if self.role != "data":  # A loader's position moves when it is next iterated, not when it is loaded.
            plan.expect(self.name, lambda: expected_in(self.name, stored, self._state_dict(), strict=False))

    def _state_dict(self) -> Any:
        return scheduler_state(self.value) if self.role == "scheduler" else self.value.state_dict()

    def _load(self, built: Any, parameters: Mapping[KeyPath, torch.Tensor]) -> None:
        """Load copies. An object that keeps the copy of a parameter gets the parameter back, for its optimizer."""
        self.value.load_state_dict(copy_containers(built) if parameters else built)
        now = self._state_dict() if parameters else None
        dropped = {
            path: parameter
            for path, parameter in parameters.items()
            if (held := value_at(now, path)) is not parameter and is_alias(held, value_at(built, path))
        }

        def again(leaf: Any, path: KeyPath) -> Any:
            return dropped[path] if path in dropped else copy.deepcopy(leaf)

        if dropped:
            self.value.load_state_dict(tree_map(again, built))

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

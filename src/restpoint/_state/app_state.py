"""A `state` dict, and the Entry that stands for each of its values."""

from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

import torch

from restpoint import _data
from restpoint._adapters.entries.binders import adapter_entry
from restpoint._format.reader import RNG_ENTRY
from restpoint._state.entry import Entry, EntryState
from restpoint._state.modules import ModuleEntry
from restpoint._state.objects import ObjectEntry, ValueEntry, role_of
from restpoint._state.optimizers import OptimizerEntry, ParameterName
from restpoint._state.processors import ProcessorEntry
from restpoint._state.rng import GENERATORS, GeneratorEntry, GlobalRngEntry
from restpoint._torch.tensors import identity, unsavable
from restpoint._torch.wrappers import is_data_parallel, is_instance, unwrap

# Weights first, since others refer to their parameters. The RNGs last, since loading the rest may draw from them.
_ORDER = ("weights", "value", "object", "optimizer", "scheduler", "scaler", "data", "files", "generator", "rng")


class AppState:
    def __init__(self, state: MutableMapping[str, Any], *, rng: bool) -> None:
        """With `rng`, the global RNGs are an entry too."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, such as {{'model': model}}; got a {type(state).__name__}.")
        self._state = state
        self._rng = [GlobalRngEntry()] if rng else []
        self._bound: dict[str, tuple[object, Entry]] = {}
        self._names: dict[int, tuple[torch.Tensor, ParameterName]] = {}

    def entries(self) -> dict[str, Entry]:
        """In the order of a restore. The dict is read afresh: the user may have added or replaced values."""
        bound = {}
        for name, value in self._state.items():
            old = self._bound.get(name)
            bound[name] = old if old is not None and old[0] is value else (value, self._bind(name, value))
        for name, (_, entry) in self._bound.items():
            if name not in bound or bound[name][1] is not entry:
                entry.close()
                if entry.role != "value":
                    self._names.clear()
        self._bound = bound
        entries = [entry for _, entry in bound.values()] + self._rng
        return {entry.name: entry for entry in sorted(entries, key=lambda entry: _ORDER.index(entry.role))}

    def capture(self) -> list[EntryState]:
        return [entry.capture() for entry in self.entries().values()]

    def optimizers(self) -> list[OptimizerEntry]:
        return [entry for _, entry in self._bound.values() if isinstance(entry, OptimizerEntry)]

    def synchronized(self) -> set[str]:
        """The modules that DDP keeps equal on all ranks, and their optimizers."""
        modules = {name for name, (value, _) in self._bound.items() if is_data_parallel(value)}
        return modules | {entry.name for entry in self.optimizers() if modules and entry.owners() <= modules}

    def mutated_in_forward(self) -> set[int]:
        """The ids of parameters that a forward pass changes."""
        return {
            key
            for _, entry in self._bound.values()
            if isinstance(entry, ModuleEntry)
            for key in entry.mutated_in_forward
        }

    def close(self) -> None:
        for _, entry in self._bound.values():
            entry.close()
        self._bound = {}

    def _bind(self, name: str, value: Any) -> Entry:
        if not isinstance(name, str) or not name:
            raise TypeError(f"The keys of state must be names; got {name!r}.")
        if name == RNG_ENTRY:
            raise ValueError(f"The name {name!r} is restpoint's own; choose another.")
        if isinstance(value, Entry):  # An integration's own.
            return value
        if entry := adapter_entry(name, value):
            return entry
        inner = unwrap(value)
        if isinstance(inner, torch.nn.Module):
            return ModuleEntry(name, inner)
        if isinstance(inner, torch.optim.Optimizer):
            return OptimizerEntry(name, inner, self._name_of, self._is_scheduled)
        if isinstance(inner, GENERATORS):
            return GeneratorEntry(name, inner)
        if isinstance(inner, _data.Resumable):
            return ObjectEntry(name, inner, "data")
        if isinstance(inner, torch.utils.data.DataLoader) or is_instance(inner, "lightning", "_FabricDataLoader"):
            if (adopted := _data.adopt(inner, name)) is not None:
                return ObjectEntry(name, adopted, "data")
            raise TypeError(
                f"state[{name!r}] is a bare DataLoader, which cannot resume exactly. "
                "Wrap it, and loop over the wrapper: data = restpoint.resumable(loader)."
            )
        if callable(getattr(inner, "state_dict", None)) and not isinstance(inner, type):
            if not callable(getattr(inner, "load_state_dict", None)):
                raise TypeError(
                    f"state[{name!r}] has state_dict() but no load_state_dict(), so it could not come back."
                )
            return ObjectEntry(name, inner, role_of(inner))
        if callable(getattr(inner, "save_pretrained", None)):
            return ProcessorEntry(name, inner)
        return ValueEntry(name, self._state)

    def _name_of(self, parameter: torch.Tensor) -> ParameterName | None:
        if id(parameter) not in self._names:
            # A state_dict() gives detached views, so a parameter is known by its memory as well as by itself.
            known: dict[Hashable, ParameterName] = {}
            for entry in sorted((entry for _, entry in self._bound.values()), key=lambda e: _ORDER.index(e.role)):
                for name, tensor in entry.parameters().items():
                    known.setdefault(id(tensor), (entry.name, name))
                    if not unsavable(tensor):
                        known.setdefault(identity(tensor), (entry.name, name))
            for optimizer in self.optimizers():
                for group in optimizer.optimizer.param_groups:
                    for held in group["params"]:
                        if found := known.get(id(held)) or (not unsavable(held) and known.get(identity(held))):
                            self._names[id(held)] = held, found  # Holding the tensor keeps its id from being reused.
        return self._names[id(parameter)][1] if id(parameter) in self._names else None

    def _is_scheduled(self, optimizer: torch.optim.Optimizer) -> bool:
        schedulers = (entry.value for _, entry in self._bound.values() if isinstance(entry, ObjectEntry))
        return any(unwrap(getattr(scheduler, "optimizer", None)) is optimizer for scheduler in schedulers)

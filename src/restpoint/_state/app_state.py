"""A `state` dict, with the entry that stands for each of its values."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from restpoint._format.reader import RNG_ENTRY
from restpoint._state.entry import Entry, EntryState
from restpoint._state.objects import ObjectEntry
from restpoint._state.optimizer_forms import parameters_of
from restpoint._state.optimizers import OptimizerEntry, ParameterName
from restpoint._state.values import ValueEntry
from restpoint._torch.shards import describe_all
from restpoint._torch.tensors import identity, unsavable
from restpoint._torch.wrappers import is_data_parallel, unwrap

Binder = Callable[[str, Any, "AppState"], Entry | None]
"""Makes the entry for a name and a value of `state`, or returns None if the value is not of its kind."""

# Weights first, since others refer to their parameters. The RNGs last, since loading the rest may draw from them.
_ORDER = ("weights", "value", "object", "optimizer", "scheduler", "scaler", "data", "files", "generator", "rng")


class AppState:
    """The entries of everything that a checkpoint saves or restores. `bind_state` makes one."""

    def __init__(self, state: MutableMapping[str, Any], binders: Sequence[Binder], extra: Sequence[Entry]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, such as {{'model': model}}; got a {type(state).__name__}.")
        self.state = state
        self._binders = binders
        self._extra = {entry.name: entry for entry in extra}
        self._bound: dict[str, tuple[object, Entry]] = {}
        self._names: dict[int, tuple[torch.Tensor, ParameterName]] = {}

    def entries(self) -> dict[str, Entry]:
        """Return the entries in the order of a restore. The dict is read afresh, since the user may have changed it."""
        values = dict(self.state)
        for name in list(values):
            values |= self._entry(name, values[name]).brings(values)
        bound = {name: (value, self._entry(name, value)) for name, value in values.items()}
        for name in self._bound.keys() - bound.keys():
            self._drop(self._bound[name][1])
        self._bound = bound
        entries = [*(entry for _, entry in bound.values()), *self._extra.values()]
        return {entry.name: entry for entry in sorted(entries, key=lambda entry: _ORDER.index(entry.role))}

    def entry_of(self, name: str) -> Entry:
        """Return the entry of one value of the state. A binder may ask for that of another value."""
        return self._entry(name, self.state[name])

    def capture(self, *, preview: bool = False) -> list[EntryState]:
        """Describe every entry as it is at this moment. Each tensor is then a plain one or a `GlobalTensor`."""
        states = [entry.preview() if preview else entry.capture() for entry in self.entries().values()]
        for state in states:
            state.tensors = describe_all(state.tensors)
        return states

    def optimizers(self) -> list[OptimizerEntry]:
        return [entry for _, entry in self._bound.values() if isinstance(entry, OptimizerEntry)]

    def synchronized(self) -> set[str]:
        """Return the names of the modules that DDP keeps equal on all ranks, and of their optimizers."""
        modules = {name for name, (value, _) in self._bound.items() if is_data_parallel(value)}
        return modules | {entry.name for entry in self.optimizers() if modules and entry.owners() <= modules}

    def mutated_in_forward(self) -> set[int]:
        """Return the ids of the parameters that a forward pass changes."""
        return {key for _, entry in self._bound.values() for key in entry.mutated_in_forward}

    def close(self) -> None:
        """Close the entries that were bound here. The extra ones belong to the caller."""
        for _, entry in self._bound.values():
            entry.close()
        self._bound = {}

    def _entry(self, name: str, value: Any) -> Entry:
        old = self._bound.get(name)
        if old is not None and old[0] is value:
            return old[1]
        entry = self._bind(name, value)
        # Plain data keeps its entry when it is replaced, since that has seen what it started as.
        if old is not None and type(old[1]) is type(entry) is ValueEntry:
            entry = old[1]
        elif old is not None:
            self._drop(old[1])
        self._bound[name] = value, entry
        return entry

    def _drop(self, entry: Entry) -> None:
        entry.close()
        if entry.role != "value":
            self._names.clear()

    def _bind(self, name: str, value: Any) -> Entry:
        if not isinstance(name, str) or not name:
            raise TypeError(f"The keys of state must be names; got {name!r}.")
        if name == RNG_ENTRY or name in self._extra:
            raise ValueError(f"The name {name!r} is restpoint's own; choose another.")
        for binder in self._binders:
            if (entry := binder(name, value, self)) is not None:
                return entry
        raise TypeError(f"state[{name!r}] is a {type(value).__name__}, which no kind of entry accepts.")

    def name_of(self, parameter: torch.Tensor) -> ParameterName | None:
        """Find the entry that holds an optimizer's parameter, and the parameter's name there."""
        if id(parameter) not in self._names:
            known = self._known()
            for optimizer in self.optimizers():
                for held in parameters_of(optimizer.optimizer):
                    if found := known.get(id(held)) or (not unsavable(held) and known.get(identity(held))):
                        self._names[id(held)] = held, found  # Holding the tensor keeps its id from being reused.
        return self._names[id(parameter)][1] if id(parameter) in self._names else None

    def holds(self, parameter: torch.Tensor) -> bool:
        """Tell whether an entry holds this parameter, whether or not an optimizer does."""
        return id(parameter) in self._known()

    def parameters(self) -> dict[str, torch.Tensor]:
        """Return every parameter that an optimizer could be given, under a name of the form "entry.name"."""
        trainable = (
            pair for pair in self._parameters() if isinstance(pair[1], torch.nn.Parameter) or pair[1].requires_grad
        )
        return {".".join(name): tensor for name, tensor in trainable}

    def _parameters(self) -> list[tuple[ParameterName, torch.Tensor]]:
        entries = sorted((entry for _, entry in self._bound.values()), key=lambda entry: _ORDER.index(entry.role))
        return [((entry.name, name), tensor) for entry in entries for name, tensor in entry.parameters().items()]

    def _known(self) -> dict[Hashable, ParameterName]:
        # A state_dict() gives detached views, so a parameter is known by its memory as well as by itself.
        known: dict[Hashable, ParameterName] = {}
        for name, tensor in self._parameters():
            known.setdefault(id(tensor), name)
            if not unsavable(tensor):
                known.setdefault(identity(tensor), name)
        return known

    def is_scheduled(self, optimizer: torch.optim.Optimizer) -> bool:
        """Tell whether a scheduler in the state drives this optimizer."""
        schedulers = (entry.value for _, entry in self._bound.values() if isinstance(entry, ObjectEntry))
        return any(unwrap(getattr(scheduler, "optimizer", None)) is optimizer for scheduler in schedulers)

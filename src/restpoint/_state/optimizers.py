"""The entry of an optimizer. Its state is saved by parameter name, so that it never lands on the wrong parameter."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch

from restpoint._format.reader import StoredEntry
from restpoint._log import listed
from restpoint._state.entry import Entry, EntryState
from restpoint._state.objects import note_overrides
from restpoint._state.plan import RestorePlan
from restpoint._state.settings import flat_settings
from restpoint._torch.tensors import identity
from restpoint._torch.trees import encode_tree
from restpoint._torch.wrappers import unwrap

if TYPE_CHECKING:
    from restpoint._state.app_state import AppState

ParameterName = tuple[str, str]
"""A parameter's entry, and its name there."""


class OptimizerEntry(Entry):
    """The state and the parameter groups of a `torch.optim.Optimizer`."""

    role = "optimizer"

    @classmethod
    def bind(cls, name: str, value: object, app_state: "AppState") -> Self | None:
        optimizer = unwrap(value)
        if not isinstance(optimizer, torch.optim.Optimizer):
            return None
        return cls(name, optimizer, app_state.name_of, app_state.is_scheduled)

    def __init__(
        self,
        name: str,
        optimizer: torch.optim.Optimizer,
        name_of: Callable[[torch.Tensor], ParameterName | None],
        is_scheduled: Callable[[torch.optim.Optimizer], bool],
    ) -> None:
        super().__init__(name)
        self.optimizer = optimizer
        self._name_of = name_of
        self._is_scheduled = is_scheduled

    def named_groups(self) -> list[dict[str, torch.Tensor]]:
        """Return each group's parameters in order, under names of the form "entry.name"."""
        return [{".".join(self._name(p)): p for p in group["params"]} for group in self.optimizer.param_groups]

    def owners(self) -> set[str]:
        """Return the names of the entries that hold its parameters."""
        return {self._name(p)[0] for group in self.optimizer.param_groups for p in group["params"]}

    def expected_bytes(self) -> int:
        """Estimate the size of the state that the first step will add, so that staging memory can be prewarmed."""
        if self.optimizer.state:
            return 0
        copies = (2 if "betas" in g else 1 if g.get("momentum") else 0 for g in self.optimizer.param_groups)
        groups = zip(copies, self.optimizer.param_groups, strict=True)
        return sum(n * p.numel() * p.element_size() for n, g in groups for p in g["params"] if p.requires_grad)

    def settings(self) -> dict[str, object]:
        groups = [
            {
                # A rate is a tensor in a compiled or quantised optimizer.
                key: value.item() if isinstance(value, torch.Tensor) and not value.ndim else value
                for key, value in group.items()
                if key not in ("params", "param_names")
            }
            for group in self.optimizer.param_groups
        ]
        return flat_settings(dict(enumerate(groups)), f"{self.name}.param_groups")

    def capture(self) -> EntryState:
        tree, tensors = encode_tree(self._by_name(), self.name)
        return EntryState(self.name, self.role, tensors, tree, details={"class": type(self.optimizer).__name__})

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        kind, saved_kind = type(self.optimizer).__name__, saved.details.get("class")
        if saved_kind not in (None, kind):
            return plan.mismatch(f"{self.name}: the checkpoint has the state of {saved_kind}, and this is {kind}")
        stored, live = saved.value(), self._by_name()
        groups = self.named_groups()
        parameters = {name: parameter for group in groups for name, parameter in group.items()}
        saved_names = {name for group in stored["param_groups"] for name in group["params"]}
        fresh = {name for name in (*parameters, *saved_names) if plan.skips(*self._split(name, parameters))}
        fresh |= {name for name, parameter in parameters.items() if plan.fresh and identity(parameter) in plan.fresh}
        order = self._match_groups(stored["param_groups"], groups, fresh, plan)
        if order is None:
            return None
        index = {name: position for position, name in enumerate(parameters)}
        built = {
            key: plan.build(f"{self.name}.{key}", item, live.get(key))
            for key, item in stored.items()
            if key not in ("state", "param_groups")
        }
        built["param_groups"] = []
        for number, (source, group) in enumerate(zip(order, live["param_groups"], strict=True)):
            settings = group if source is None else plan.build(self.name, stored["param_groups"][source], group)
            # A scheduler moves these as it goes; what the script chose is then in initial_lr.
            moving = (
                ("lr", "momentum", "betas") if "max_momentum" in group else ("lr",) if "initial_lr" in group else ()
            )
            chosen = {key: value for key, value in group.items() if key not in moving}
            note_overrides(plan, self.name + (f", group {number}" if len(groups) > 1 else ""), settings, chosen)
            built["param_groups"].append({**settings, "params": [index[name] for name in group["params"]]})
        built["state"] = {}
        for name, item in stored["state"].items():
            if name in saved_names and (name in fresh or name not in parameters):
                continue
            label, like = f"{self.name}.{name}", parameters.get(name)
            built["state"][index.get(name, name)] = plan.build(label, item, live["state"].get(name), like=like)
        return plan.then(self.name, lambda: self._load(built, list(parameters.values())))

    def _name(self, parameter: torch.Tensor) -> ParameterName:
        name = self._name_of(parameter)
        if name is None:
            raise ValueError(
                f"state[{self.name!r}] optimizes a parameter of shape {list(parameter.shape)} that no entry of the "
                "state holds, so its training would be lost. Add its module, or the parameter itself, to the state. "
                "If the model was sharded or replaced, build the optimizer after that."
            )
        return name

    def _split(self, name: str, parameters: Mapping[str, torch.Tensor]) -> ParameterName:
        entry, _, rest = name.partition(".")
        return self._name(parameters[name]) if name in parameters else (entry, rest)

    def _by_name(self) -> dict[str, Any]:
        packed = self.optimizer.state_dict()
        names: dict[Any, str] = {}
        groups = []
        for group, live in zip(packed["param_groups"], self.optimizer.param_groups, strict=True):
            labels = [".".join(self._name(parameter)) for parameter in live["params"]]
            names.update(zip(group["params"], labels, strict=True))
            groups.append({key: item for key, item in group.items() if key != "param_names"} | {"params": labels})
        state = {names.get(key, key): item for key, item in packed["state"].items()}
        return {**packed, "state": state, "param_groups": groups}

    def _match_groups(
        self,
        saved: Sequence[Mapping[str, Any]],
        live: Sequence[Mapping[str, torch.Tensor]],
        fresh: set[str],
        plan: RestorePlan,
    ) -> list[int | None] | None:
        """Find, for each live group, the saved group with the same parameters, or None if it starts fresh."""
        saved_names = [[name for name in group["params"] if name not in fresh] for group in saved]
        live_names = [[name for name in group if name not in fresh] for group in live]
        there, here = ({name for group in side for name in group} for side in (saved_names, live_names))
        if there != here:
            if there - here:
                plan.mismatch(f"{self.name}: optimized only in the checkpoint: {listed(sorted(there - here))}")
            if here - there:
                plan.mismatch(f"{self.name}: optimized only here: {listed(sorted(here - there))}")
            return None
        places = {frozenset(names): number for number, names in enumerate(saved_names) if names}
        if any(names and frozenset(names) not in places for names in live_names):
            plan.mismatch(f"{self.name}: its parameters are grouped differently in the checkpoint")
            return None
        order = [
            places[frozenset(names)] if names else number if saved_names[number : number + 1] == [[]] else None
            for number, names in enumerate(live_names)
        ]
        if order != list(range(len(saved))) and self._is_scheduled(self.optimizer):
            plan.mismatch(f"{self.name}: its groups are in another order, and its scheduler knows them by position")
        elif isinstance(self.optimizer, torch.optim.LBFGS) and live_names != saved_names:
            plan.mismatch(f"{self.name}: its parameters are in another order, and LBFGS keeps them in one flat vector")
        return order

    def _load(self, built: dict[str, Any], parameters: Sequence[torch.Tensor]) -> None:
        self.optimizer.load_state_dict(built)
        # That casts every tensor to its parameter's dtype, which rounds float32 state of a bfloat16 model
        # and turns counters into floats, and it garbles strings. Put back what was saved.
        for key, saved in built["state"].items():
            loaded = self.optimizer.state.get(parameters[key]) if isinstance(key, int) else None
            if not isinstance(loaded, dict) or not isinstance(saved, dict):
                continue
            for field in loaded.keys() & saved.keys():
                if not isinstance(loaded[field], torch.Tensor):
                    loaded[field] = saved[field]
                elif isinstance(saved[field], torch.Tensor) and field != "step":
                    loaded[field] = saved[field] if saved[field].ndim == 0 else saved[field].to(loaded[field].device)

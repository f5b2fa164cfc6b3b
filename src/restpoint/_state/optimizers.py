"""The entry of an optimizer. Its state is saved by parameter name, so that it never lands on the wrong parameter."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import Self

from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import Shape, StoredTensor
from restpoint._log import listed
from restpoint._state.entry import Entry, EntryState, tree_state
from restpoint._state.expectations import Expected, expected_in
from restpoint._state.growing import grown_state
from restpoint._state.memo import CaptureMemo, outline_of_optimizer, with_current_settings
from restpoint._state.objects import note_overrides
from restpoint._state.optimizer_forms import (
    INNER,
    MASTERS,
    WHOLE,
    by_name,
    code_in,
    inner_optimizers,
    inner_state,
    libraries_of,
    parameters_of,
    tensors_beside,
    with_live_objects,
)
from restpoint._state.optimizer_groups import (
    ADDED,
    TRAINED_ONLY,
    GroupMismatchError,
    NamedGroup,
    add_parameters,
    match_groups,
    with_added,
)
from restpoint._state.optimizer_loading import load_inner, load_optimizer
from restpoint._state.plan import RestorePlan
from restpoint._state.settings import flat_settings
from restpoint._torch.tensors import identity, unsavable
from restpoint._torch.wrappers import unwrap
from restpoint._trees import leaves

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
        if not isinstance(optimizer, torch.optim.Optimizer) or not hasattr(optimizer, "param_groups"):
            return None  # A wrapper that shows no groups is saved as any object with a state dict is.
        return cls(name, optimizer, app_state)

    def __init__(self, name: str, optimizer: torch.optim.Optimizer, app_state: "AppState") -> None:
        super().__init__(name)
        self.optimizer = optimizer
        self.scheduled_as = optimizer
        """The optimizer that a scheduler would drive, which is another if this one is a wrapper's."""
        self._app_state = app_state
        self._first = {id(parameter): parameter for parameter in parameters_of(optimizer)}
        """The parameters that the script started it with. Holding them keeps their ids from being reused."""
        self._masters: dict[int, tuple[torch.Tensor, str]] = {}
        self._memo = CaptureMemo()

    def named_groups(self) -> list[NamedGroup]:
        """Return each group's parameters in order, under names of the form "entry.name"."""
        return [{self._label(p): p for p in group["params"]} for group in self.optimizer.param_groups]

    def members(self) -> Collection[str]:
        return [name for group in self._groups_here() for name in group]

    def owners(self) -> set[str]:
        """Return the names of the entries that hold its parameters."""
        return {self._name(parameter)[0] for parameter in parameters_of(self.optimizer)}

    def expected_bytes(self) -> int:
        """Estimate the size of the state that the first step will add, so that staging memory can be prewarmed."""
        if getattr(self.optimizer, "state", True):
            return 0
        copies = (2 if "betas" in g else 1 if g.get("momentum") else 0 for g in self.optimizer.param_groups)
        groups = zip(copies, self.optimizer.param_groups, strict=True)
        trained = ((n, p) for n, g in groups for p in g["params"] if p.requires_grad and not unsavable(p))
        return sum(n * p.numel() * p.element_size() for n, p in trained)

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
        if type(self) is not OptimizerEntry:  # An engine's entry finds its names and tensors elsewhere.
            return self._describe()
        outline, tensors = outline_of_optimizer(self.optimizer, self._app_state.name_of)
        state = self._memo.recall(outline, tensors)
        if state is not None and (tree := with_current_settings(state.tree, self.optimizer)) is not None:
            state.tree = tree
            return state
        state = self._describe()
        if outline is not None and with_current_settings(state.tree, self.optimizer) == state.tree:
            self._memo.keep(outline, tensors, state)
        return state

    def _describe(self) -> EntryState:
        tree, parameters = self._tree(), parameters_of(self.optimizer)
        details: dict[str, Any] = {"class": type(self.optimizer).__name__}
        if added := {self._label(p): p.requires_grad for p in parameters if id(p) not in self._first}:
            details[ADDED] = added
        # State that lies as its parameter does gets no record, so that it follows a change of memory format.
        usual: dict[int, Shape] = {
            id(tensor): parameter.stride()
            for parameter in parameters
            if not (torch.nn.parameter.is_lazy(parameter) or parameter.is_contiguous())
            for _, tensor in leaves(tree["state"].get(self._label(parameter)), torch.Tensor)
            if tensor.shape == parameter.shape
        }
        return tree_state(self, tree, details, usual_strides=usual, libraries=libraries_of(self.optimizer))

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        kinds, saved_kind = self._kinds(), saved.details.get("class")
        if saved_kind not in (None, *kinds):
            return plan.mismatch(f"{self.name}: the checkpoint has the state of {saved_kind}, and this is {kinds[0]}")
        stored, live, added = saved.value(), self._tree(), saved.details.get(ADDED, {})
        saved_groups = [group["params"] for group in stored["param_groups"]]
        groups = with_added(self._groups_here(), saved_groups, self._addable(added))
        parameters = {name: parameter for group in groups for name, parameter in group.items()}
        saved_names = {name for group in saved_groups for name in group}
        fresh = {name for name in (*parameters, *saved_names) if plan.skips(*self._split(name, parameters))}
        fresh |= {name for name, p in parameters.items() if plan.fresh and _key_of(p) in plan.fresh}
        fresh |= self._left_alone(saved, stored, parameters)
        stored, unfit = self._grow(stored, parameters, fresh, plan)
        try:
            order = match_groups(saved_groups, groups, fresh)
            # DeepSpeed drops an empty group, such as the one without weight decay that the Trainer makes for a LoRA.
            count = max(len(saved_groups), _used(groups)) if saved.details.get(TRAINED_ONLY) else len(groups)
            self._require_positions(stored, live, groups, order[:count], fresh, plan)
        except GroupMismatchError as error:
            for reason in error.args:
                plan.mismatch(f"{self.name}: {reason}")
            return None
        # What is left of the checkpoint for this optimizer, in the order of its own groups.
        wanted = {**stored, "state": _without(stored["state"], fresh | unfit | (saved_names - parameters.keys()))}
        wanted["param_groups"] = [
            {} if at is None else _without(stored["param_groups"][at], {"params"}) for at in order
        ]
        if INNER in stored:
            wanted[INNER] = {k: v | {"state": _without(v["state"], fresh)} for k, v in stored[INNER].items()}
        built = self._build(wanted, live, parameters, plan)
        built["param_groups"] = [
            self._plan_group(number, None if at is None else built["param_groups"][number], live, len(groups), plan)
            for number, at in enumerate(order)
        ]

        def look() -> Iterator[Expected]:
            # Loading may have made an inner optimizer share the outer one's state, which would hide it.
            inner = {at: inner_state(held, self._label) for at, held in inner_optimizers(self.optimizer).items()}
            return expected_in(self.name, wanted, self._tree() | {INNER: inner}, strict=True)

        plan.then(self.name, lambda: self._load(built, groups, added))
        return plan.expect(self.name, look)

    def _groups_here(self) -> list[NamedGroup]:
        """Return the groups with only those parameters whose state this rank keeps."""
        return self.named_groups()

    def _kinds(self) -> tuple[str, ...]:
        """Name the classes whose state it can take, its own first."""
        return (type(self.optimizer).__name__,)

    def _left_alone(self, saved: StoredEntry, stored: Mapping[str, Any], parameters: NamedGroup) -> set[str]:
        """Name the frozen parameters that only one side lists, because the other side's engine drops them."""
        if not saved.details.get(TRAINED_ONLY):
            return set()
        frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
        return frozen.difference(*(group["params"] for group in stored["param_groups"]))

    def _grow(
        self, stored: dict[str, Any], parameters: NamedGroup, fresh: set[str], plan: RestorePlan
    ) -> tuple[dict[str, Any], set[str]]:
        """Extend the moments of the parameters that have grown, and name those whose state must start fresh instead."""
        shapes = plan.growth.saved_shapes
        grown = {n: p for n, p in parameters.items() if shapes and _key_of(p) in shapes and n not in fresh}
        if not grown:
            return stored, set()
        if WHOLE in stored or INNER in stored or MASTERS in stored:
            plan.mismatch(f"{self.name} keeps state that cannot grow with {listed(grown)}; skip it as well")
        states = {
            name: grown_state(stored["state"][name], shapes[_key_of(parameter)], tuple(parameter.shape))
            for name, parameter in grown.items()
            if name in stored["state"]
        }
        if unfit := {name for name, state in states.items() if state is None}:
            plan.note(f"{self.name} keeps more than moments for {listed(sorted(unfit))}, so that state starts fresh.")
        return {**stored, "state": stored["state"] | states}, unfit

    def _addable(self, added: Mapping[str, bool]) -> NamedGroup:
        return {name: p for name, p in self._app_state.parameters().items() if name in added} if added else {}

    def _label(self, parameter: torch.Tensor) -> str:
        return ".".join(self._name(parameter))

    def _name(self, parameter: torch.Tensor) -> ParameterName:
        if id(parameter) in self._masters:
            return self.name, self._masters[id(parameter)][1]
        if name := self._app_state.name_of(parameter):
            return name
        # A wrapper that keeps the model's parameters beside those that it optimizes trains master copies of them.
        if any(self._app_state.holds(tensor) for tensor in tensors_beside(self.optimizer)):
            position = next(n for n, held in enumerate(parameters_of(self.optimizer)) if held is parameter)
            self._masters[id(parameter)] = parameter, f"master {position}"
            return self._name(parameter)
        raise ValueError(
            f"state[{self.name!r}] optimizes a parameter of shape {list(parameter.shape)} that no entry of the "
            "state holds, so its training would be lost. Add its module, or the parameter itself, to the state. "
            "If the model was sharded or replaced, build the optimizer after that."
        )

    def _split(self, name: str, parameters: Mapping[str, torch.Tensor]) -> ParameterName:
        entry, _, rest = name.partition(".")
        is_held = name in parameters and id(parameters[name]) in self._first
        return self._name(parameters[name]) if is_held else (entry, rest)

    def _tree(self) -> dict[str, Any]:
        tree = by_name(self.optimizer, self._label)
        if self._masters:
            tree[MASTERS] = {name: master.detach() for master, name in self._masters.values()}
        return tree

    def _require_positions(
        self,
        stored: Mapping[str, Any],
        live: Mapping[str, Any],
        groups: list[NamedGroup],
        order: list[int | None],
        fresh: set[str],
        plan: RestorePlan,
    ) -> None:
        """Raise GroupMismatchError if anything that knows the parameters by position would find others there."""
        saved = [group["params"] for group in stored["param_groups"]]
        if (WHOLE in stored) != (WHOLE in live):
            raise GroupMismatchError("its state dict has another shape in the checkpoint")
        if lost := sorted(stored.get(INNER, {}).keys() - inner_optimizers(self.optimizer).keys()):
            raise GroupMismatchError(f"only in the checkpoint does it hold another optimizer, as {listed(lost)}")
        if order != list(range(len(saved))) and self._app_state.is_scheduled(self.scheduled_as):
            raise GroupMismatchError("its groups are in another order, and its scheduler knows them by position")
        if fresh and (WHOLE in stored or MASTERS in stored):
            raise GroupMismatchError(
                f"its state is not kept by parameter, so that of {listed(sorted(fresh), 3)} cannot start fresh alone; "
                f"skip {self.name} too"
            )
        names = {name for group in saved for name in group}
        rest = [_without(stored, {"state", "param_groups", INNER}), _without(stored["state"], names)]
        is_flat = isinstance(self.optimizer, torch.optim.LBFGS)
        if not (is_flat or WHOLE in stored or any(tensor.count > 1 for _, tensor in leaves(rest, StoredTensor))):
            return
        there, here = ([[name for name in group if name not in fresh] for group in side] for side in (saved, groups))
        if there != here:
            how = "LBFGS keeps them in one flat vector" if is_flat else "its state dict knows them by position"
            raise GroupMismatchError(f"its parameters are in another order, and {how}")
        if fresh and not is_flat:
            plan.note(
                f"{self.name} also keeps tensors that are not by parameter. Those were restored in spite of skip."
            )

    def _build(
        self, wanted: Mapping[str, Any], live: Mapping[str, Any], parameters: NamedGroup, plan: RestorePlan
    ) -> dict[str, Any]:
        build = partial(plan.build, libraries=libraries_of(self.optimizer))

        def state_of(label: str, saved: Mapping[Any, Any], own: Mapping[Any, Any]) -> dict[Any, Any]:
            return {
                name: build(f"{label}.{name}", item, own.get(name), like=parameters.get(name))
                for name, item in saved.items()
            }

        if MASTERS in wanted:
            plan.match(self.name, wanted[MASTERS], live.get(MASTERS, {}))
        built = {
            key: build(f"{self.name}.{key}", item, live.get(key))
            for key, item in _without(wanted, {"state", INNER, MASTERS}).items()
        }
        built["state"] = state_of(self.name, wanted["state"], live["state"])
        built[INNER] = {
            place: saved | {"state": state_of(f"{self.name}.{place}", saved["state"], {})}
            for place, saved in wanted.get(INNER, {}).items()
        }
        return built

    def _plan_group(
        self, number: int, settings: dict[str, Any] | None, live: Mapping[str, Any], count: int, plan: RestorePlan
    ) -> dict[str, Any]:
        """Return the settings that a group will have, and note those of the script's that they replace."""
        group = live["param_groups"][number] if number < len(live["param_groups"]) else {}
        if settings is None:
            return group
        # A scheduler moves these as it goes; what the script chose is then in initial_lr.
        moving = {"lr", "momentum", "betas"} if "max_momentum" in group else {"lr"} if "initial_lr" in group else set()
        label = self.name + (f", group {number}" if count > 1 else "")
        note_overrides(plan, label, settings, _without(group, moving))
        return settings

    def _load(self, built: dict[str, Any], groups: list[NamedGroup], added: Mapping[str, bool]) -> None:
        add_parameters(self.optimizer, groups, added)
        parameters = {name: parameter for group in groups for name, parameter in group.items()}
        optimizer, inner = self.optimizer, built.pop(INNER)
        own, index = optimizer.state_dict(), {self._label(p): n for n, p in enumerate(parameters_of(optimizer))}
        if WHOLE in built:
            state_dict = with_live_objects(built[WHOLE], own, parameters)
        else:
            state_dict = with_live_objects(_without(built, {"state", "param_groups"}), own, parameters)
            state_dict["state"] = {index.get(name, name): item for name, item in built["state"].items()}
            state_dict["param_groups"] = [
                # A group that the run added has no settings in the checkpoint if it starts fresh.
                (settings or _without(held, {"params"}))
                | code_in(held)
                | {"params": [index[self._label(p)] for p in held["params"]]}
                for settings, held in zip(built["param_groups"], optimizer.param_groups, strict=True)
            ]
        load_optimizer(optimizer, state_dict, torch_shaped=WHOLE not in built)
        for place, held in inner_optimizers(optimizer).items() if inner else ():
            if place in inner:
                load_inner(optimizer, held, inner[place], parameters)


def _used(groups: Sequence[Collection[str]]) -> int:
    """Count the groups up to the last one that has parameters."""
    return max((number for number, group in enumerate(groups, 1) if group), default=0)


def _without(items: Mapping[Any, Any], keys: set[str]) -> dict[Any, Any]:
    return {key: item for key, item in items.items() if key not in keys}


def _key_of(parameter: torch.Tensor) -> object:
    return id(parameter) if unsavable(parameter) else identity(parameter)

"""The entry of an optimizer under FSDP1. It stores what a plain optimizer would, so either can load the other's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from restpoint._engines.fsdp1.internals import ParameterShard
from restpoint._engines.fsdp1.weights import Fsdp1Entry
from restpoint._errors import CheckpointError
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor, same_bits
from restpoint._log import listed
from restpoint._state.app_state import AppState
from restpoint._state.entry import EntryState, tree_state
from restpoint._state.optimizer_forms import (
    INNER,
    code_in,
    has_torch_shape,
    inner_optimizers,
    libraries_of,
    parameters_of,
    without_code,
)
from restpoint._state.optimizer_groups import ADDED, NamedGroup, without_parameters
from restpoint._state.optimizer_loading import load_optimizer
from restpoint._state.optimizers import OptimizerEntry, ParameterName
from restpoint._state.plan import RestorePlan
from restpoint._torch.tensors import TORCH_DTYPES

_COUNTERS = ("step", "mu_product", "eta", "mu")
"""The single numbers in the state of torch's optimizers. Only its name tells one from a scalar parameter's moment."""


class Fsdp1OptimizerEntry(OptimizerEntry):
    """Cuts the state of flat shards into that of the model's own parameters, and joins it again."""

    def __init__(self, name: str, optimizer: Any, modules: list[Fsdp1Entry], app_state: AppState) -> None:
        super().__init__(name, optimizer, app_state)
        self._pieces: dict[int, dict[str, ParameterShard]] = {}
        """By the id of a tensor that the optimizer may step, the pieces in it under their labels."""
        self._stand_ins: dict[str, torch.Tensor] = {}
        self._names: dict[int, ParameterName] = {}
        for module in modules:
            names = {id(tensor): key for key, tensor in reversed(module.parameters().items())}
            for piece, stand_in in module.pieces.items():
                if id(stand_in) in names:
                    self._names[id(stand_in)] = module.name, names[id(stand_in)]
                    self._pieces.setdefault(id(stand_in.parameter), {})[self._label(stand_in)] = piece
                    self._stand_ins[self._label(stand_in)] = stand_in

    def named_groups(self) -> list[NamedGroup]:
        return [self._named(group["params"], only_held=False) for group in self.optimizer.param_groups]

    def owners(self) -> set[str]:
        return {self._name(parameter)[0] for group in self.named_groups() for parameter in group.values()}

    def capture(self) -> EntryState:
        details = {"class": type(self.optimizer).__name__}
        return tree_state(self, self._tree(), details, libraries=libraries_of(self.optimizer))

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        others = {name for group in self.named_groups() for name in group}.difference(self.members())
        tree = without_parameters(self.name, saved, others, plan)
        details = {key: value for key, value in saved.details.items() if key != ADDED}
        super().plan_restore(replace(saved, value=lambda: tree, details=details), plan)

    def _groups_here(self) -> list[NamedGroup]:
        return [self._named(group["params"], only_held=True) for group in self.optimizer.param_groups]

    def _named(self, parameters: list[torch.Tensor], *, only_held: bool) -> NamedGroup:
        """Name the parameters. With use_orig_params, a rank has no state at all for those that it holds nothing of."""
        named: NamedGroup = {}
        for parameter in parameters:
            if id(parameter) not in self._pieces:  # FSDP1 was told to ignore it.
                named[self._label(parameter)] = parameter
            for label, piece in self._pieces.get(id(parameter), {}).items():
                if not only_held or piece.fragment.length or parameter is piece.unit.flat or 0 in piece.shape:
                    named[label] = self._stand_ins[label]
        return named

    def _name(self, parameter: torch.Tensor) -> ParameterName:
        return self._names.get(id(parameter)) or super()._name(parameter)

    def _tree(self) -> dict[str, Any]:
        optimizer, packed = self.optimizer, self.optimizer.state_dict()
        is_plain = has_torch_shape(packed, optimizer) and len(packed) == 2 and not inner_optimizers(optimizer)
        if not is_plain or not all(isinstance(key, int) for key in packed["state"]):
            raise self._refusal("state besides that of its parameters")
        groups, parameters = self._groups_here(), parameters_of(optimizer)
        here = {name for group in groups for name in group}
        state: dict[str, Any] = {}
        for index, fields in packed["state"].items():
            if id(parameter := parameters[index]) not in self._pieces:
                state[self._label(parameter)] = fields
            for label, piece in self._pieces.get(id(parameter), {}).items():
                if label in here and fields:
                    state[label] = {key: self._cut(key, value, piece) for key, value in fields.items()}
        pairs = zip(packed["param_groups"], groups, strict=True)
        return {
            "state": state,
            "param_groups": [without_code(group, "param_names") | {"params": list(named)} for group, named in pairs],
        }

    def _cut(self, key: Any, value: Any, piece: ParameterShard) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if type(value) is torch.Tensor and value.shape == piece.stepped_shape and key not in _COUNTERS:
            return piece.within(value)
        if type(value) is torch.Tensor and value.numel() == 1:
            return value.clone()  # A plain optimizer would count each step many times in a tensor that is shared.
        raise self._refusal(f"{key!r}, which has not one value for each element of a shard")

    def _refusal(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"state[{self.name!r}] cannot be saved under FSDP1: {type(self.optimizer).__name__} keeps {what}. "
            "Use FSDP2 (fully_shard) with it."
        )

    def _build(
        self, wanted: Mapping[str, Any], live: Mapping[str, Any], parameters: NamedGroup, plan: RestorePlan
    ) -> dict[str, Any]:
        """Plan the state of each tensor that the optimizer steps, by its index."""
        saved, state = wanted["state"], {}
        if odd := [*(wanted.keys() - {"state", "param_groups"}), *(saved.keys() - parameters.keys())]:
            plan.mismatch(f"{self.name} has {listed(map(str, odd))} in the checkpoint, which FSDP1 has no place for")
        for index, parameter in enumerate(parameters_of(self.optimizer)):
            if id(parameter) in self._pieces:
                pieces = {label: piece for label, piece in self._pieces[id(parameter)].items() if label in parameters}
                if any(saved.get(label) for label in pieces):
                    state[index] = self._joined(pieces, saved, plan)
            elif (label := self._label(parameter)) in saved:
                state[index] = plan.build(f"{self.name}.{label}", saved[label], like=parameter)
        groups = plan.build(f"{self.name}.param_groups", wanted["param_groups"], live["param_groups"])
        return {"state": state, "param_groups": groups, INNER: {}}

    def _joined(
        self, pieces: Mapping[str, ParameterShard], saved: Mapping[str, Any], plan: RestorePlan
    ) -> dict[Any, Any]:
        """Plan the state of one flat shard, or of one view of it."""
        stored = {label: saved[label] for label in pieces if saved.get(label)}
        if fresh := [label for label in pieces if label not in stored]:
            plan.note(
                f"{self.name} starts {listed(fresh)} with moments of zero, but not at step 0: without "
                "use_orig_params, FSDP1 counts steps once for all parameters of a wrapper."
            )
        fields = {}
        for key in dict.fromkeys(key for its in stored.values() for key in its):
            values = {label: its.get(key) for label, its in stored.items()}
            first = next(iter(values.values()))
            if key not in _COUNTERS and all(_fits(value, pieces[label]) for label, value in values.items()):
                fields[key] = pieces[next(iter(values))].new_state(TORCH_DTYPES[first.dtype])
                for label, value in values.items():
                    plan.fill(f"{self.name}.{label}.{key}", value, pieces[label].within(fields[key]))
            elif all(_is_same_number(value, first) for value in values.values()):
                fields[key] = plan.build(f"{self.name}.{next(iter(values))}.{key}", first)
            else:
                plan.mismatch(
                    f"{self.name}: the {key} of {listed(values, 3)} is neither one value for each element, nor one "
                    "number for all, so it cannot go into FSDP1's flat shard"
                )
        return fields

    def _load(self, built: dict[str, Any], groups: list[NamedGroup], added: Mapping[str, bool]) -> None:
        own = self.optimizer.state_dict()["param_groups"]
        settings = [
            (saved or packed) | code_in(packed) | {"params": packed["params"]}
            for saved, packed in zip(built["param_groups"], own, strict=True)
        ]
        load_optimizer(self.optimizer, {"state": built["state"], "param_groups": settings}, torch_shaped=True)


def _fits(value: object, piece: ParameterShard) -> bool:
    return isinstance(value, StoredTensor) and value.shape == piece.shape


def _is_same_number(value: object, first: object) -> bool:
    if isinstance(value, StoredTensor) and isinstance(first, StoredTensor):
        return value.count == 1 and (value is first or same_bits(value, first))
    return (value is None or isinstance(value, int | float | str)) and value == first

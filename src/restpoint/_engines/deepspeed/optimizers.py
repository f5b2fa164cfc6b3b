"""The entries of an engine's optimizer. They store what a plain optimizer would, so either can load the other's."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from restpoint._engines.deepspeed.internals import algorithm_of
from restpoint._engines.deepspeed.partition_state import BY_RANK, PartitionLoad, layout_of_partition, state_by_name
from restpoint._engines.deepspeed.weights import DeepSpeedEntry
from restpoint._errors import CheckpointError
from restpoint._format.reader import StoredEntry
from restpoint._log import log
from restpoint._state.entry import EntryState, tree_state
from restpoint._state.expectations import Expected, expected_in
from restpoint._state.optimizer_forms import inner_optimizers, libraries_of, without_code
from restpoint._state.optimizer_groups import TRAINED_ONLY, NamedGroup
from restpoint._state.optimizers import OptimizerEntry, ParameterName
from restpoint._state.plan import RestorePlan
from restpoint._torch.stand_ins import StandIn

if TYPE_CHECKING:
    from restpoint._state.app_state import AppState

COUNTERS = "deepspeed"
"""The detail that has the engine's counts of steps and its loss scale. Another engine passes over it."""
_DERIVED = ("micro_steps", "accumulation_steps")


class EngineOptimizerEntry(OptimizerEntry):
    """An optimizer that steps the parameters themselves, as in float32 without ZeRO, and the engine's counters."""

    def __init__(self, name: str, weights: DeepSpeedEntry, app_state: "AppState") -> None:
        self._weights, self._internals = weights, weights.internals
        assert self._internals.optimizer is not None
        super().__init__(name, self._internals.optimizer, app_state)
        self._has_warned = False

    def capture(self) -> EntryState:
        state = self._capture_state()
        state.details = state.details | {COUNTERS: self._internals.counters()}
        if self._internals.is_accumulating() and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s is saved in the middle of a gradient accumulation. A checkpoint holds no gradients, so a resume "
                "from it will not be exact. Let each step of the run cover a whole accumulation.",
                self._weights.name,
            )
        return state

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        super().plan_restore(saved, plan)
        counters = saved.details.get(COUNTERS)
        plan.then(self.name, lambda: self._internals.load_counters(counters or self._counters_from_state()))
        plan.then(self.name, self._internals.replay_bias_correction)

        def look() -> Iterator[Expected]:
            now = self._internals.counters()
            kept = {key: value for key, value in (counters or {}).items() if key in now and key not in _DERIVED}
            return expected_in(self.name, kept, now, strict=False)

        plan.expect(self.name, look)

    def _capture_state(self) -> EntryState:
        return super().capture()

    def _counters_from_state(self) -> dict[str, int]:
        """Count the steps of a checkpoint that no engine wrote, as its optimizer has."""
        steps = [int(fields["step"]) for fields in self.optimizer.state.values() if "step" in fields]
        return {"global_steps": max(steps)} if steps else {}


class MasterOptimizerEntry(EngineOptimizerEntry):
    """An optimizer that steps partitions of master weights. Its state is cut into that of each parameter."""

    def __init__(self, name: str, weights: DeepSpeedEntry, app_state: "AppState") -> None:
        super().__init__(name, weights, app_state)
        self._partitions = self._internals.partitions
        if inner_optimizers(self.optimizer):
            raise CheckpointError(
                f"state[{name!r}] cannot be saved: under DeepSpeed, restpoint does not support an optimizer that "
                f"wraps another, as {type(self.optimizer).__name__} does."
            )
        self._groups: list[NamedGroup] = [{} for _ in self.optimizer.param_groups]
        self._labels: dict[int, str] = {}
        for partition in self._partitions:
            for fragment in partition.fragments:
                stand_in = weights.stand_ins[id(fragment.parameter)]
                label = self._labels[id(fragment.parameter)] = self._label(stand_in)
                self._groups[partition.group][label] = stand_in

    def named_groups(self) -> list[NamedGroup]:
        return [dict(group) for group in self._groups]

    def owners(self) -> set[str]:
        return {self._weights.name}

    def expected_bytes(self) -> int:
        if self.optimizer.state:
            return 0
        groups, ranks = self.optimizer.param_groups, torch.distributed.get_world_size()
        copies = [2 if "betas" in group else 1 if group.get("momentum") else 0 for group in groups]
        return sum(copies[one.group] * one.masters.nbytes * (ranks if one.spread else 1) for one in self._partitions)

    def _capture_state(self) -> EntryState:
        tree = self._tree()
        kind = algorithm_of(self.optimizer) or type(self.optimizer).__name__
        # The other name keeps a plain optimizer from taking a checkpoint that has no state by name for an empty one.
        details = {"class": f"{kind} on ZeRO's partitions" if BY_RANK in tree else kind, TRAINED_ONLY: True}
        return tree_state(self, tree, details, libraries=libraries_of(self.optimizer))

    def _kinds(self) -> tuple[str, ...]:
        kind = type(self.optimizer).__name__
        return kind, f"{kind} on ZeRO's partitions", algorithm_of(self.optimizer) or kind

    def _name(self, parameter: torch.Tensor) -> ParameterName:
        held = parameter.parameter if isinstance(parameter, StandIn) else parameter
        if id(held) not in self._weights.names:
            raise ValueError(
                f"state[{self.name!r}] optimizes a parameter of shape {list(parameter.shape)} that is not in the "
                "engine's module, so its training would be lost. Make it a part of that module."
            )
        return self._weights.name, self._weights.names[id(held)]

    def _addable(self, added: Mapping[str, bool]) -> NamedGroup:
        return {}  # An engine's groups are fixed when it is made.

    def _left_alone(self, saved: StoredEntry, stored: Mapping[str, Any], parameters: NamedGroup) -> set[str]:
        """Name the frozen parameters that a plain optimizer listed and never stepped. DeepSpeed leaves those out."""
        own = {f"{self._weights.name}.{name}" for name in self._weights.names.values()}
        listed = {name for group in stored["param_groups"] for name in group["params"]}
        return {name for name in (listed & own) - parameters.keys() if not stored["state"].get(name)}

    def _tree(self) -> dict[str, Any]:
        groups = zip(self.optimizer.param_groups, self._groups, strict=True)
        tree: dict[str, Any] = {
            "state": state_by_name(self._partitions, self._labels),
            "param_groups": [without_code(group, "param_names") | {"params": list(names)} for group, names in groups],
        }
        if tree["state"] is None:
            tree["state"] = {}
            tree[BY_RANK] = [
                {"layout": layout_of_partition(one, self._labels), "state": dict(one.optimizer.state[one.masters])}
                for one in self._partitions
            ]
        return tree

    def _require_positions(self, stored: Mapping[str, Any], *others: Any) -> None:
        # State by rank has its own check, in `_build`.
        super()._require_positions({key: item for key, item in stored.items() if key != BY_RANK}, *others)

    def _build(
        self, wanted: Mapping[str, Any], live: Mapping[str, Any], parameters: NamedGroup, plan: RestorePlan
    ) -> dict[str, Any]:
        if others := sorted(wanted.keys() - {"state", "param_groups", BY_RANK}):
            plan.mismatch(f"{self.name}: DeepSpeed has no place for the checkpoint's {', '.join(others)}")
        loads = [PartitionLoad(self.name, one, self._labels, plan) for one in self._partitions]
        if BY_RANK not in wanted:
            for load in loads:
                load.plan_by_name(wanted["state"])
        elif [one["layout"] for one in wanted[BY_RANK]] == [load.layout for load in loads]:
            for load, saved in zip(loads, wanted[BY_RANK], strict=True):
                load.plan_as_it_is(saved["state"])
        else:
            plan.mismatch(
                f"{self.name} keeps state that cannot be cut by parameter, so it needs the ZeRO stage and the number "
                "of ranks that saved it"
            )
        groups = plan.build(f"{self.name}.param_groups", wanted["param_groups"], live["param_groups"])
        return {"param_groups": groups, "loads": loads}

    def _load(self, built: dict[str, Any], groups: list[NamedGroup], added: Mapping[str, bool]) -> None:
        # In place, since DeepSpeed and the scheduler hold the groups, and ZeRO-3 leaves them without parameters.
        for group, settings in zip(self.optimizer.param_groups, built["param_groups"], strict=True):
            group.update({key: value for key, value in settings.items() if key != "params"})
        for load in built["loads"]:
            load.install()
        self._internals.link_optimizer_state()

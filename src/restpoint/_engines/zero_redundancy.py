"""The entry of torch's ZeroRedundancyOptimizer, in which each rank has the state of some of the parameters."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from typing_extensions import Self

from restpoint._errors import CheckpointError
from restpoint._format.reader import StoredEntry
from restpoint._state.app_state import AppState
from restpoint._state.entry import EntryState
from restpoint._state.optimizer_groups import ADDED, without_parameters
from restpoint._state.optimizers import OptimizerEntry
from restpoint._state.plan import RestorePlan
from restpoint._torch.wrappers import is_instance, unwrap


class ZeroRedundancyEntry(OptimizerEntry):
    """Saves each rank's local optimizer as a part of one, so that no rank consolidates the state.

    The script and its scheduler see the outer optimizer's groups. Each step copies their settings to the local one.
    """

    @classmethod
    def bind(cls, name: str, value: object, app_state: AppState) -> Self | None:
        optimizer = unwrap(value)
        if not is_instance(optimizer, "torch", "ZeroRedundancyOptimizer"):
            return None
        if getattr(optimizer, "_overlap_with_ddp", False):
            raise CheckpointError(
                f"state[{name!r}] cannot be saved: a ZeroRedundancyOptimizer with overlap_with_ddp=True has no "
                "optimizer to restore into until it has trained. Turn that option off."
            )
        return cls(name, optimizer, app_state)

    def __init__(self, name: str, optimizer: Any, app_state: AppState) -> None:
        super().__init__(name, optimizer, app_state)
        self._local = OptimizerEntry(name, optimizer.optim, app_state)
        self._local.scheduled_as = optimizer

    def members(self) -> Collection[str]:
        return self._local.members()

    def expected_bytes(self) -> int:
        return super().expected_bytes() if not self._local.optimizer.state else 0

    def capture(self) -> EntryState:
        _copy_settings(self.optimizer, self._local.optimizer)
        state = self._local.capture()
        state.details.pop(ADDED, None)  # Only the outer optimizer can add a group, so the script must do that again.
        return state

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        _copy_settings(self.optimizer, self._local.optimizer)
        others = set(super().members()) - set(self.members())
        tree = without_parameters(self.name, saved, others, plan)
        details = {key: value for key, value in saved.details.items() if key != ADDED}
        self._local.plan_restore(replace(saved, value=lambda: tree, details=details), plan)
        plan.then(self.name, lambda: _copy_settings(self._local.optimizer, self.optimizer))


def _copy_settings(source: Any, target: Any) -> None:
    for ours, theirs in zip(source.param_groups, target.param_groups, strict=True):
        theirs.update({key: value for key, value in ours.items() if key not in ("params", "param_names")})

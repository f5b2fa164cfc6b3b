"""The entry of a module under FSDP1: the entry that it would have without, filled from and into the flat shards."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from restpoint._engines.fsdp1.internals import ParameterShard, casts_buffers, is_flattened, units_in, without_fsdp
from restpoint._errors import CheckpointError
from restpoint._format.reader import StoredEntry
from restpoint._log import listed
from restpoint._state.entry import MIXED_PRECISION, Entry, EntryState
from restpoint._state.plan import RestorePlan
from restpoint._torch.shards import LiveTensor
from restpoint._torch.stand_ins import StandIn


class Fsdp1Entry(Entry):
    """The weights of a module that is or holds a `FullyShardedDataParallel`. No rank gathers them."""

    role = "weights"

    def __init__(self, name: str, root: nn.Module, bind_inner: Callable[[], Entry]) -> None:
        """`bind_inner` makes the module's own entry. It is called while the module looks as it did before FSDP1."""
        super().__init__(name)
        self._root, self._units, self._steps = root, units_in(name, root), 0
        self.pieces: dict[ParameterShard, StandIn] = {
            piece: self._stand_in(piece) for unit in self._units for piece in unit.pieces
        }
        self._parameters: dict[nn.Module, dict[str, nn.Parameter]] = {}
        for piece, stand_in in self.pieces.items():
            for module, key in piece.places:
                self._parameters.setdefault(module, {})[key] = stand_in
        self.takes_any_precision = casts_buffers(root)
        with self._unwrapped():
            self._inner = bind_inner()
            if shards := [key for key, tensor in self._inner.parameters().items() if is_flattened(tensor)]:
                raise CheckpointError(
                    f"state[{name!r}] cannot be saved: {listed(shards, 3)} would be only this rank's shard, since an "
                    "FSDP1 wrapper around it has flattened that. Put the outermost wrapper in the state."
                )
        self.module = getattr(self._inner, "module", root)
        changing = (s.parameter for s in self.pieces.values() if id(s) in self._inner.mutated_in_forward)
        self.mutated_in_forward = {*self._inner.mutated_in_forward, *map(id, changing)}
        self._hook = register_optimizer_step_post_hook(self._count_step)

    def parameters(self) -> dict[str, torch.Tensor]:
        with self._unwrapped():
            return self._inner.parameters()

    def held(self) -> Mapping[str, LiveTensor]:
        with self._unwrapped():
            return self._inner.held()

    def members(self) -> Collection[str] | None:
        with self._unwrapped():
            return self._inner.members()

    def capture(self) -> EntryState:
        return self._described(self._inner.capture)

    def preview(self) -> EntryState:
        return self._described(self._inner.preview)

    def restoring(self) -> AbstractContextManager[None]:
        for unit in self._units:
            unit.require_idle()
            unit.drop_gathered()
        return self._unwrapped()

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        self._inner.plan_restore(saved, plan)
        for unit in self._units:
            plan.then(self.name, unit.update_offloaded)

    def close(self) -> None:
        self._hook.remove()
        self._inner.close()

    def _unwrapped(self) -> AbstractContextManager[None]:
        for unit in self._units:
            unit.require_idle()
        for stand_in in self.pieces.values():
            stand_in.requires_grad = stand_in.parameter.requires_grad
        return without_fsdp(self._root, self._parameters)

    def _described(self, capture: Callable[[], EntryState]) -> EntryState:
        with self._unwrapped():
            state = capture()
        if self.takes_any_precision:
            state.details = state.details | {MIXED_PRECISION: True}
        return state

    def _stand_in(self, piece: ParameterShard) -> StandIn:
        held = piece.fragment.parameter
        changes = partial(self._changes, held)
        return StandIn.of(
            held, piece.shape, piece.unit.flat.dtype, live=piece.weights, changes=changes, spread=piece.unit.spread
        )

    def _changes(self, parameter: torch.Tensor) -> int:
        # An optimizer passes over a parameter on the ranks that hold nothing of it, so its version differs there.
        return -1 - self._steps if parameter.requires_grad else parameter._version

    def _count_step(self, *_: object) -> None:
        self._steps += 1

"""The entry of a DeepSpeed engine: its module's own kind of entry, with master weights in place of working copies."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from restpoint._engines.deepspeed.internals import EngineInternals
from restpoint._engines.deepspeed.partitions import view_of_range
from restpoint._errors import CheckpointError, MismatchError
from restpoint._format.reader import StoredEntry
from restpoint._log import listed, log
from restpoint._state.entry import MAIN, MIXED_PRECISION, Entry, EntryState
from restpoint._state.plan import RestorePlan
from restpoint._torch.shards import LiveTensor
from restpoint._torch.stand_ins import StandIn
from restpoint._torch.wrappers import bare_name, unwrap

_SAMPLES = 64
"""How many values of each fragment a save compares with their working copy."""
_TILE = 1 << 18


class DeepSpeedEntry(Entry):
    """The weights of an engine. It brings the engine's optimizer and scheduler with it."""

    role = "weights"
    restores_together = True
    takes_any_precision = True  # DeepSpeed casts a model to the dtype of its config.

    def __init__(self, name: str, internals: EngineInternals, inner: Entry) -> None:
        """`inner` is the entry that the engine's module would have by itself."""
        super().__init__(name)
        self.internals, self._inner = internals, inner
        self.module = getattr(inner, "module", internals.module)
        self.mutated_in_forward = inner.mutated_in_forward
        self.stand_ins = inner.stand_ins
        self.stand_ins.update({id(stand_in.parameter): stand_in for stand_in in _stand_ins(internals)})
        module = internals.module
        self.names = {id(parameter): bare_name(module, key) for key, parameter in module.named_parameters()}
        """The name of each of the module's parameters, by its id."""
        self._sample_places: dict[int, torch.Tensor] = {}
        self._has_warned = False
        self._require_stand_ins()

    def brings(self, state: Mapping[str, Any]) -> dict[str, Any]:
        internals, brought = self.internals, {}
        if internals.optimizer is not None and not any(map(internals.is_its_optimizer, state.values())):
            brought["optimizer"] = internals.optimizer
        scheduler = internals.scheduler
        if scheduler is not None and not any(unwrap(value) is unwrap(scheduler) for value in state.values()):
            brought["scheduler"] = scheduler
        return {
            key if self.name == MAIN and key not in state else f"{self.name}_{key}": value
            for key, value in brought.items()
        }

    def parameters(self) -> dict[str, torch.Tensor]:
        return self._inner.parameters()

    def held(self) -> Mapping[str, LiveTensor]:
        return self._inner.held()

    def capture(self) -> EntryState:
        self.internals.require_resident()
        return self._checked(self._inner.capture())

    def preview(self) -> EntryState:
        self.internals.require_resident()
        return self._checked(self._inner.preview())

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        self.internals.require_resident()
        self._inner.plan_restore(saved, plan)
        plan.then(self.name, self.internals.refresh_working_copy)
        plan.expect(self.name, partial(self._read_back_working_copy, plan.location))

    def close(self) -> None:
        self._inner.close()

    def _require_stand_ins(self) -> None:
        """Refuse a module whose state dict shows copies of its parameters, which would be stale or empty."""
        shown, managed = {**self.parameters(), **self.held()}, (self.names.get(key) for key in self.stand_ins)
        if copies := [name for name in managed if name in shown and not isinstance(shown[name], StandIn)]:
            raise CheckpointError(
                f"state[{self.name!r}] cannot be saved: its state_dict(keep_vars=True) has copies of {listed(copies)}, "
                "whose values DeepSpeed keeps elsewhere. Let the module's state_dict return the parameters themselves."
            )

    def _checked(self, state: EntryState) -> EntryState:
        tensors = state.torch_tensors().items()
        plain = ((name, t) for name, t in tensors if not isinstance(t, StandIn) and name not in state.buffers)
        is_zero3 = hasattr(next(self.internals.module.parameters(), None), "ds_id")
        if hollow := [n for n, t in plain if t.is_meta or id(t) in self.stand_ins or (is_zero3 and not t.numel())]:
            raise CheckpointError(
                f"state[{self.name!r}] cannot be saved: {listed(hollow)} would come from parameters whose values "
                "DeepSpeed keeps elsewhere. Nothing was written."
            )
        if any(stand_in.dtype != stand_in.parameter.dtype for stand_in in self.stand_ins.values()):
            state.details = state.details | {MIXED_PRECISION: True}
        if not self._has_warned and (changed := self._changed_beside_masters()):
            self._has_warned = True
            log.warning(
                "%s changed outside an optimizer step, after deepspeed.initialize had made its master weights. "
                "DeepSpeed undoes that at its next step, and a checkpoint holds the master weights. Load weights "
                "before you initialize the engine, or with the Run's init option.",
                listed(f"{self.name}.{name}" for name in changed),
            )
        return state

    def _changed_beside_masters(self) -> list[str]:
        """Name the parameters whose working copy is not their rounded masters, as far as samples show."""
        changed = []
        # Without ZeRO, DeepSpeed takes an empty step on the masters alone when it starts.
        for number, partition in enumerate(self.internals.partitions if self.internals.is_partitioned else ()):
            held = [fragment for fragment in partition.fragments if fragment.length]
            if not held or (working := self.internals.working_copy(number)) is None:
                continue
            if number not in self._sample_places:
                offsets, lengths = torch.tensor([(one.offset, one.length) for one in held]).T.unsqueeze(-1)
                self._sample_places[number] = offsets + torch.arange(_SAMPLES) * lengths // _SAMPLES
            places = self._sample_places[number]
            masters, copies = (side.detach()[places].to("cpu", working.dtype) for side in (partition.masters, working))
            rows = _differs(masters, copies).any(1).tolist()
            changed += [self.names[id(one.parameter)] for one, differs in zip(held, rows, strict=True) if differs]
        return changed

    def _read_back_working_copy(self, location: str) -> Sequence[Any]:
        """Check that each parameter has its own masters' values, which proves where they lie in DeepSpeed's buffers."""
        wrong = []
        for partition in self.internals.partitions:
            for fragment in partition.fragments:
                masters = fragment.within(partition.masters.reshape(-1))
                pairs = zip(masters.split(_TILE), self.internals.working_fragment(fragment).split(_TILE), strict=True)
                if not all(_is_rounded(tile, working) for tile, working in pairs):
                    wrong.append(f"{self.name}.{self.names[id(fragment.parameter)]}")
        if wrong:
            raise MismatchError(
                f"{location} was loaded into DeepSpeed's master weights, but {listed(wrong)} did not take the values "
                "from there.\nThe state is now partly restored; do not train on it. The checkpoint is unchanged."
            )
        return ()


def _differs(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one != other) & ~(one.isnan() & other.isnan())


def _is_rounded(masters: torch.Tensor, working: torch.Tensor) -> bool:
    rounded = masters.to(working.device, working.dtype)
    if rounded.is_cpu and torch.equal(rounded.view(torch.uint8), working.view(torch.uint8)):
        return True
    return not _differs(rounded, working).any()


def _stand_ins(internals: EngineInternals) -> list[StandIn]:
    """Make one for each parameter that has master weights, or that ZeRO-3 has partitioned."""
    trained = [
        StandIn.of(
            fragment.parameter,
            fragment.shape,
            partition.masters.dtype,
            live=partial(partition.view, fragment, partition.masters, requires_grad=True),
            changes=lambda: internals.steps,
            spread=partition.spread,
        )
        for partition in internals.partitions
        for fragment in partition.fragments
    ]
    frozen = [
        StandIn.of(
            fragment.parameter,
            fragment.shape,
            shard.dtype,
            live=partial(view_of_range, fragment, shard, spread, False),
            changes=partial(getattr, shard, "_version"),
            spread=spread,
        )
        for fragment, shard, spread in internals.frozen_shards()
    ]
    return trained + frozen

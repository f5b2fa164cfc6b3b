"""Tracks which of a model's tensors training has changed, without reading them all at each save.

Fingerprints are taken once. After that, a tensor is read again only on a sign of change: an optimizer stepped it,
torch counted a write to it, it was replaced, or one of its samples differs, which shows writes through `.data`.
"""

import weakref
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from restpoint._adapters.fingerprints.live import take_fingerprints, take_samples
from restpoint._adapters.fingerprints.match import compare_fingerprints
from restpoint._adapters.fingerprints.record import OPAQUE, Fingerprint
from restpoint._torch.stand_ins import StandIn
from restpoint._torch.tensors import is_sharded


class ChangeTracker:
    """Holds a fingerprint of each unchanged tensor of one model, and the names of the changed ones."""

    def __init__(self) -> None:
        self.fingerprints: dict[str, Fingerprint] = {}
        """Of the tensors that have not changed."""
        self.changed: set[str] = set()
        self.steps = 0
        """The number of steps that any optimizer took between `start` and `stop`."""
        self._versions: dict[str, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._stepped: dict[int, weakref.ref[torch.Tensor]] = {}
        self._dirty: set[int] = set()

    def start(self) -> None:
        """Note the parameters of each optimizer step: fused and 8-bit optimizers write without torch counting it."""
        _hook_optimizers()
        _STARTED.add(self)

    def stop(self) -> None:
        """Stop noting optimizer steps."""
        _STARTED.discard(self)

    def mark_dirty(self, tensors: Iterable[torch.Tensor]) -> None:
        """Have the next refresh read these tensors again."""
        self._dirty.update(map(id, tensors))

    def was_stepped(self, tensor: torch.Tensor) -> bool:
        """Tell whether an optimizer has stepped this tensor with a gradient."""
        known = self._stepped.get(id(tensor))
        return known is not None and known() is tensor

    def refresh(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Bring `fingerprints` and `changed` up to date. All ranks must call it alike."""
        unchanged = {name: tensor for name, tensor in tensors.items() if name not in self.changed}
        known = {name: tensor for name, tensor in unchanged.items() if name in self.fingerprints}
        # The ranks must agree on which DTensors to read, so what one rank sees of their samples cannot count.
        samples = take_samples(
            {name: t for name, t in known.items() if self.fingerprints[name].dtype != OPAQUE and _has_own_values(t)}
        )
        dirty = {
            name
            for name, tensor in known.items()
            if self._versions[name][0]() is not tensor
            or self._versions[name][1] != _version(tensor)
            or id(tensor) in self._dirty
            or samples.get(name, self.fingerprints[name].samples) != self.fingerprints[name].samples
        }
        self._dirty.clear()
        # One that was stepped and whose samples differ needs no further proof.
        proven = {
            n
            for n in dirty
            if self.was_stepped(unchanged[n]) and samples.get(n) not in (None, self.fingerprints[n].samples)
        }
        unread = {
            name: t for name, t in unchanged.items() if name not in proven and (name in dirty or name not in known)
        }
        fresh = take_fingerprints(unread)
        outcomes = compare_fingerprints(
            {name: (self.fingerprints[name], fresh[name]) for name in fresh if name in known}
        )
        self.fingerprints |= fresh
        self._versions |= {name: (weakref.ref(tensor), _version(tensor)) for name, tensor in unread.items()}
        changed = proven | {name for name, outcome in outcomes.items() if outcome == "different"}
        self.changed |= changed
        self.forget(changed)

    def forget(self, names: Iterable[str]) -> None:
        """Drop the fingerprints of tensors that were given new values. The next refresh starts from those."""
        for name in list(names):
            self.fingerprints.pop(name, None)
            self._versions.pop(name, None)

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.steps += 1
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad or parameter.grad is not None:
                    self._dirty.add(id(parameter))
                    if not self.was_stepped(parameter) and parameter.grad is not None:
                        self._stepped[id(parameter)] = weakref.ref(parameter)


_STARTED: weakref.WeakSet[ChangeTracker] = weakref.WeakSet()


@cache
def _hook_optimizers() -> None:
    """Install one hook for good: a tracker may be collected during a step, when no hook can be removed."""

    def note(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            for tracker in _STARTED:
                tracker._note_step(optimizer)

    register_optimizer_step_pre_hook(note)


def _has_own_values(tensor: torch.Tensor) -> bool:
    return not is_sharded(tensor) and not tensor.is_meta


def _version(tensor: torch.Tensor) -> int:
    if isinstance(tensor, StandIn):
        return tensor.changes()
    return 0 if tensor.is_inference() else tensor._version

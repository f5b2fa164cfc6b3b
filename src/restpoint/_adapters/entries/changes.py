"""Knows which of a model's tensors training has changed, without reading them all at each save.

Prints are taken once. After that, a tensor is read again only on a sign of change: an optimizer stepped it,
torch counted a write to it, it was replaced, or one of its samples moved, which shows writes through `.data`.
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
from restpoint._torch.tensors import is_sharded


class ChangeTracker:
    def __init__(self) -> None:
        self.fingerprints: dict[str, Fingerprint] = {}
        """Of the tensors that have not moved."""
        self.moved: set[str] = set()
        self.steps = 0
        """Optimizer steps, of any optimizer, while it was watching."""
        self._marks: dict[str, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._stepped: dict[int, weakref.ref[torch.Tensor]] = {}
        self._doubted: set[int] = set()

    def start(self) -> None:
        """Fused and 8-bit optimizers write without torch counting it, so note what each step is given."""
        _hook_optimizers()
        _WATCHING.add(self)

    def stop(self) -> None:
        _WATCHING.discard(self)

    def doubt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Read these again at the next look."""
        self._doubted.update(map(id, tensors))

    def was_stepped(self, tensor: torch.Tensor) -> bool:
        known = self._stepped.get(id(tensor))
        return known is not None and known() is tensor

    def look(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Bring `prints` and `moved` up to date. All ranks must call it alike."""
        still = {name: tensor for name, tensor in tensors.items() if name not in self.moved}
        known = {name: tensor for name, tensor in still.items() if name in self.fingerprints}
        # The ranks must agree on which DTensors to read, so what one rank sees of their samples cannot count.
        samples = take_samples(
            {name: t for name, t in known.items() if self.fingerprints[name].dtype != OPAQUE and _has_own_values(t)}
        )
        doubted = {
            name
            for name, tensor in known.items()
            if self._marks[name][0]() is not tensor
            or self._marks[name][1] != _version(tensor)
            or id(tensor) in self._doubted
            or samples.get(name, self.fingerprints[name].samples) != self.fingerprints[name].samples
        }
        self._doubted.clear()
        # One that was stepped and whose samples moved needs no further proof.
        sure = {
            n
            for n in doubted
            if self.was_stepped(still[n]) and samples.get(n) not in (None, self.fingerprints[n].samples)
        }
        unread = {name: t for name, t in still.items() if name not in sure and (name in doubted or name not in known)}
        fresh = take_fingerprints(unread)
        outcomes = compare_fingerprints(
            {name: (self.fingerprints[name], fresh[name]) for name in fresh if name in known}
        )
        self.fingerprints |= fresh
        self._marks |= {name: (weakref.ref(tensor), _version(tensor)) for name, tensor in unread.items()}
        changed = sure | {name for name, outcome in outcomes.items() if outcome == "different"}
        self.moved |= changed
        self.forget(changed)

    def forget(self, names: Iterable[str]) -> None:
        """These tensors have new values, which the next look takes as their first."""
        for name in list(names):
            self.fingerprints.pop(name, None)
            self._marks.pop(name, None)

    def _note(self, optimizer: torch.optim.Optimizer) -> None:
        self.steps += 1
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad or parameter.grad is not None:
                    self._doubted.add(id(parameter))
                    if not self.was_stepped(parameter) and parameter.grad is not None:
                        self._stepped[id(parameter)] = weakref.ref(parameter)


_WATCHING: weakref.WeakSet[ChangeTracker] = weakref.WeakSet()


@cache
def _hook_optimizers() -> None:
    """One hook, for good: a watch may be collected during a step, when torch cannot have its hooks removed."""

    def note(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            for watch in _WATCHING:
                watch._note(optimizer)

    register_optimizer_step_pre_hook(note)


def _has_own_values(tensor: torch.Tensor) -> bool:
    return not is_sharded(tensor) and not tensor.is_meta


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version

"""Makes `overlap=True` safe: training goes on while the tensors are still being copied to the staging buffer."""

import threading
import time
from collections.abc import Callable, Iterable
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from restpoint._errors import CheckpointError
from restpoint._log import listed
from restpoint._torch.shards import LiveTensor


class OverlapGuard:
    """Holds the next optimizer step until the copy has ended, and notices any other change before that."""

    def __init__(self) -> None:
        self.held_seconds = 0.0
        self._hook: Any = None
        self._copied = threading.Event()
        self._copied.set()
        self._lock = threading.Lock()
        self._watched: list[LiveTensor] = []
        self._versions: list[int] = []
        self._label: Callable[[int], str] = str
        self._changed: list[str] = []

    def optimizer_owned(self, optimizers: Iterable[torch.optim.Optimizer]) -> set[int]:
        """Return the ids of the tensors that only a step of these optimizers changes.

        That leaves out the parameters that they hold but do not train. Whatever changes those, such as the moving
        average of a momentum encoder, does not wait for a step.
        """
        # On every optimizer, not only these: a fused one changes parameters without torch counting it.
        self._hook = self._hook or register_optimizer_step_pre_hook(lambda *_: self.release())
        ids: set[int] = set()
        for optimizer in optimizers:
            if getattr(type(optimizer).step, "hooked", False):  # Without torch's wrapper on step(), no hook runs.
                held = list(chain.from_iterable(group["params"] for group in optimizer.param_groups))
                trainable = set(map(id, compress(held, map(attrgetter("requires_grad"), held))))
                # Plain SGD has no state.
                ids |= trainable.intersection(map(id, optimizer.state)) if optimizer.state else trainable
                fields = [state.values() for state in optimizer.state.values() if isinstance(state, dict)]
                ids.update(map(id, chain.from_iterable(fields)))
        return ids

    def watch(self, tensors: list[LiveTensor], label: Callable[[int], str]) -> None:
        """Start to guard the tensors that are still to be copied. `label` names one by its index."""
        self._watched, self._versions, self._label = tensors, _versions(tensors), label
        self._changed = []
        self._copied.clear()

    def copy_ended(self) -> None:
        """Let the optimizer go on. The copying thread calls this."""
        self._compare()
        self._copied.set()

    def release(self) -> None:
        """Wait for the copy, on the training thread. After this, training may change anything."""
        if self._watched:
            start = time.perf_counter()
            self._copied.wait()
            self._compare(final=True)
            self.held_seconds += time.perf_counter() - start

    def confirm(self) -> None:
        """Raise CheckpointError if a tensor changed during the copy. Call this just before the commit.

        torch counts a change when it ends, so one that was in progress at `copy_ended` shows only here.
        """
        self._compare(final=True)
        if self._changed:
            raise CheckpointError(
                f"{listed(self._changed)} changed between the save and the next optimizer.step(), when overlap=True "
                "was still copying, so this save was not committed. The earlier checkpoints are whole. "
                "Call run.wait() before such a change, or use overlap=False."
            )

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _compare(self, *, final: bool = False) -> None:
        with self._lock:
            pairs = enumerate(zip(_versions(self._watched), self._versions, strict=False))
            self._changed = self._changed or [self._label(index) for index, (now, then) in pairs if now != then]
            if final:
                self._watched = []


def _versions(tensors: list[LiveTensor]) -> list[int]:
    return list(map(attrgetter("_version"), tensors))

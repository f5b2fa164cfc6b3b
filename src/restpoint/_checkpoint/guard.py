"""For overlap=True: holds each optimizer's next step until its tensors are copied, and notices earlier changes."""

import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from restpoint._errors import CheckpointError
from restpoint._log import listed
from restpoint._state.tensors import local


class Guard:
    def __init__(self) -> None:
        self.held_seconds = 0.0
        self._hooks: dict[torch.optim.Optimizer, Any] = {}
        self._copied = threading.Event()
        self._copied.set()
        self._lock = threading.Lock()
        self._watched: list[tuple[str, torch.Tensor, int]] = []
        self._changed: list[str] = []

    def steady(self, optimizers: Iterable[torch.optim.Optimizer]) -> set[int]:
        """The ids of the tensors that only a step of these optimizers changes."""
        ids: set[int] = set()
        for optimizer in optimizers:
            # Without torch's wrapper on step(), no hook would run.
            if getattr(type(optimizer).step, "hooked", False) and hasattr(optimizer, "_optimizer_step_pre_hooks"):
                if optimizer not in self._hooks:
                    self._hooks[optimizer] = optimizer.register_step_pre_hook(lambda *_: self.release())
                    hooks: Any = optimizer._optimizer_step_pre_hooks
                    hooks.move_to_end(self._hooks[optimizer].id, last=False)  # The user's own may change weights.
                for group in optimizer.param_groups:
                    ids.update(map(id, group["params"]))
                for state in optimizer.state.values():
                    ids.update(map(id, state.values() if isinstance(state, dict) else ()))
        return ids

    def watch(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        self._watched = [(label, tensor, _version(tensor)) for label, tensor in tensors]
        self._changed = []
        self._copied.clear()

    def copy_ended(self) -> None:
        self._compare()
        self._copied.set()

    def release(self) -> None:
        """On the training thread: wait for the copy. After this, training may change anything."""
        if self._watched:
            start = time.perf_counter()
            self._copied.wait()
            self._compare(final=True)
            self.held_seconds += time.perf_counter() - start

    def confirm(self) -> None:
        """Before the commit. torch counts a change when it ends, so one in progress at `copy_ended` shows only now."""
        self._compare(final=True)
        if self._changed:
            raise CheckpointError(
                f"{listed(self._changed)} changed between the save and the next optimizer.step(), when overlap=True "
                "was still copying, so this save was not committed. The earlier checkpoints are whole. "
                "Call run.wait() before such a change, or use overlap=False."
            )

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks = {}

    def _compare(self, *, final: bool = False) -> None:
        with self._lock:
            self._changed = self._changed or [label for label, t, version in self._watched if _version(t) != version]
            if final:
                self._watched = []


def _version(tensor: torch.Tensor) -> int:
    part = local(tensor)
    return tensor._version + (0 if part is tensor else part._version)

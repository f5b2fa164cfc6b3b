"""For overlap=True: holds each optimizer's next step until its tensors are copied, and notices earlier changes."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from restpoint._errors import CheckpointError
from restpoint._log import listed
from restpoint._torch.tensors import local


class OverlapGuard:
    def __init__(self) -> None:
        self.held_seconds = 0.0
        self._hook: Any = None
        self._copied = threading.Event()
        self._copied.set()
        self._lock = threading.Lock()
        self._watched: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._label: Callable[[int], str] = str
        self._changed: list[str] = []

    def optimizer_owned(self, optimizers: Iterable[torch.optim.Optimizer]) -> set[int]:
        """The ids of the tensors that only a step of these optimizers changes."""
        # On every optimizer, not only these: a fused one changes parameters without torch counting it.
        self._hook = self._hook or register_optimizer_step_pre_hook(lambda *_: self.release())
        ids: set[int] = set()
        for optimizer in optimizers:
            if getattr(type(optimizer).step, "hooked", False):  # Without torch's wrapper on step(), no hook runs.
                for group in optimizer.param_groups:
                    ids.update(map(id, group["params"]))
                for state in optimizer.state.values():
                    ids.update(map(id, state.values() if isinstance(state, dict) else ()))
        return ids

    def watch(self, tensors: list[torch.Tensor], label: Callable[[int], str]) -> None:
        self._watched, self._versions, self._label = tensors, _versions(tensors), label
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
        if self._hook is not None:
            self._hook.remove()

    def _compare(self, *, final: bool = False) -> None:
        with self._lock:
            pairs = enumerate(zip(_versions(self._watched), self._versions, strict=False))
            self._changed = self._changed or [self._label(index) for index, (now, then) in pairs if now != then]
            if final:
                self._watched = []


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    return [t._version if (part := local(t)) is t else t._version + part._version for t in tensors]

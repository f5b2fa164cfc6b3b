"""Puts edited optimizer and scheduler settings into effect after a restore, and leaves the moments alone."""

import copy
import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from restpoint._errors import CheckpointError
from restpoint._log import listed
from restpoint._state.entry import Entry
from restpoint._state.objects import ObjectEntry
from restpoint._state.optimizers import OptimizerEntry
from restpoint._state.settings import flat_settings
from restpoint._torch.wrappers import unwrap

_SHAPES_STATE = ("amsgrad", "centered", "fused", "capturable")
"""The saved moments fit only the value that these had."""
_NEVER_TRAINED = ("initial_lr", "max_lr", "min_lr", "weight_decay", "eps")
_SCHEDULED = ("lr", "betas", "momentum")


class EditedOptimizer:
    """One optimizer and its schedulers, with their settings as the script built them. Make it before the restore."""

    def __init__(self, entry: OptimizerEntry, entries: Mapping[str, Entry]) -> None:
        self._name, self._optimizer = entry.name, entry.optimizer
        self._schedulers = {
            other.name: other.value
            for other in entries.values()
            if isinstance(other, ObjectEntry) and _schedules(other, entry.optimizer)
        }
        self._script_groups = [
            {key: _copy(value) for key, value in group.items()} for group in self._optimizer.param_groups
        ]
        self._script_states = self._scheduler_states()
        self._script_counts = [_steps_of(scheduler) for scheduler in self._schedulers.values()]
        self.applied: set[str] = set()
        """The paths of the edits that are in effect."""
        self.notes: list[str] = []
        """What was done, in sentences for the log."""

    def guess(self, differing: Collection[str]) -> list[str]:
        """Select, for a checkpoint without a record, the differences that training cannot have made."""
        keys = (*_NEVER_TRAINED, *(() if self._schedulers else _SCHEDULED))
        paths = [f"{self._name}.param_groups.{n}.{key}" for n in range(len(self._script_groups)) for key in keys]
        # A replay gives the same values again if nothing was edited, so any difference may start one.
        replayed = self._schedulers if self._steps_to_replay() is not None else ()
        # But an integer of a scheduler that is not torch's may be its count of the steps.
        counters = self._own_integers(self._script_states)
        return [
            path
            for path in differing
            if path in paths or (path not in counters and any(_is_below(path, name) for name in replayed))
        ]

    def apply(self, edited: Collection[str]) -> None:
        """Give the edited settings their new values, and move the schedule to where the edited script has it."""
        changes = self._apply_to_groups(edited)
        of_schedulers = {path for path in edited if any(_is_below(path, name) for name in self._schedulers)}
        self.applied |= of_schedulers
        moves_schedule = bool(of_schedulers) or bool(changes - {"weight_decay", "eps"})
        # A function's own settings, such as the length of a Transformers schedule, are in no state dict.
        has_function = any(hasattr(part, "lr_lambdas") for one in self._schedulers.values() for part in _parts(one))
        if not self._schedulers or not (moves_schedule or has_function):
            return
        steps = self._steps_to_replay()
        replayed = steps is not None and self._replay(steps, of_schedulers, only_if_it_differs=not moves_schedule)
        if moves_schedule and not replayed:
            self._overlay(of_schedulers, new_rate="lr" in changes)

    def _apply_to_groups(self, edited: Collection[str]) -> set[str]:
        changes = set()
        by_key: dict[str, list[str]] = {}
        for path in edited:
            if _is_below(path, prefix := f"{self._name}.param_groups"):
                by_key.setdefault(".".join(path.removeprefix(f"{prefix}.").split(".")[:2]), []).append(path)
        for number, (group, script) in enumerate(zip(self._optimizer.param_groups, self._script_groups, strict=False)):
            for key in script:
                if (paths := by_key.get(f"{number}.{key}")) and not self._needs_other_state(group, key):
                    _set(group, key, script[key])
                    self.applied.update(paths)
                    changes.add(key)
        return changes

    def _needs_other_state(self, group: Mapping[str, Any], key: str) -> bool:
        # Only SGD makes its momentum buffer when it first needs one.
        starts_momentum = key == "momentum" and not group.get(key) and not isinstance(self._optimizer, torch.optim.SGD)
        return key in _SHAPES_STATE or starts_momentum

    def _steps_to_replay(self) -> int | None:
        """Give the number of times that the schedulers were stepped, or None if that does not decide the rate."""
        schedulers = self._schedulers.values()
        if len(self._optimizer.param_groups) != len(self._script_groups) or not all(map(_needs_only_steps, schedulers)):
            return None
        counts = {_steps_of(one) - first for one, first in zip(schedulers, self._script_counts, strict=True)}
        return min(counts) if len(counts) == 1 and min(counts) >= 0 else None

    def _own_integers(self, states: Mapping[str, Any]) -> dict[str, object]:
        """List the integers in the states of the schedulers that are not wholly of torch's own classes."""
        return {
            path: value
            for name, scheduler in self._schedulers.items()
            if not all(type(part).__module__.startswith("torch.") for part in _parts(scheduler))
            for path, value in flat_settings(states[name], name).items()
            if type(value) is int
        }

    def _replay(self, steps: int, edited: Collection[str], *, only_if_it_differs: bool) -> bool:
        """Step the schedulers from their start. Give False, and undo it, if that does not lead to the saved counts."""
        groups, schedulers = self._optimizer.param_groups, [*self._schedulers.values()]
        saved_states, saved_rates = self._scheduler_states(), [_copy(group["lr"]) for group in groups]
        scheduled = _numbers(schedulers[-1].get_last_lr())
        part_of_epoch = getattr(schedulers[0], "T_cur", 0) % 1
        self._load(self._script_states, [script["lr"] for script in self._script_groups])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of a scheduler that steps without its optimizer.
                _step(schedulers, steps)
                if part_of_epoch:
                    schedulers[0].step(schedulers[0].last_epoch + part_of_epoch)
        except ValueError as error:
            raise CheckpointError(
                f"The edited schedule of {listed(self._schedulers)} cannot go on from its step {steps:,}: {error}"
            ) from error
        # A subclass may count its steps in a field of its own, and leave `last_epoch` alone or start it anew.
        saved, reached = (self._own_integers(states) for states in (saved_states, self._scheduler_states()))
        if any(reached.get(path) != count for path, count in saved.items() if path not in edited):
            self._load(saved_states, saved_rates)
            return False
        rates = _numbers(group["lr"] for group in groups)
        if only_if_it_differs and rates == scheduled:
            self._load(saved_states, saved_rates)
        elif rates != _numbers(saved_rates):
            self.notes.append(
                f"The learning rate goes on at {listed(f'{rate:.6g}' for rate in dict.fromkeys(rates))}, where the "
                f"edited schedule is after {steps:,} steps."
            )
        return True

    def _overlay(self, edited: Collection[str], *, new_rate: bool) -> None:
        """Change only the edited fields of schedulers that depend on more than the step."""
        for name, scheduler in self._schedulers.items():
            scheduler.load_state_dict(_overlaid(scheduler.state_dict(), self._script_states[name], name, edited))
            if new_rate and hasattr(scheduler, "_last_lr"):
                scheduler._last_lr = [_copy(group["lr"]) for group in self._optimizer.param_groups]
        rate = "starts again from the script's, without the changes so far" if new_rate else "stays as it was saved"
        self.notes.append(
            f"The schedule of {listed(self._schedulers)} was not replayed, since it may depend on more than the step. "
            f"Its counters stay as they were saved, and the learning rate {rate}, until the scheduler next sets it."
        )

    def _scheduler_states(self) -> dict[str, Any]:
        return {name: copy.deepcopy(scheduler.state_dict()) for name, scheduler in self._schedulers.items()}

    def _load(self, states: Mapping[str, Any], rates: list[Any]) -> None:
        for name, scheduler in self._schedulers.items():
            scheduler.load_state_dict(copy.deepcopy(states[name]))
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            _set(group, "lr", rate)


def _schedules(entry: ObjectEntry, optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether an entry is this optimizer's scheduler. Many hand-written ones descend from no class of torch's."""
    is_scheduler = entry.role == "scheduler" or callable(getattr(entry.value, "step", None))
    return is_scheduler and unwrap(getattr(entry.value, "optimizer", None)) is optimizer


def _overlaid(saved: Any, script: Any, path: str, edited: Collection[str]) -> Any:
    """Give a scheduler's saved state with the script's value at each edited path, at whatever depth."""
    if path in edited and not path.endswith("._last_lr"):
        return copy.deepcopy(script)
    if isinstance(saved, Mapping) and isinstance(script, Mapping):
        merged = copy.copy(saved) if isinstance(saved, dict) else dict(saved)
        for key in {**saved, **script}:
            if key in script and (key in saved or f"{path}.{key}" in edited):
                merged[key] = _overlaid(saved.get(key), script[key], f"{path}.{key}", edited)
            elif f"{path}.{key}" in edited:
                del merged[key]
        return merged
    if isinstance(saved, list) and isinstance(script, list) and len(saved) == len(script):
        return [_overlaid(saved[n], script[n], f"{path}.{n}", edited) for n in range(len(saved))]
    return copy.deepcopy(script) if any(each.startswith(f"{path}.") for each in edited) else saved


def _step(schedulers: list[Any], steps: int) -> None:
    if steps and len(schedulers) == 1 and type(schedulers[0]) is LambdaLR:  # It needs none of the earlier steps.
        schedulers[0].last_epoch += steps - 1
        schedulers[0]._step_count += steps - 1
        steps = 1
    for _ in range(steps):
        for scheduler in schedulers:
            scheduler.step()


def _parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _parts(inner)


def _steps_of(scheduler: Any) -> int:
    """Count a scheduler's steps. A ChainedScheduler keeps no count of its own."""
    return next((part.last_epoch for part in _parts(scheduler) if hasattr(part, "last_epoch")), 0)


def _needs_only_steps(scheduler: Any) -> bool:
    """Tell whether a scheduler is one of torch's kind that steps without being told a metric."""
    parameters = inspect.signature(scheduler.step).parameters.values() if isinstance(scheduler, LRScheduler) else None
    return parameters is not None and all(each.name == "epoch" for each in parameters)


def _is_below(path: str, parent: str) -> bool:
    return path == parent or path.startswith(f"{parent}.")


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _numbers(rates: Any) -> list[float]:
    return [float(rate) for rate in rates]


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    """Set a group's setting. A tensor keeps its identity, which a compiled step depends on."""
    if isinstance(group.get(key), torch.Tensor):
        group[key].fill_(float(value))
    else:
        group[key] = _copy(value)

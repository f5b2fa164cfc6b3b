"""What a fit depends on, and Lightning's checkpoint lacks: random numbers, logged metrics, gradients, and freezing."""

import dataclasses
import random
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torchmetrics import Metric

from restpoint._device import device_at
from restpoint._torch.rng import get_rng_state, set_rng_state
from restpoint._trees import tree_map
from restpoint.integrations.lightning._versions import exceptions, logged_results

_GLOBALS = {"python": random, "numpy": np.random, "torch": torch.default_generator}
_SUMS = ("value", "cumulated_batch_size", "_forward_cache")
Flags = dict[str, dict[str, bool]]


def rng_states(device: torch.device) -> dict[str, Any]:
    """Get the states of the global generators, and of the device's.

    They hold no NumPy array, which torch.load would refuse if Lightning's own plugin has written the checkpoint.
    """
    states: dict[str, Any] = {name: get_rng_state(generator, compact=True) for name, generator in _GLOBALS.items()}
    if device.type != "cpu":
        states[device.type] = device_at(device).get_rng_state()
    return dict(tree_map(lambda x, _: torch.from_numpy(x.astype(np.int64)) if isinstance(x, np.ndarray) else x, states))


def set_rng_states(states: dict[str, Any], device: torch.device) -> None:
    for name, generator in _GLOBALS.items():
        state = states[name]
        if name != "torch":
            state = tree_map(lambda x, _: x.numpy().astype(np.uint64) if torch.is_tensor(x) else x, state)
        set_rng_state(generator, state)
    if device.type in states:
        device_at(device).set_rng_state(states[device.type])


def flags_of(trainer: Any) -> Flags:
    """Get the switches that fine-tuning callbacks turn, each by the name of its parameter or module."""
    module = trainer.lightning_module
    parts = dict(module.named_modules())
    modes = {name: part.training for name, part in parts.items()}
    return {
        "requires_grad": {name: parameter.requires_grad for name, parameter in module.named_parameters()},
        "training": dict(trainer.fit_loop.epoch_loop.val_loop._module_mode.mode) if trainer.validating else modes,
        "track_running_stats": {
            name: part.track_running_stats for name, part in parts.items() if "track_running_stats" in vars(part)
        },
    }


def changed_flags(before: Flags, now: Flags) -> Flags:
    """Keep only what training has changed, so that a resume leaves alone what the user has edited in the script."""
    return {
        flag: {name: value for name, value in values.items() if before[flag].get(name) != value}
        for flag, values in now.items()
    }


def set_flags(module: torch.nn.Module, flags: Flags) -> None:
    parameters, parts = dict(module.named_parameters()), dict(module.named_modules())
    for flag, values in flags.items():
        owners = parameters if flag == "requires_grad" else parts
        for name in values.keys() & owners.keys():
            setattr(owners[name], flag, values[name])


def gradients_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}


def set_gradients(module: torch.nn.Module, gradients: dict[str, torch.Tensor]) -> None:
    for name, parameter in module.named_parameters():
        if name in gradients:
            parameter.grad = gradients[name].to(parameter.device)


def logged_state(trainer: Any, *, only_training: bool) -> dict[str, Any]:
    """Get the latest metrics, which schedulers and callbacks monitor, and this epoch's running sums.

    Of torchmetrics' objects it takes those whose state is of a fixed size. With `only_training`, it leaves out those
    that no training step has logged, because a validation is under way and will start over.
    """
    module, logs = trainer.lightning_module, trainer._logger_connector
    results = {key: one for key, one in trainer.fit_loop.epoch_loop._results.items() if not one.has_reset}
    logged = {one.meta.metric_attribute for one in results.values()}
    objects = {
        name: {"state": dict(part.metric_state), "count": part.update_count}
        for name, part in module.named_modules()
        if isinstance(part, Metric)
        and part.update_called
        and (name in logged or not only_training)
        and all(isinstance(value, torch.Tensor) for value in part.metric_state.values())
    }
    sums = {
        key: _describe(one)
        for key, one in results.items()
        if one.meta.sync.group is None and (one.is_tensor or one.meta.metric_attribute in objects)
    }
    latest = {name: value.detach() for name, value in logs._callback_metrics.items() if torch.is_tensor(value)}
    return {"latest": latest, "sums": sums, "objects": objects}


def set_logged_state(trainer: Any, saved: dict[str, Any], hooks: ExitStack) -> None:
    device, parts = trainer.strategy.root_device, dict(trainer.lightning_module.named_modules())
    trainer._logger_connector._callback_metrics.update({name: x.to(device) for name, x in saved["latest"].items()})
    objects = {name: state for name, state in saved["objects"].items() if isinstance(parts.get(name), Metric)}
    for name, state in objects.items():
        for key, value in state["state"].items():
            setattr(parts[name], key, value.to(device))
        parts[name]._update_count = state["count"]
    for key, one in saved["sums"].items():
        meta = logged_results._Metadata(**one["settings"])
        meta.sync = logged_results._Sync(
            trainer.strategy.reduce, one["syncs"] and trainer.world_size > 1, one["rank_zero_only"]
        )
        result = logged_results._ResultMetric(meta, is_tensor=bool(one["sums"]))
        for name, value in one["sums"].items():
            setattr(result, name, value.to(device))
        if not result.is_tensor:
            if meta.metric_attribute not in objects:
                continue
            result.value = parts[meta.metric_attribute]
        result._update_count = 1
        trainer.fit_loop.epoch_loop._results[key] = result
    _tolerate_edits(trainer.fit_loop.epoch_loop._results, hooks)


def _tolerate_edits(results: Any, hooks: ExitStack) -> None:
    """Let a restored sum start over if the script now logs it with other settings, which Lightning would refuse."""
    restored = set(results)

    def log(fx: str, name: str, value: Any, **settings: Any) -> None:
        if (key := f"{fx}.{name}") in restored:
            restored.remove(key)
            with suppress(exceptions.MisconfigurationException):
                return type(results).log(results, fx, name, value, **settings)  # type: ignore[no-any-return]
            del results[key]
        type(results).log(results, fx, name, value, **settings)

    hooks.enter_context(patch.object(results, "log", log))


def _describe(result: Any) -> dict[str, Any]:
    meta = result.meta
    settings = {field.name: getattr(meta, field.name) for field in dataclasses.fields(meta) if field.name != "_sync"}
    sums = {name: getattr(result, name, None) for name in _SUMS} if result.is_tensor else {}
    return {
        "settings": settings | {"reduce_fx": meta.reduce_fx.__name__},
        "syncs": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "sums": {name: value.detach() for name, value in sums.items() if value is not None},
    }

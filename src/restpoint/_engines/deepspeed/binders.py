"""Recognises a DeepSpeed engine in `state`, and its optimizer and scheduler."""

from collections.abc import Sequence

import torch

from restpoint._engines.deepspeed.internals import EngineInternals, has_masters_elsewhere, is_engine
from restpoint._engines.deepspeed.optimizers import EngineOptimizerEntry, MasterOptimizerEntry
from restpoint._engines.deepspeed.weights import DeepSpeedEntry
from restpoint._log import log
from restpoint._state.app_state import AppState, Binder
from restpoint._state.entry import Entry
from restpoint._state.objects import ObjectEntry
from restpoint._torch.wrappers import unwrap


def bind_deepspeed(for_modules: Sequence[Binder], name: str, value: object, app_state: AppState) -> Entry | None:
    """Make the entry for an engine, or for the optimizer or scheduler of one in the same state. None for all else.

    One of the binders `for_modules` makes the entry of the engine's module.
    """
    if is_engine(engine := unwrap(value)):
        internals = EngineInternals(name, engine)
        entries = (binder(name, internals.module, app_state) for binder in for_modules)
        return DeepSpeedEntry(name, internals, next(entry for entry in entries if entry is not None))
    is_copy = isinstance(value, torch.nn.Module) and has_masters_elsewhere(value)
    if not (is_copy or callable(getattr(value, "step", None))):
        return None
    engines = [key for key, other in app_state.state.items() if is_engine(unwrap(other))]
    if is_copy and not engines:
        log.warning(
            "state[%r] is only the working copy of a model that DeepSpeed trains. Its next step undoes whatever is "
            "restored into that. To resume training, put the engine in the state.",
            name,
        )
    for key in engines:
        weights = app_state.entry_of(key)
        assert isinstance(weights, DeepSpeedEntry)
        if weights.internals.is_its_optimizer(value):
            kind = MasterOptimizerEntry if weights.internals.has_masters else EngineOptimizerEntry
            return kind(name, weights, app_state)
        if unwrap(value) is unwrap(weights.internals.scheduler):
            return ObjectEntry(name, unwrap(value), "scheduler")  # DeepSpeed's own are not torch's kind.
    return None

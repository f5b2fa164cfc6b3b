"""The kinds of entry that a `state` dict can hold.

To add a kind, subclass `Entry`, give it a `bind` class method, and add that method to `BINDERS`.
"""

from collections.abc import MutableMapping, Sequence
from functools import partial
from typing import Any

from restpoint._adapters.entries.binders import bind_adapter
from restpoint._engines.deepspeed.binders import bind_deepspeed
from restpoint._engines.fsdp1.binders import bind_fsdp1
from restpoint._engines.unsupported import refuse_unsupported_engine
from restpoint._engines.zero_redundancy import ZeroRedundancyEntry
from restpoint._state.app_state import AppState, Binder
from restpoint._state.entry import Entry
from restpoint._state.modules import ModuleEntry
from restpoint._state.objects import DataEntry, ObjectEntry
from restpoint._state.optimizers import OptimizerEntry
from restpoint._state.processors import ProcessorEntry
from restpoint._state.rng import GeneratorEntry, GlobalRngEntry
from restpoint._state.sentence_encoders import bind_sentence_encoder
from restpoint._state.values import ValueEntry

_FOR_MODULES: list[Binder] = [bind_adapter, bind_sentence_encoder, ModuleEntry.bind]
BINDERS: list[Binder] = [
    partial(bind_deepspeed, _FOR_MODULES),
    partial(bind_fsdp1, _FOR_MODULES),
    refuse_unsupported_engine,
    bind_adapter,
    bind_sentence_encoder,
    ModuleEntry.bind,
    ZeroRedundancyEntry.bind,
    OptimizerEntry.bind,
    GeneratorEntry.bind,
    DataEntry.bind,
    ObjectEntry.bind,
    ProcessorEntry.bind,
    ValueEntry.bind,
]
"""The first binder that returns an entry wins, so a special kind comes before the general kind that it resembles."""


def bind_state(state: MutableMapping[str, Any], *, rng: bool, extra: Sequence[Entry] = ()) -> AppState:
    """Bind each value of `state` to its kind of entry.

    With `rng`, the global RNGs are an entry too. `extra` holds the entries that an integration has made itself.
    """
    return AppState(state, BINDERS, [*extra, *([GlobalRngEntry(state)] if rng else [])])

"""Recognises the values in `state` of which only a part is saved. It imports no library that is not in use."""

import sys

from torch import nn

from restpoint._adapters.entries.trainable import Trainable, TrainableEntry
from restpoint._state.app_state import AppState
from restpoint._state.entry import Entry
from restpoint._torch.wrappers import is_instance, unwrap


def bind_adapter(name: str, value: object, app_state: AppState) -> Entry | None:
    """Make the entry for a model with PEFT adapters, a LyCORIS network or `trainable(...)`. None for all else."""
    if isinstance(value, Trainable):
        return TrainableEntry(name, value)
    module = unwrap(value)
    if not isinstance(module, nn.Module):
        return None
    if is_instance(module, "lycoris", "LycorisNetwork"):
        from restpoint._adapters.entries.lycoris import LycorisEntry

        return LycorisEntry(name, module)
    if "peft" in sys.modules:
        from restpoint._adapters.entries.peft import PeftEntry, has_adapters

        if has_adapters(module):
            return PeftEntry(name, module)
    return None

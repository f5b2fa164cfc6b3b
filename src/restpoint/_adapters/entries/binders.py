"""Recognises the values in `state` of which only a part is saved. It imports no library that is not in use."""

import sys

from torch import nn

from restpoint._adapters.entries.trainable import Trainable, TrainableEntry
from restpoint._errors import CheckpointError
from restpoint._state.app_state import AppState
from restpoint._state.entry import Entry
from restpoint._tested import TESTED, warn_if_untested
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
    return _peft_entry(name, module) if "peft" in sys.modules and has_adapters(module) else None


def has_adapters(module: nn.Module) -> bool:
    """Tell whether a module is a PEFT model, or has adapters injected."""
    if is_instance(module, "peft", "PeftModel"):
        return True
    # After merge_and_unload a model may still have the configs, but no layers. It is then a whole model.
    return bool(vars(module).get("peft_config")) and any(
        is_instance(part, "peft", "BaseTunerLayer") for part in module.modules()
    )


def _peft_entry(name: str, module: nn.Module) -> Entry:
    version = sys.modules["peft"].__version__
    try:
        from restpoint._adapters.entries.peft import PeftEntry
    except ImportError as error:
        raise CheckpointError(
            f"{name} has adapters of PEFT {version}, whose insides restpoint does not know. It works with PEFT "
            f"{TESTED['peft']}: install one of those."
        ) from error
    warn_if_untested("peft", version, "`restpoint drill` shows whether your adapter resumes exactly with it.")
    return PeftEntry(name, module)

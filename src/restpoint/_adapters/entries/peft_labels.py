"""Gives the tensors of a saved PEFT adapter and of a live one the labels by which a restore pairs them."""

import re
from collections.abc import Sequence

from restpoint._adapters.details import Settings, details_of
from restpoint._adapters.names import (
    LIVE,
    PEFT_PREFIX,
    TRAINED,
    by_component,
    component_settings,
    group_by_file,
    peft_spelling,
)
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._format.renaming import renamed
from restpoint._format.tensors import StoredTensor

# Before a factor, `base_layer` is all that tells apart the adapters of two parameters of one module.
_TO_THE_BASE = re.compile(r"(\.base_layer)+(?=\.(?!base_layer\.|lora_))")


def peft_label(name: str, prefix: str = "") -> str:
    """Strip from an entry's name what depends on how the adapter was attached, and on which library saved it.

    Messages and `skip` use this label too.
    """
    if name.startswith(LIVE):
        return LIVE + name.removeprefix(LIVE).removeprefix(PEFT_PREFIX)
    folder, slash, key = name.removeprefix(TRAINED).rpartition("/")
    key = key.removeprefix(PEFT_PREFIX if key.startswith(PEFT_PREFIX) else prefix)
    return folder + slash + _TO_THE_BASE.sub("", peft_spelling(key))


def peft_adapters(
    saved: StoredEntry, main: str, live: Sequence[str]
) -> tuple[dict[str, StoredTensor], dict[str, Settings | None]]:
    """Return the saved tensors by label and the settings by adapter, for a model whose main adapter is `main`.

    A lone adapter may have been renamed: PEFT's files do not hold its name.
    """
    details, groups = details_of(saved), group_by_file(saved.tensors)
    top = details.adapter if details.adapters and details.adapter and details.adapter in live else main
    configs = {top: details.config, **(details.adapters or {})}
    names = {name: name for name in groups.trained.values()}
    names |= {name: _with_adapter_renamed(name, details.adapter or top, top) for name in groups.live.values()}
    for folder, keys in groups.adapters.items():
        adapter = folder or top
        if saved.layout == Layout.DIFFUSERS_LORA and len(components := by_component(keys)) == 1:
            ((component, keys),) = components.items()
            configs[adapter] = component_settings(configs.get(adapter), component)
        names |= {name: key if adapter == main else f"{adapter}/{key}" for key, name in keys.items()}
    return renamed(saved.tensors, lambda name: peft_label(names[name]), saved.name), configs


def _with_adapter_renamed(key: str, old: str, new: str) -> str:
    """Rename the adapter in a live key. It is the last part of that name, since a module above may have it too."""
    before, found, after = f"{key}.".rpartition(f".{old}.")
    return f"{before}.{new}.{after}"[:-1] if found else key

"""Pairs a saved PEFT adapter with a live one, and compares their settings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from restpoint._adapters.details import Settings, details_of
from restpoint._adapters.names import by_component, component_settings, group_by_file, peft_label
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor

# These say where an adapter goes. Many spellings pick the same modules, so they count only if the tensors differ.
_PLACES = frozenset(
    {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "rank_pattern"}
)
# These change neither what the saved tensors mean nor what the model computes from them.
_INCIDENTAL = frozenset(
    {
        "auto_mapping",
        "base_model_name_or_path",
        "corda_config",
        "eva_config",
        "fan_in_fan_out",
        "inference_mode",
        "loftq_config",
        "lora_ga_config",
        "megatron_core",
        "peft_version",
        "revision",
        "runtime_config",
        "task_type",
        "tokenizer_kwargs",
        "tokenizer_name_or_path",
    }
)


def peft_adapters(
    saved: StoredEntry, main: str, live: Sequence[str]
) -> tuple[dict[str, StoredTensor], dict[str, Settings | None]]:
    """Return the saved tensors by label and the settings by adapter, for a model whose main adapter is `main`.

    A lone adapter may have been renamed: PEFT's files do not hold its name.
    """
    details, groups = details_of(saved), group_by_file(saved.tensors)
    top = details.adapter if details.adapters and details.adapter and details.adapter in live else main
    configs = {top: details.config, **(details.adapters or {})}
    names = {peft_label(name): name for name in (*groups.trained.values(), *groups.live.values())}
    for folder, keys in groups.adapters.items():
        adapter = folder or top
        if saved.layout == Layout.DIFFUSERS_LORA and len(components := by_component(keys)) == 1:
            ((component, keys),) = components.items()
            configs[adapter] = component_settings(configs.get(adapter), component)
        names |= {peft_label(key if adapter == main else f"{adapter}/{key}"): name for key, name in keys.items()}
    return {label: saved.tensors[name] for label, name in names.items()}, configs


def differing_settings(saved: Mapping[str, Any], live: Mapping[str, Any], same_places: bool) -> Iterator[str]:
    """Describe each setting that differs and matters. `same_places` says that both adapt the same modules."""
    for name, value in live.items():
        incidental = name in _INCIDENTAL or "dropout" in name or "init" in name.split("_")
        if name in saved and not incidental and not (same_places and name in _PLACES):
            there, here = (
                sorted(v, key=str) if name in _PLACES and isinstance(v, list) else v for v in (saved[name], value)
            )
            if (there or None) != (here or None):
                yield f"{name} is {there!r} in the checkpoint, {here!r} here"

"""Lines a saved PEFT adapter up with a live one: the names of its tensors, and its settings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from restpoint._adapters.parts import (
    LIVE,
    PEFT_PREFIX,
    TRAINED,
    by_component,
    component_config,
    peft_spelling,
    split_key,
)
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


def peft_label(name: str, prefix: str) -> str:
    """A tensor's name without what depends on how the adapter was attached and which library saved it."""
    if name.startswith(LIVE):
        return name
    owner, key = ("", name.removeprefix(TRAINED)) if name.startswith(TRAINED) else split_key(name)
    key = key.removeprefix(PEFT_PREFIX if key.startswith(PEFT_PREFIX) else prefix)
    key = peft_spelling(key).replace(".base_layer.", ".")
    return f"{owner}/{key}" if owner else key


def peft_adapters(
    saved: StoredEntry, main: str, live: Sequence[str]
) -> tuple[dict[str, StoredTensor], dict[str, dict[str, Any] | None]]:
    """The saved tensors by label, and the settings by adapter, for a model whose adapter `main` lies at the top.

    A lone adapter may have been renamed: PEFT's files do not hold its name.
    """
    others = saved.details.get("adapters") or {}
    top = str(saved.details.get("adapter"))
    top = top if others and top in live else main
    configs = {top: saved.details.get("config"), **others}
    files: dict[str, dict[str, StoredTensor]] = {}
    tensors = {}
    for name, tensor in saved.tensors.items():
        if name.startswith((LIVE, TRAINED)):
            tensors[peft_label(name, "")] = tensor
        else:
            owner, key = split_key(name)
            files.setdefault(owner or top, {})[key] = tensor
    for adapter, own in files.items():
        if saved.layout == "diffusers-lora" and len(parts := by_component(own)) == 1:
            ((component, own),) = parts.items()
            configs[adapter] = component_config(configs.get(adapter), component)
        folder = "" if adapter == main else f"{adapter}/"
        tensors |= {peft_label(folder + key, ""): tensor for key, tensor in own.items()}
    return tensors, configs


def differing_settings(saved: Mapping[str, Any], live: Mapping[str, Any], same_places: bool) -> Iterator[str]:
    for name, value in live.items():
        incidental = name in _INCIDENTAL or "dropout" in name or "init" in name.split("_")
        if name in saved and not incidental and not (same_places and name in _PLACES):
            there, here = (
                sorted(v, key=str) if name in _PLACES and isinstance(v, list) else v for v in (saved[name], value)
            )
            if (there or None) != (here or None):
                yield f"{name} is {there!r} in the checkpoint, {here!r} here"

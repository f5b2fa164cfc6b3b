"""Compares the settings of a saved adapter with those of a live one."""

from collections.abc import Iterator, Mapping
from typing import Any

# These say where an adapter goes. Many spellings pick the same modules, so they count only if the tensors differ.
_PLACES = frozenset(
    {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "rank_pattern"}
)
# These change neither what the saved tensors mean nor what the model computes from them.
_INCIDENTAL = frozenset(
    {
        "astra_config",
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
        "progressbar",
        "revision",
        "runtime_config",
        "runtime_offload_base_weight",
        "task_type",
        "tokenizer_kwargs",
        "tokenizer_name_or_path",
    }
)
# These sound like ways of initialising, but give AdaLoRA its scale and PSOFT the frozen factors that it does not save.
_LASTING = frozenset({"init_r", "ab_svd_init"})


def differing_settings(saved: Mapping[str, Any], live: Mapping[str, Any], same_places: bool) -> Iterator[str]:
    """Describe each setting that differs and matters. `same_places` says that both adapt the same modules."""
    for name, value in live.items():
        incidental = name in _INCIDENTAL or "dropout" in name or ("init" in name.split("_") and name not in _LASTING)
        if name not in saved or incidental or (same_places and name in _PLACES):
            continue
        there, here = (_comparable(name, each, same_places) for each in (saved[name], value))
        if (there or None) != (here or None):
            yield f"{name} is {there!r} in the checkpoint, {here!r} here"


def _comparable(name: str, value: Any, same_places: bool) -> Any:
    """Sort each list of names, since PEFT uses it as a set and may write it in any order. Lists of numbers stay."""
    if isinstance(value, dict):
        return {key: _comparable(key, item, same_places) for key, item in value.items()}
    if not isinstance(value, list) or not (name in _PLACES or all(isinstance(item, str) for item in value)):
        return value
    if name == "target_parameters" and same_places:  # The tensors' names show the modules, but not the parameters.
        value = [item.rpartition(".")[2] for item in value]
    return sorted(dict.fromkeys(value), key=str)

"""The files that an adapter lies in, under the names and with the metadata that its library loads."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from restpoint._adapters.parts import LIVE, TRAINED, by_component, split_key
from restpoint._errors import CheckpointError
from restpoint._format.blobs import is_safe_key
from restpoint._stores import join

# Not model.safetensors: from_pretrained would load that, and fill the rest with random numbers.
_PARTIAL = "trainable.safetensors"
_SIDE_FOLDER = "beside_adapter"
"""Diffusers takes any safetensors file at the top of a folder for a LoRA."""
_SIDE_FILES = {TRAINED: f"{_SIDE_FOLDER}/trained.safetensors", LIVE: f"{_SIDE_FOLDER}/live.safetensors"}


class Placement(NamedTuple):
    weights: dict[str, tuple[dict[str, str], dict[str, str]]]
    """For each file: the entry's name for each name in the file, and the file's metadata."""
    configs: dict[str, bytes]


def place(layout: str, names: Iterable[str], details: Mapping[str, Any]) -> Placement:
    """Where the tensors of an entry go, from the entry's folder."""
    placement = Placement({}, {})
    groups: dict[str, dict[str, str]] = {}
    for name in names:
        owner, inner = ("", name) if layout in ("trainable", "head") else split_key(name)
        groups.setdefault(owner, {})[inner] = name
    for owner, group in groups.items():
        if side := _SIDE_FILES.get(f"{owner}/"):
            placement.weights[side] = (group, {})
            continue
        if owner and not is_safe_key(owner):
            raise CheckpointError(f"An adapter called {owner!r} cannot have a folder of its name. Rename it.")
        config = details.get("adapters", {}).get(owner) if owner else details.get("config")
        file, metadata = _main_file(layout, config, group)
        placement.weights[join(owner, file)] = (group, metadata)
        if layout == "peft" and config is not None:
            text = json.dumps(config, indent=2, sort_keys=True)
            placement.configs[join(owner, "adapter_config.json")] = text.encode() + b"\n"
    return placement


def _main_file(layout: str, config: dict[str, Any] | None, names: Iterable[str]) -> tuple[str, dict[str, str]]:
    if layout == "peft":
        return "adapter_model.safetensors", {}
    if layout == "diffusers-lora":
        # The loader looks for each setting under the same prefix as the tensors.
        if config is not None and not any("." in key for key in config):
            parts = by_component(dict.fromkeys(names))
            config = {f"{part}.{key}".lstrip("."): value for part in parts for key, value in config.items()}
        metadata = {} if config is None else {"lora_adapter_metadata": json.dumps(config, sort_keys=True)}
        return "pytorch_lora_weights.safetensors", metadata
    if layout == "lycoris":
        algo = str((config or {}).get("algo") or ("lokr" if any(".lokr_" in name for name in names) else "lycoris"))
        if not algo.replace("-", "").isalnum():
            raise CheckpointError(f"{algo!r} is not the name of a LyCORIS algorithm.")
        metadata = {} if config is None else {f"{algo}_config": json.dumps(config, sort_keys=True)}
        return f"{algo}_weights.safetensors", {"format": "lycoris", "algo": algo, **metadata}
    return _PARTIAL, {}

"""Lays an adapter out in files, under the names and with the metadata that its library loads."""

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

from restpoint._adapters.details import AdapterDetails, Settings
from restpoint._adapters.detect import PEFT_CONFIG
from restpoint._adapters.names import by_component, check_adapter_name, group_by_file, pipeline_settings
from restpoint._errors import CheckpointError
from restpoint._format.layouts import Layout, traits_of
from restpoint._stores import join

_SIDE_FOLDER = "beside_adapter"
"""Where our own tensors go: Diffusers takes any safetensors file at the top of a folder for a LoRA."""


class AdapterFile(NamedTuple):
    """One safetensors file."""

    tensors: dict[str, str]
    """For each name in the file, the name in the entry."""
    metadata: dict[str, str]


class AdapterFiles(NamedTuple):
    """All files of an entry, by key from the entry's folder."""

    weights: dict[str, AdapterFile]
    configs: dict[str, bytes]


def adapter_files(layout: str, names: Iterable[str], details: AdapterDetails) -> AdapterFiles:
    """Decide which file each of an entry's tensors goes to, and render the config files."""
    files, traits = AdapterFiles({}, {}), traits_of(layout)
    if traits.trained_subset:
        if tensors := {name: name for name in names}:
            files.weights[traits.file] = AdapterFile(tensors, {})
        return files
    groups = group_by_file(names)
    for folder, tensors in groups.adapters.items():
        if folder:
            check_adapter_name(folder)
        settings = details.settings_of(folder)
        name, metadata = _name_and_metadata(layout, settings, tensors)
        files.weights[join(folder, name)] = AdapterFile(tensors, metadata)
        if layout == Layout.PEFT and settings is not None:
            files.configs[join(folder, PEFT_CONFIG)] = json.dumps(settings, indent=2, sort_keys=True).encode() + b"\n"
    for stem, tensors in (("trained", groups.trained), ("live", groups.live)):
        if tensors:
            files.weights[f"{_SIDE_FOLDER}/{stem}.safetensors"] = AdapterFile(tensors, {})
    return files


def _name_and_metadata(layout: str, settings: Settings | None, keys: Collection[str]) -> tuple[str, dict[str, str]]:
    if layout == Layout.LYCORIS:
        algo = str((settings or {}).get("algo") or ("lokr" if any(".lokr_" in key for key in keys) else "lycoris"))
        if not algo.replace("-", "").isalnum():
            raise CheckpointError(f"{algo!r} is not the name of a LyCORIS algorithm.")
        metadata = {} if settings is None else {f"{algo}_config": json.dumps(settings, sort_keys=True)}
        return f"{algo}_weights.safetensors", {"format": "lycoris", "algo": algo, **metadata}
    metadata = {}
    if layout == Layout.DIFFUSERS_LORA and settings is not None:
        # The loader looks for each setting under the same prefix as the tensors.
        prefixed = pipeline_settings(settings, by_component(dict.fromkeys(keys)))
        metadata["lora_adapter_metadata"] = json.dumps(prefixed, sort_keys=True)
    return traits_of(layout).file, metadata

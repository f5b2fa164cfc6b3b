"""Joins the LoRAs of a pipeline's denoiser and text encoders into the one file that `load_lora_weights` takes."""

import dataclasses
import re
from collections.abc import Mapping

from restpoint._adapters.details import AdapterDetails, Settings, details_of
from restpoint._adapters.fingerprints.base import recorded_base
from restpoint._adapters.names import PEFT_PREFIX, TRAINED, group_by_file, pipeline_settings
from restpoint._adapters.parts import read_adapters
from restpoint._export.components import adapted_components
from restpoint._export.folder import ModelFolder
from restpoint._export.source import ExportSource
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import StoredEntry
from restpoint._hf.config import library_of

_TEXT_ENCODER = re.compile(r"text_encoder(?:_?(\d|one|two|three))?")
_SUFFIXES = {None: "", "1": "", "one": "", "two": "_2", "three": "_3"}


def trained_parts(source: ExportSource, base: ModelFolder | None) -> dict[str, StoredEntry]:
    """Name the component of the chosen adapter and of each other that belongs with it, the chosen one first.

    Returns nothing unless it adapts a denoiser, and the checkpoint has an adapter for a further component.
    """
    if not (main := _denoiser_of(source.entry)):
        return {}
    parts = {main: source.entry}
    for entry in source.other_models:
        if traits_of(entry.layout).needs_base and (name := _component_of(entry, base, parts)) and name not in parts:
            parts[name] = entry
    return parts if len(parts) > 1 else {}


def can_join(component: str, entry: StoredEntry) -> bool:
    """Tell whether `load_lora_weights` loads all of an adapter. Of text encoders, it adapts only CLIP's."""
    if entry.layout not in (Layout.PEFT, Layout.DIFFUSERS_LORA):
        return False
    is_loaded = component in ("unet", "transformer") or str(details_of(entry).model_class).startswith("CLIPText")
    return is_loaded and all(
        adapter.kind == "lora" and not (entry.layout == Layout.PEFT and adapter.replacements)
        for adapter in read_adapters(entry)
    )


def joined(parts: Mapping[str, tuple[StoredEntry, AdapterDetails]]) -> tuple[StoredEntry, AdapterDetails]:
    """Make one entry of several components' LoRAs. It keeps the first one's record of its base."""
    first, details = next(iter(parts.values()))
    tensors = {}
    transposed: list[str] = []
    settings: dict[str, Settings] = {}
    for component, (entry, own) in parts.items():
        groups = group_by_file(entry.tensors)
        for folder, names in groups.adapters.items():
            for key, name in names.items():
                bare = key.removeprefix(PEFT_PREFIX) if entry.layout == Layout.PEFT else key.partition(".")[2]
                tensors[f"{folder}/{component}.{bare}".lstrip("/")] = entry.tensors[name]
            settings.setdefault(folder, {}).update(pipeline_settings(own.settings_of(folder) or {}, [component]))
        tensors |= {f"{TRAINED}{component}.{key}": entry.tensors[name] for key, name in groups.trained.items()}
        transposed += own.transposed or ()
    details.config, details.adapters = settings.pop(""), dict(settings) or None
    details.transposed, details.unchanged = transposed, None
    return dataclasses.replace(first, tensors=tensors, layout=Layout.DIFFUSERS_LORA), details


def _denoiser_of(entry: StoredEntry) -> str | None:
    details = details_of(entry)
    if entry.layout == Layout.DIFFUSERS_LORA:
        adapters = read_adapters(entry)
        is_alone = len({adapter.component for adapter in adapters}) == 1
        return adapters[0].component if is_alone else None
    if library_of(details.model_config) != Layout.DIFFUSERS and not str(details.model_class).startswith("UNet"):
        return None
    return "unet" if "unet" in str(details.model_class).lower() else "transformer"


def _component_of(entry: StoredEntry, base: ModelFolder | None, taken: Mapping[str, StoredEntry]) -> str | None:
    """Tell an adapter's component from the pipeline, or else from its own name, its base's folder or its class."""
    if base is not None and base.is_pipeline:
        likely = adapted_components(entry, read_adapters(entry)[0], base, taken)
        return likely[0] if len(likely) == 1 else None
    recorded = recorded_base(entry)
    for name in ((recorded.name or "").rpartition("/")[2] if recorded else "", entry.name):
        if match := _TEXT_ENCODER.fullmatch(name):
            return f"text_encoder{_SUFFIXES.get(match[1], f'_{match[1]}')}"
        if name in ("transformer_2", "controlnet", "vae"):
            return name
    usual = {
        "CLIPTextModel": "text_encoder",
        "CLIPTextModelWithProjection": "text_encoder_2" if "unet" in taken else None,
    }
    return usual.get(details_of(entry).model_class or "")

"""Recognises the files of PEFT, Diffusers LoRA and LyCORIS, and finds the settings in their metadata."""

import json
import re
from collections.abc import Collection, Mapping

from restpoint._adapters.details import Settings
from restpoint._format.blobs import Blob
from restpoint._format.layouts import Layout

PEFT_CONFIG = "adapter_config.json"
_LYCORIS = re.compile(r"(lycoris|lora)_[^.]*\.(lokr_|hada_|oft_|diff)|lycoris_[^.]*\.lora_")
_LORA = re.compile(r"[._]lora[._](A|B|up|down|embedding_[AB]|linear_layer)\b")
_LORA_EXTRAS = re.compile(r"lora|\.alpha$|\.dora_scale$")


def adapter_layout(names: Collection[str]) -> Layout | None:
    """Tell an adapter's layout from its tensor names. None for a whole model, even one with adapters inside."""
    if any(_LYCORIS.match(name) for name in names):
        return Layout.LYCORIS
    if not any("lora" in name and _LORA.search(name) for name in names):
        return None
    if all(name.startswith("base_model.") for name in names):
        has_base = any(name.endswith(".base_layer.weight") and "embed" not in name for name in names)
        return None if has_base else Layout.PEFT
    return Layout.DIFFUSERS_LORA if all(_LORA_EXTRAS.search(name) for name in names) else None


def declared_layout(key: str, metadata: Mapping[str, str]) -> Layout | None:
    """Tell an adapter's layout from its file's name or metadata. None if neither declares one."""
    name = key.rpartition("/")[2]
    if "lokr_config" in metadata or metadata.get("format") == "lycoris" or name == "lokr_weights.safetensors":
        return Layout.LYCORIS
    if "lora_adapter_metadata" in metadata or name.startswith("pytorch_lora_weights."):
        return Layout.DIFFUSERS_LORA
    return Layout.PEFT if name.startswith("adapter_model.") else None


def settings_in_metadata(layout: str, metadata: Mapping[str, str], blob: Blob) -> Settings | None:
    """Read the settings that LyCORIS or Diffusers put in the metadata of `blob`. PEFT's are in PEFT_CONFIG."""
    fields: dict[str, tuple[str, ...]] = {
        Layout.LYCORIS: ("lokr_config", f"{metadata.get('algo')}_config"),
        Layout.DIFFUSERS_LORA: ("lora_adapter_metadata",),
    }
    field = next((field for field in fields.get(layout, ()) if field in metadata), None)
    if field is None:
        return None
    try:
        settings = json.loads(metadata[field])
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise blob.damaged(f"has a {field} in its metadata that is not a JSON object")
    return {"algo": field.removesuffix("_config")} | settings if layout == Layout.LYCORIS else settings

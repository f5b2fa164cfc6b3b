"""PEFT, Diffusers LoRA and LyCORIS files: how to tell them, and where their settings are."""

import json
import re
from collections.abc import Collection, Mapping

from restpoint._foreign.base import Folder
from restpoint._format.reader import StoredEntry
from restpoint._stores import join

PEFT_CONFIG = "adapter_config.json"
_LYCORIS = re.compile(r"(lycoris|lora)_[^.]*\.(lokr_|hada_|oft_|diff)|lycoris_[^.]*\.lora_")
_LORA = re.compile(r"[._]lora[._](A|B|up|down|embedding_[AB]|linear_layer)\b")
_LORA_EXTRAS = re.compile(r"lora|\.alpha$|\.dora_scale$")


def adapter_layout(names: Collection[str]) -> str | None:
    """The kind of adapter that these tensor names show. A whole model with adapters inside it is none."""
    if any(_LYCORIS.match(name) for name in names):
        return "lycoris"
    if not any("lora" in name and _LORA.search(name) for name in names):
        return None
    if all(name.startswith("base_model.") for name in names):
        return None if any(name.endswith(".base_layer.weight") and "embed" not in name for name in names) else "peft"
    return "diffusers-lora" if all(_LORA_EXTRAS.search(name) for name in names) else None


def declared_layout(key: str, metadata: Mapping[str, str]) -> str | None:
    """The kind of adapter that a file's name or metadata says it is."""
    name = key.rpartition("/")[2]
    if "lokr_config" in metadata or metadata.get("format") == "lycoris" or name == "lokr_weights.safetensors":
        return "lycoris"
    if "lora_adapter_metadata" in metadata or name.startswith("pytorch_lora_weights."):
        return "diffusers-lora"
    return "peft" if name.startswith("adapter_model.") else None


def add_settings(entry: StoredEntry, folder: Folder, key: str, metadata: Mapping[str, str]) -> None:
    """Put an adapter's settings, where there are any, in `details["config"]`."""
    if entry.layout == "peft" and folder.has(config := join(entry.folder, PEFT_CONFIG)):
        entry.details["config"] = folder.json(config)
    fields = {
        "lycoris": ("lokr_config", f"{metadata.get('algo')}_config"),
        "diffusers-lora": ("lora_adapter_metadata",),
    }
    if field := next((field for field in fields.get(entry.layout, ()) if field in metadata), None):
        try:
            settings = json.loads(metadata[field])
        except (ValueError, RecursionError):
            settings = None
        if not isinstance(settings, dict):
            raise folder.damaged(key, f"has a {field} in its metadata that is not a JSON object")
        algorithm = {"algo": field.removesuffix("_config")} if entry.layout == "lycoris" else {}
        entry.details["config"] = algorithm | settings

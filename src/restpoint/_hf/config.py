"""Reads a model's config.json, without importing its library or torch."""

from collections.abc import Mapping
from typing import Any, Literal


def library_of(config: Mapping[str, Any] | None) -> Literal["transformers", "diffusers", "module"]:
    """Tell which library wrote a config, as the layout of its weights. It is "module" if neither did."""
    keys = config or {}
    if "_class_name" in keys or "_diffusers_version" in keys:
        return "diffusers"
    return "transformers" if "model_type" in keys or "architectures" in keys else "module"

"""Reads a model's config.json, without importing its library or torch."""

from collections.abc import Mapping
from typing import Any

from restpoint._format.layouts import Layout


def library_of(config: Mapping[str, Any] | None) -> Layout:
    """Tell which library wrote a config, as the layout of its weights. It is Layout.MODULE if neither did."""
    keys = config or {}
    if "_class_name" in keys or "_diffusers_version" in keys:
        return Layout.DIFFUSERS
    return Layout.TRANSFORMERS if "model_type" in keys or "architectures" in keys else Layout.MODULE

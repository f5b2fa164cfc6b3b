"""Live Transformers and Diffusers models: how to recognise them, and the files that `from_pretrained` expects."""

import copy
import inspect
import json
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch

from restpoint._format.layouts import Layout
from restpoint._hf.hub_names import SavingRules
from restpoint._hf.versions import declared_ties
from restpoint._log import log
from restpoint._torch.tensors import identity
from restpoint._torch.wrappers import bare_name, is_instance


def layout_of(module: object) -> Layout:
    """Tell which library a live model belongs to. It is Layout.MODULE for any other `nn.Module`."""
    if is_instance(module, "transformers", "PreTrainedModel"):
        return Layout.TRANSFORMERS
    return Layout.DIFFUSERS if is_instance(module, "diffusers", "ModelMixin") else Layout.MODULE


def origin_of(module: Any) -> dict[str, str | None] | None:
    """Return the name and revision that a model was loaded from, if its library recorded them."""
    config = getattr(module, "config", None) if layout_of(module) != Layout.MODULE else None
    name = getattr(config, "_name_or_path", None)
    return {"name": os.fspath(name), "revision": getattr(config, "_commit_hash", None)} if name else None


def is_pipeline(value: object) -> bool:
    """Tell whether a value with `save_pretrained` is a whole Diffusers pipeline."""
    return hasattr(type(value), "components")


class PretrainedFiles:
    """What a Transformers or Diffusers model needs beside its weights, so that `from_pretrained` loads it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._is_diffusers = layout_of(model) == Layout.DIFFUSERS
        self._rendered: tuple[torch.dtype | None, Any, dict[str, bytes]] | None = None

    def aliases(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
        """Map each tied name that the library ties again on loading to the name that is stored.

        Any other tied tensor must be stored under each of its names, or the library would leave it at random values.
        """
        declared = {} if self._is_diffusers else declared_ties(self._model) or {}
        return {
            name: source
            for name, source in declared.items()
            if name in tensors
            and source in tensors
            and source not in declared
            and identity(tensors[name]) == identity(tensors[source])
        }

    @cached_property
    def details(self) -> dict[str, Any]:
        """What a manifest records of the model's conventions, so that an export need not import its library."""
        if self._is_diffusers or (ties := declared_ties(self._model)) is None:
            return {}
        names = [bare_name(self._model, name) for name, _ in self._model.named_parameters()]
        try:
            renamed = SavingRules(self._model).changes(names)
        except Exception as error:  # An export can ask the library itself, so this must not cost a checkpoint.
            log.debug("Transformers could not say how it saves %s: %r", type(self._model).__name__, error)
            return {}
        return {"conventions": {"ties": dict(ties), "renamed": renamed}}

    def configs(self, tensors: Iterable[torch.Tensor]) -> dict[str, bytes]:
        """Return the config files and any remote code, by file name."""
        if self._is_diffusers:
            return {"config.json": self._model.to_json_string().encode()}
        dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
        configs = [self._model.config, getattr(self._model, "generation_config", None)]
        # Rendering takes milliseconds, which is much of a stall; comparing does not.
        current = _attributes(configs)
        if self._rendered is None or self._rendered[:2] != (dtype, current):
            self._rendered = dtype, copy.deepcopy(current), _render(self._model, dtype, *copy.deepcopy(configs))
        return self._rendered[2]


def _attributes(value: Any) -> Any:
    """Replace each config with its attributes. Its own `==` raises for a setting that differs between layers."""
    if isinstance(value, list | tuple):
        return list(map(_attributes, value))
    if isinstance(value, dict):
        return {key: _attributes(item) for key, item in value.items()}
    return _attributes(vars(value)) if hasattr(type(value), "to_dict") and hasattr(value, "__dict__") else value


def _render(model: Any, dtype: torch.dtype | None, config: Any, generation: Any) -> dict[str, bytes]:
    kind = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    config.architectures = [kind.__name__]
    if dtype is not None:
        config.dtype = str(dtype).removeprefix("torch.")
    files = {}
    if getattr(model, "_auto_class", None):
        files = _remote_code(kind, model._auto_class, config)
    files["config.json"] = config.to_json_string().encode()
    if generation is not None and model.can_generate():
        settings = json.loads(generation.to_json_string())
        settings.pop("compile_config", None)
        files["generation_config.json"] = json.dumps(settings, indent=2).encode() + b"\n"
    return files


def _remote_code(kind: type, auto_class: str, config: Any) -> dict[str, bytes]:
    """Return the source files of a model with remote code, which `from_pretrained` looks for beside the weights."""
    from transformers.dynamic_module_utils import get_relative_import_files

    classes = {auto_class: kind} | ({"AutoConfig": type(config)} if getattr(config, "_auto_class", None) else {})
    files = {}
    for auto, defined in classes.items():
        source = inspect.getfile(defined)
        stem = os.path.basename(source).removesuffix(".py")
        config.auto_map = {**(getattr(config, "auto_map", None) or {}), auto: f"{stem}.{defined.__name__}"}
        for path in (source, *get_relative_import_files(source)):
            with open(path, "rb") as file:
                files[os.path.basename(path)] = file.read()
    return files

"""The layout of a sentence-transformers model: a Transformers model at the top, and a folder for each other module."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

MODULES = "modules.json"
SETTINGS = "config_sentence_transformers.json"
LORA = "lora"
"""The detail of a checkpoint's entry that describes a LoRA in its Transformers model."""
FILES_FOLDER = "sentence_transformers"
"""Where a checkpoint keeps these files. Beside its weights, whose names differ, they would pass for a whole model's."""

_FILE = re.compile(r"modules\.json|config_sentence_transformers\.json|sentence_\w+_config\.json|\d+_\w+/")
_BACKBONE = re.compile(r"[^.]+\.(auto_model|model)\.")


class EncoderParts(NamedTuple):
    """The names of a sentence encoder's tensors, sorted by the file that each is saved in."""

    prefix: str
    """What the names of the Transformers model's tensors start with."""
    folders: dict[str, str]
    """For the prefix of each further module that has tensors, its folder."""


def is_encoder_file(name: str) -> bool:
    """Tell whether a file, or a folder with its slash, describes the modules of a sentence encoder."""
    return bool(_FILE.fullmatch(name))


def may_be_encoder(names: Mapping[str, Any]) -> bool:
    """Tell whether a state dict starts as a sentence encoder's does."""
    return any(map(_BACKBONE.match, names))


def encoder_parts(names: Mapping[str, Any], modules: Any) -> EncoderParts | None:
    """Sort a state dict by the content of a modules.json. Gives None unless each tensor belongs to one of those."""
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        return None
    paths = {f"{module.get('name')}.": module.get("path") for module in modules}
    prefixes, folders = set(), {}
    for name in names:
        top = f"{name.partition('.')[0]}."
        if paths.get(top) == "" and (backbone := _BACKBONE.match(name)):
            prefixes.add(backbone[0])
        elif paths.get(top) and isinstance(path := paths[top], str):
            folders[top] = path
        else:
            return None
    return EncoderParts(prefixes.pop(), folders) if len(prefixes) == 1 else None

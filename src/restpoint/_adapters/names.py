"""Maps between the names that one tensor has in an entry, in an adapter's file and in the base model.

An adapter's entry, ours or another tool's, names its tensors so:

    NAME                      the main adapter, as its file names it
    OTHER/NAME                a further adapter, whose files lie in the sub-folder OTHER
    restpoint.trained/NAME    a trained tensor of the base that the adapter's file has no place for
    restpoint.live/NAME       for resuming only: a live tensor from which the file's tensors were computed
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from restpoint._adapters.details import Settings
from restpoint._errors import CheckpointError
from restpoint._format.blobs import is_safe_key

TRAINED = "restpoint.trained/"
LIVE = "restpoint.live/"
PEFT_PREFIX = "base_model.model."

_T = TypeVar("_T")
_COMPONENT = re.compile(r"(unet|transformer(?:_\d)?|text_encoder(?:_\d)?|controlnet|connectors)\.(.+)")
_OLD_ATTENTION = re.compile(r"\.processor\.(to_\w+?)_lora\.(down|up)\.weight$")


class TensorGroups(NamedTuple):
    """An entry's tensors by the file that they lie in. Each group maps a name in the file to the name in the entry."""

    adapters: dict[str, dict[str, str]]
    """By sub-folder; "" is the main adapter's."""
    trained: dict[str, str]
    live: dict[str, str]


def group_by_file(names: Iterable[str]) -> TensorGroups:
    """Sort the tensor names of an adapter's entry by the file that each belongs to."""
    groups = TensorGroups({}, {}, {})
    for name in names:
        if name.startswith(TRAINED):
            groups.trained[name.removeprefix(TRAINED)] = name
        elif name.startswith(LIVE):
            groups.live[name.removeprefix(LIVE)] = name
        else:
            folder, key = _split_folder(name)
            groups.adapters.setdefault(folder, {})[key] = name
    return groups


def check_adapter_name(name: str) -> None:
    """Raise CheckpointError if an adapter's name cannot be the name of its sub-folder."""
    if "/" in name or not is_safe_key(name):
        raise CheckpointError(f"An adapter called {name!r} cannot have a folder of its name. Rename it.")


def by_component(tensors: Mapping[str, _T]) -> dict[str, dict[str, _T]]:
    """Split a Diffusers file by the pipeline component before each key. A model's own file names no component."""
    matches = [match for key in tensors if (match := _COMPONENT.fullmatch(key))]
    if not tensors or len(matches) < len(tensors):
        return {"": dict(tensors)}
    components: dict[str, dict[str, _T]] = {}
    for match in matches:
        components.setdefault(match[1], {})[match[2]] = tensors[match[0]]
    return components


def component_settings(settings: Settings | None, component: str) -> Settings | None:
    """Pick one component's settings from a Diffusers file, which puts the component's name before each."""
    if settings is None or not _has_components(settings):
        return settings
    prefix = f"{component}."
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)} or None


def pipeline_settings(settings: Settings, components: Iterable[str]) -> Settings:
    """Put each component's name before each setting, which is the inverse of `component_settings`."""
    if _has_components(settings):
        return settings
    return {f"{component}.{key}".lstrip("."): value for component in components for key, value in settings.items()}


def peft_spelling(key: str) -> str:
    """Translate Diffusers' three older names for a LoRA's factors into PEFT's."""
    key = _OLD_ATTENTION.sub(lambda m: f".{m[1]}{'.0' * (m[1] == 'to_out')}.lora.{m[2]}.weight", key)
    key = re.sub(r"\.lora(?:_linear_layer)?\.(down|up)\.weight$", lambda m: f".lora_{'AB'[m[1] == 'up']}.weight", key)
    return key.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def name_in_base(key: str) -> str:
    """Translate a name in a PEFT file into the name that the base has without an adapter."""
    key = key.removeprefix(PEFT_PREFIX if key.startswith(PEFT_PREFIX) else "base_model.")
    return ".".join(part for part in key.split(".") if part not in ("base_layer", "original_module"))


def names_in_files(recorded: Collection[str], ties: Mapping[str, str], stored: Collection[str]) -> dict[str, str]:
    """Find the name that each recorded tensor of a base has in the base's files.

    That is its own name or a tied one, perhaps with one leading part more or less, as a task's head adds one.
    """
    shortened = {key.partition(".")[2]: key for key in stored}
    found: dict[str, str] = {}
    for alias, name in [*((name, name) for name in recorded), *ties.items()]:
        for key in (alias, alias.partition(".")[2], shortened.get(alias, "")):
            if name in recorded and key in stored and (key == alias or key not in recorded):
                found.setdefault(name, key)
    return found


def _split_folder(name: str) -> tuple[str, str]:
    folder, slash, key = name.partition("/")
    return (folder, key) if slash else ("", name)


def _has_components(settings: Settings) -> bool:
    return any("." in key for key in settings)

"""What differs between the models of the Transformers versions that restpoint knows: their ties and their names.

Transformers 5 declares both in tables. Version 4 shows ties only in the live parameters, and renames by patterns.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from restpoint._tested import TESTED, MinorVersion, minor_version, warn_if_untested


def transformers_version() -> MinorVersion:
    """Return the major and minor version of the installed Transformers. This imports it."""
    import transformers

    return minor_version(transformers.__version__)


def may_be_asked() -> bool:
    """Tell whether Transformers is new enough to be asked about a model's names and ties. Warn if it is not tested."""
    import transformers

    is_new_enough = transformers_version() >= TESTED["transformers"].oldest
    use = "Its rules for names and ties are used" if is_new_enough else "It is not asked about names and ties"
    warn_if_untested("transformers", transformers.__version__, f"{use}. Check an export with --verify.")
    return is_new_enough


def has_conversion_rules() -> bool:
    """Tell whether Transformers may fuse and split tensors as it loads them, which it does from version 5 on."""
    return transformers_version() >= (5, 0)


def converts_before_renaming() -> bool:
    """Tell whether `save_pretrained` converts tensors first and renames them then. Early releases of 5 do not."""
    from transformers.core_model_loading import rename_source_key

    return "reverse" in inspect.signature(rename_source_key).parameters


def declared_ties(model: Any) -> dict[str, str] | None:
    """Map each name that `from_pretrained` ties to the name that it is tied to. Give None if that is unknown."""
    if hasattr(model, "all_tied_weights_keys"):
        return dict(model.all_tied_weights_keys or {})
    if not hasattr(model, "tie_embeddings_and_encoder_decoder"):  # Only version 4 has this.
        return None
    from transformers.modeling_utils import _get_tied_weight_keys

    patterns, groups = _get_tied_weight_keys(model), defaultdict(list)
    # A head that a script has tied by hand, against the config, would not be tied again.
    is_tied = getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", True)
    head = None if is_tied else model.get_output_embeddings()
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
            if not (module is head and name.endswith("weight")):
                groups[id(parameter)].append(name)
    ties: dict[str, str] = {}
    for names in (names for names in groups.values() if len(names) > 1):
        aliases = [name for name in names if any(re.search(pattern, name) for pattern in patterns)]
        source = next((name for name in names if name not in aliases), names[0])
        ties |= {name: source for name in aliases if name != source}
    return ties


def keeps_tied_tensors_apart() -> bool:
    """Tell whether the loader leaves two tensors untied if their stored values differ. Version 4 ties them anyway."""
    return transformers_version() >= (5, 0)


def with_floats(value: Any) -> Any:
    """Copy a config, and read each infinity or NaN in it, which version 5 writes as {"__float__": "Infinity"}."""
    if not isinstance(value, dict):
        return [with_floats(item) for item in value] if isinstance(value, list) else value
    if len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: with_floats(item) for key, item in value.items()}


def as_written(recorded: dict[str, Any]) -> dict[str, Any]:
    """Give a config from a manifest the spelling of the version that wrote it. Version 4 reads only a bare Infinity."""
    is_of_4 = minor_version(str(recorded.get("transformers_version")))[0] == 4
    return with_floats(recorded) if is_of_4 else recorded


def names_loaded_by_4(model: Any, stored_names: Iterable[str], live: Collection[str]) -> dict[str, str]:
    """Give the name that version 4's loader gives to each stored tensor."""
    prefix = f"{model.base_model_prefix}."
    renamed = model._get_key_renaming_mapping(list(stored_names), _patterns_of_4(model))
    return {
        stored: next((one for one in (name, prefix + name, name.removeprefix(prefix)) if one in live), name)
        for stored, name in renamed.items()
    }


def name_saved_by_4(model: Any, name: str) -> str:
    """Give the name under which version 4's `save_pretrained` writes a tensor."""
    for live, stored in {live: stored for stored, live in _patterns_of_4(model).items()}.items():
        # The pattern of a stored name serves as its text, less its anchor and any look-ahead.
        saved, count = re.subn(live, re.sub(r"^\^|\(.*\)", "", stored), name)
        if count:
            return saved
    return name


def _patterns_of_4(model: Any) -> dict[str, str]:
    """Return the renamings that version 4 applies to a model, which it does only for the families in its list."""
    from transformers import modeling_utils

    families = getattr(modeling_utils, "VLMS", ())
    is_listed = any(family in kind.__name__.lower() for kind in type(model).__mro__ for family in families)
    return dict(model._checkpoint_conversion_mapping) if is_listed else {}

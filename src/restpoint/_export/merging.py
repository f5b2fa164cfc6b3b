"""Describes the model that results from merging an adapter, a head or a partial state dict into its base."""

import dataclasses
import re
from collections.abc import Mapping

from restpoint._adapters.merge import find_target, merge
from restpoint._adapters.parts import Adapter, read_adapters
from restpoint._errors import CheckpointError, MismatchError
from restpoint._export.folder import ModelFolder
from restpoint._export.mismatches import prefix_cause
from restpoint._export.select import readable_tensors, renamed
from restpoint._export.spec import ModelSpec
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import StoredEntry
from restpoint._hf.skeleton import Config, class_for_task
from restpoint._log import listed, log, option

_HEAD = re.compile(r"(score|classifier|classifier\.out_proj|classification_head\.out_proj)\.weight")


def adapters_to_merge(entry: StoredEntry) -> list[Adapter]:
    """Return an entry's main adapter, in one piece for each component that it adapts. Raises if it cannot be merged."""
    if not traits_of(entry.layout).needs_base:
        return [Adapter(entry.name, Layout.TRAINABLE, None, replacements=readable_tensors(entry))]
    adapters = read_adapters(entry)
    if others := {adapter.name for adapter in adapters} - {adapters[0].name}:
        log.warning(f"Only the adapter {adapters[0].name} is merged, and not {listed(sorted(others))}.")
    adapters = [adapter for adapter in adapters if adapter.name == adapters[0].name]
    for adapter in adapters:
        if variant := adapter.unmergeable:
            raise CheckpointError(
                f"restpoint cannot merge an adapter that uses {variant}. Nothing was written. "
                f"Without {option('merge', True)} it is exported alone, for its library to load."
            )
        if not adapter.updates and not adapter.replacements:
            raise CheckpointError(f"{entry.name} has no tensors, so there is nothing to merge.")
    return adapters


def merged_spec(
    entry: StoredEntry, adapter: Adapter, given: Config | None, base: ModelFolder, rename: Mapping[str, str]
) -> ModelSpec:
    """Describe a base with an adapter merged into it. Its config is the `given` one, or else the base's."""
    if not base.has_weights:
        raise MismatchError(f"{base} has no weights for {entry.name} to be merged into. Nothing was written.")
    config = given or base.config()
    if "quantization_config" in (config or {}):
        raise CheckpointError(f"{base} is quantised, so nothing can be merged into it. Give the full-precision base.")
    if rename:
        adapter = _renamed_adapter(adapter, rename)
    trained_as = config if given or not config else _with_trained_head(config, entry, adapter)
    target = find_target(adapter, base.tensors, trained_as)
    if target.absent:
        names = [f"{update.module}.weight" for update in adapter.updates] + list(adapter.replacements)
        raise MismatchError(
            f"The adapter does not fit {base}, which has no {listed(target.absent)}. Nothing was written.\n"
            f"Likely cause: {prefix_cause(list(base.tensors), names) or 'another base, or another class of model.'}"
        )
    tensors, final, reshaped = merge(adapter, target, trained_as, str(base))
    changed = reshaped or trained_as != config or bool(given)
    return ModelSpec(entry.name, tensors, final, final, base, reshaped and not given, changed, merged=True)


def _renamed_adapter(adapter: Adapter, rules: Mapping[str, str]) -> Adapter:
    names = [update.module for update in adapter.updates] + list(adapter.replacements)
    new = {old: name for name, old in renamed({name: name for name in names}, rules).items()}
    return dataclasses.replace(
        adapter,
        updates=[dataclasses.replace(update, module=new[update.module]) for update in adapter.updates],
        replacements={new[name]: tensor for name, tensor in adapter.replacements.items()},
    )


def _with_trained_head(config: Config, entry: StoredEntry, adapter: Adapter) -> Config:
    """Change a base's config to the class and the number of labels that were trained, if the adapter has a head."""
    heads = [tensor.shape[0] for name, tensor in adapter.replacements.items() if _HEAD.fullmatch(name)]
    if "model_type" not in config or not (heads or any("qa_outputs" in name for name in adapter.replacements)):
        return config
    name = class_for_task(config, (adapter.config or {}).get("task_type")) or entry.details.get("class")
    config = config | ({"architectures": [name]} if name and not str(name).startswith("Peft") else {})
    if heads and heads[0] != len(config.get("id2label") or "01"):
        labels = {str(number): f"LABEL_{number}" for number in range(heads[0])}
        config |= {"id2label": labels, "label2id": {label: int(number) for number, label in labels.items()}}
    return config

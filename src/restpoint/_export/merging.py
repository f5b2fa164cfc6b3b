"""Describes the model that results from merging an adapter, a head or a partial state dict into its base."""

import dataclasses
from collections.abc import Mapping
from typing import NoReturn

from restpoint._adapters.details import details_of
from restpoint._adapters.fingerprints.base import recorded_base
from restpoint._adapters.merge import MergeTarget, find_target, merge
from restpoint._adapters.parts import Adapter, read_adapters
from restpoint._errors import CheckpointError, MismatchError
from restpoint._export.folder import ModelFolder
from restpoint._export.library.recipe import CannotLoadError
from restpoint._export.mismatches import prefix_cause
from restpoint._export.select import readable_tensors, renamed
from restpoint._export.spec import ModelSpec
from restpoint._export.trained_config import may_change_shapes, trained_config
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import StoredEntry
from restpoint._hf.skeleton import Config, skeleton_of
from restpoint._log import listed, log, option


def main_adapters(entry: StoredEntry) -> list[Adapter]:
    """Return an entry's main adapter, in one piece for each component that it adapts. Plain weights replace tensors."""
    if not traits_of(entry.layout).needs_base:
        return [Adapter(entry.name, Layout.TRAINABLE, None, replacements=dict(entry.tensors))]
    adapters = read_adapters(entry)
    return [adapter for adapter in adapters if adapter.name == adapters[0].name]


def adapters_to_merge(entry: StoredEntry) -> list[Adapter]:
    """Return `main_adapters`. Raises if their settings show that they cannot be merged."""
    adapters = main_adapters(entry)
    if not traits_of(entry.layout).needs_base:
        readable_tensors(entry)
    elif others := details_of(entry).adapters:
        log.warning(f"Only the adapter {adapters[0].name} is merged, and not {listed(sorted(others))}.")
    for adapter in adapters:
        if reason := adapter.never_merges:
            _refuse(adapter, reason)
        if adapter.unmergeable and not adapter.is_peft:
            _refuse(adapter, "restpoint has no merge for it, and it is not in PEFT's format")
        if not adapter.updates and not adapter.replacements:
            raise CheckpointError(f"{entry.name} has no tensors, so there is nothing to merge.")
    return adapters


def merged_spec(
    entry: StoredEntry, adapter: Adapter, given: Config | None, base: ModelFolder, rename: Mapping[str, str]
) -> ModelSpec:
    """Describe a base with an adapter merged into it. Its config is the `given` one, or else that of the training."""
    if not base.has_weights:
        raise MismatchError(f"{base} has no weights for {entry.name} to be merged into. Nothing was written.")
    stock = base.config()
    if "quantization_config" in (given or stock or {}):
        raise CheckpointError(f"{base} is quantised, so nothing can be merged into it. Give the full-precision base.")
    adapter = renamed_adapter(adapter, rename)
    config = given or (stock and trained_config(entry, adapter, stock, base.tensors))
    target = None if adapter.unmergeable else find_target(adapter, base.tensors, config)
    if target is None or (target.absent and _peft_may_place(adapter, target, config)):
        adapter = _merged_by_peft(entry, adapter, base, config)
        if (target := find_target(adapter, base.tensors, config)).absent:
            _refuse(adapter, f"PEFT's merge adds {listed(target.absent)}, for which the model's class has no place")
    if target.absent and set(target.absent) <= {f"{update.module}.bias" for update in adapter.updates}:
        _refuse(adapter, f"it adds {listed(target.absent, 3)} to layers that have no bias")
    if target.absent:
        raise _misfit(entry, adapter, base, target.absent)
    tensors, final, reshaped = merge(target, config, str(base))
    changed = reshaped or bool(given) or may_change_shapes(config or {}, stock or {})
    spec = ModelSpec(entry.name, tensors, final, final, base, reshaped and not given, changed, merged=True)
    return spec._replace(generation_config=_generation_config(entry))


def renamed_adapter(adapter: Adapter, rules: Mapping[str, str]) -> Adapter:
    """Apply the user's rules for prefixes to the modules and tensors that an adapter names."""
    if not rules:
        return adapter
    names = [update.module for update in adapter.updates] + list(adapter.replacements)
    new = {old: name for name, old in renamed({name: name for name in names}, rules).items()}
    return dataclasses.replace(
        adapter,
        updates=[dataclasses.replace(update, module=new[update.module]) for update in adapter.updates],
        replacements={new[name]: tensor for name, tensor in adapter.replacements.items()},
    )


def _generation_config(entry: StoredEntry) -> Config | None:
    """Return the generation config of the training, but with the cache that gradient checkpointing turns off."""
    recorded = details_of(entry).generation_config
    return recorded and {key: value for key, value in recorded.items() if key != "use_cache"}


def _peft_may_place(adapter: Adapter, target: MergeTarget, config: Config | None) -> bool:
    """Tell whether PEFT may find what we did not: a bare parameter, or a module under a name of older Transformers."""
    if not adapter.is_peft or not config or not (skeleton := skeleton_of(config)):
        return False
    modules = {name.rpartition(".")[0] for name in skeleton.shapes}
    if (adapter.config or {}).get("target_parameters") and modules.issuperset(target.absent):
        return True
    return skeleton.knows([name if name in adapter.replacements else f"{name}.weight" for name in target.absent])


def _merged_by_peft(entry: StoredEntry, adapter: Adapter, base: ModelFolder, config: Config | None) -> Adapter:
    try:
        from restpoint._export.library.merge import merged_by_peft

        return merged_by_peft(entry, adapter, base, config)
    except CannotLoadError as error:
        _refuse(adapter, str(error))


def _refuse(adapter: Adapter, reason: str) -> NoReturn:
    raise CheckpointError(
        f"restpoint cannot merge this adapter, which uses {adapter.unmergeable or adapter.kind}: {reason}. "
        f"Nothing was written. Without {option('merge', True)} it is exported alone, for its library to load."
    )


def _misfit(entry: StoredEntry, adapter: Adapter, base: ModelFolder, absent: list[str]) -> MismatchError:
    names = [f"{update.module}.weight" for update in adapter.updates] + list(adapter.replacements)
    recorded = recorded_base(entry)
    # A base that its fingerprints prove wrong was refused before this.
    if recorded and recorded.fingerprints:
        cause = "the training script added or renamed modules, which the merged model's class does not have."
    else:
        cause = "it was trained on another class of model, or on one of another size."
    return MismatchError(
        f"The adapter cannot be merged: it changes {listed(absent)}, for which the model in {base} has no place. "
        f"Nothing was written.\nLikely cause: {prefix_cause(list(base.tensors), names) or cause}"
    )

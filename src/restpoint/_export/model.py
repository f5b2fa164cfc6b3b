"""One model of an export: its tensors and its config, from a set of weights and what a base adds."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

from restpoint._adapters.merge import merge
from restpoint._adapters.parts import Adapter
from restpoint._errors import CheckpointError, MismatchError
from restpoint._export.configs import Config, cleaned, edited, with_dtype
from restpoint._export.fit import fit
from restpoint._export.folder import CONFIG, ModelFolder
from restpoint._export.options import Options
from restpoint._export.package import Model, Package, Tensor, Weights, is_castable
from restpoint._export.select import modules_called, outside, readable_tensors, renamed
from restpoint._format.reader import StoredEntry
from restpoint._hf.skeleton import class_for_task
from restpoint._log import log
from restpoint._stores import join

_HEAD = re.compile(r"(score|classifier|classifier\.out_proj|classification_head\.out_proj)\.weight")


class ModelSpec(NamedTuple):
    """A model that is still to be checked against its config and its base."""

    subject: str
    tensors: dict[str, Tensor]
    config: Config | None
    """The one that ships."""
    standard: Config | None
    """The one that the tensors must fit."""
    base: ModelFolder | None
    app_state: bool
    """Whether they must fit the base's tensors too. If not, it gives only their types."""
    changed: bool = False
    """Whether names or config were changed, so that neither the base nor the checkpoint vouches for them."""
    merged: bool = False


def draft_whole(
    entry: StoredEntry,
    own: Config | None,
    given: Config | None,
    base: ModelFolder | None,
    options: Options,
    *,
    app_state: bool,
) -> ModelSpec:
    """The config is the `given` one, else the checkpoint's `own`, else the base's."""
    tensors: dict[str, Tensor] = {**renamed(readable_tensors(entry), options.rename, entry.details.get("prefix", ""))}
    theirs = base.config() if base else None
    config = given or own or theirs
    app_state = base is not None and base.has_weights and not given and (app_state or not own)
    unvouched = bool(options.rename or given or not own) and not app_state
    return ModelSpec(entry.name, tensors, config, (app_state and theirs) or config, base, app_state, unvouched)


def draft_merged(
    entry: StoredEntry, adapter: Adapter, given: Config | None, base: ModelFolder, options: Options
) -> ModelSpec:
    if not base.has_weights:
        raise MismatchError(f"{base} has no weights for {entry.name} to be merged into. Nothing was written.")
    config = given or base.config()
    if options.rename:
        names = [update.module for update in adapter.updates] + list(adapter.replacements)
        new = {old: name for name, old in renamed({name: name for name in names}, options.rename).items()}
        adapter = dataclasses.replace(
            adapter,
            updates=[dataclasses.replace(update, module=new[update.module]) for update in adapter.updates],
            replacements={new[name]: tensor for name, tensor in adapter.replacements.items()},
        )
    trained_as = config if given or not config else _as_trained(config, entry, adapter)
    tensors, final, reshaped = merge(adapter, base.tensors, trained_as, str(base))
    changed = reshaped or trained_as != config or bool(given)
    return ModelSpec(entry.name, tensors, final, final, base, reshaped and not given, changed, merged=True)


def _as_trained(config: Config, entry: StoredEntry, adapter: Adapter) -> Config:
    """A base's config for the class that was trained, where that has a head of its own."""
    heads = [tensor.shape[0] for name, tensor in adapter.replacements.items() if _HEAD.fullmatch(name)]
    if "model_type" not in config or not (heads or any("qa_outputs" in name for name in adapter.replacements)):
        return config
    name = class_for_task(config, (adapter.config or {}).get("task_type")) or entry.details.get("class")
    config = config | ({"architectures": [name]} if name and not str(name).startswith("Peft") else {})
    if heads and heads[0] != len(config.get("id2label") or "01"):
        labels = {str(number): f"LABEL_{number}" for number in range(heads[0])}
        config |= {"id2label": labels, "label2id": {label: int(number) for number, label in labels.items()}}
    return config


def apply_edits(
    draft: ModelSpec, grafts: Mapping[str, Tensor], options: Options, beside: set[str]
) -> tuple[ModelSpec, list[str]]:
    """With the frozen parts in, the unwanted modules out, and the config edited; and the paths of those modules.

    `beside` has the names of the parts outside this model, which `without` can name as well.
    """
    tensors = draft.tensors | dict(grafts)
    found = modules_called(tensors, options.without)
    if unknown := [name for name in options.without if name not in found and name not in beside]:
        raise MismatchError(
            f"--without {unknown[0]}: there is no such module, bundle or component. Nothing was written."
        )
    if options.set and draft.config is None:
        raise ValueError("--set has nothing to edit: there is no config. Give --base or --config.")
    config = draft.config and edited(draft.config, options.set)
    # What the user has edited is the standard, since the base's cannot be expected to have those keys.
    standard = config if options.set else draft.standard
    changed = draft.changed or bool(options.set or found or grafts)
    tensors = outside(tensors, found.values())
    return draft._replace(tensors=tensors, config=config, standard=standard, changed=changed), list(found.values())


def add_model(package: Package, draft: ModelSpec, folder: str, options: Options, left_out: list[str]) -> Model:
    """Check the draft, and add its weights and its config."""
    stock = draft.base.tensors if draft.base else {}
    stock = outside(stock, [*left_out, *modules_called(stock, left_out).values()])
    spare = stock.keys() if draft.merged else ()
    tensors, dtypes, differences = fit(
        draft.tensors, draft.standard, stock, app_state=draft.app_state, ask_library=draft.changed, spare=spare
    )
    if differences:
        own = draft.standard != draft.config and not folder
        advice = "The checkpoint has a config of its own, which is used if --base is left out." if own else ""
        raise differences.error(draft.subject, str(draft.base) if draft.app_state else "its config", advice)
    if not tensors:
        raise CheckpointError(f"{draft.subject} has no tensors to export.")
    config = draft.config
    if options.cast_to:
        if "quantization_config" in (config or {}):
            raise CheckpointError(f"{draft.subject} is quantised, so --dtype cannot cast it. Nothing was written.")
        dtypes = dict.fromkeys(tensors, options.cast_to)
    dtypes = {name: dtype for name, dtype in dtypes.items() if is_castable(dtype) and is_castable(tensors[name].dtype)}
    layout = layout_of(config)
    file = "diffusion_pytorch_model.safetensors" if layout == "diffusers" else "model.safetensors"
    weights = Weights(join(folder, file), tensors, dtypes)
    model = Model(folder or "model", folder, layout, [weights])
    package.models.append(model)
    if config is None:
        log.warning(
            "Neither the checkpoint nor a base has a config, so the export is bare safetensors, "
            "which from_pretrained cannot load."
        )
    else:
        config = with_dtype(config, weights.main_dtype()) if layout == "transformers" else config
        package.add(join(folder, CONFIG), cleaned(config, join(folder, CONFIG)))
    return model


def layout_of(config: Config | None) -> str:
    if config and "_class_name" in config:
        return "diffusers"
    return "transformers" if config and ("model_type" in config or "architectures" in config) else "module"

"""Plans the export of an adapter alone, in the files that its library loads for inference."""

from collections.abc import Mapping
from typing import Any

from restpoint._adapters.details import AdapterDetails, details_of
from restpoint._adapters.files import adapter_files
from restpoint._adapters.loadable import warn_of_unrepeatable_start, without_stale_ranks
from restpoint._adapters.names import LIVE, TRAINED
from restpoint._errors import UsageError
from restpoint._export.adapter_parts import can_join, joined, trained_parts
from restpoint._export.bases import check_fingerprint, origin_of_base
from restpoint._export.configs import cleaned, edited, is_local
from restpoint._export.folder import ModelFolder
from restpoint._export.options import ExportOptions, cast_dtype
from restpoint._export.package import Package, PackagedModel, PackagedWeights
from restpoint._export.processors import add_processor
from restpoint._export.provenance import Origin, Origins
from restpoint._export.source import ExportSource
from restpoint._export.trained_config import warn_of_other_settings
from restpoint._format.computed import AnyTensor, is_castable
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._hf.skeleton import Config
from restpoint._log import listed, log, option
from restpoint._stores import HubStore, join

_WHOLE_MODEL_OPTIONS = ("rename", "bundle_into", "config", "component")


def plan_adapter(source: ExportSource, base: ModelFolder | None, options: ExportOptions) -> tuple[Package, Origins]:
    """Plan an adapter alone. A `base` is checked and recorded, but not exported."""
    origin: Origin | None = None
    if base is not None:
        fingerprint = check_fingerprint(source.entry, base) if base.has_weights else None
        origin = origin_of_base(base, bundled=False, fingerprint=fingerprint)
        log.info(f"The adapter is exported alone. {option('merge', True)} puts it into the base.")
        warn_of_other_settings(source.entry, base)
    parts = _parts_to_ship(source, base, options)
    unused = set() if parts else {"without"}
    if refused := [option(name) for name in (*_WHOLE_MODEL_OPTIONS, *unused) if options.get(name)]:
        raise UsageError(f"An adapter takes {listed(refused)} only with {option('merge', True)}, which makes a model.")
    parts = {name: entry for name, entry in parts.items() if not {name, entry.name} & {*options["without"]}}
    package = Package()
    model = _add_parts(package, parts or {"": source.entry}, base, options)
    if base is None and (recorded := model.details.get("base")):
        origin = {"repository": recorded.get("name"), "commit": recorded.get("revision"), "bundled": False}
    processor = add_processor(package, source, None, None, options)
    components = {name: entry.name for name, entry in parts.items()}
    return package, Origins(origin, processor.origin if processor else None, components=components)


def _parts_to_ship(source: ExportSource, base: ModelFolder | None, options: ExportOptions) -> dict[str, StoredEntry]:
    """Return the adapters on the parts of a pipeline, if there are several. PEFT's folder can be asked for by name."""
    if options["weights"] and source.entry.layout != Layout.DIFFUSERS_LORA:
        return {}
    parts = trained_parts(source, base)
    others = {name for component, entry in list(parts.items())[1:] for name in (component, entry.name)}
    if parts and (unknown := [name for name in options["without"] if name not in others]):
        raise UsageError(f"{option('without', unknown[:1])} can leave out only one of: {listed(sorted(others))}.")
    return parts


def _add_parts(
    package: Package, parts: Mapping[str, StoredEntry], base: ModelFolder | None, options: ExportOptions
) -> PackagedModel:
    """Add the first adapter, with all that can share its file, and each of the rest in a folder of its own."""
    main = next(iter(parts))
    published = {
        name: (entry, _published_details(entry, base, options["set"] if name == main else {}))
        for name, entry in parts.items()
    }
    together = {name: published[name] for name in parts if len(parts) > 1 and can_join(name, parts[name])}
    if main not in together or len(together) == 1:
        together = {main: published[main]}
    else:
        log.info(f"The adapters of {listed(together)} are exported as one file, for load_lora_weights.")
    model = _add_adapter(package, *(joined(together) if len(together) > 1 else published[main]), "", options)
    for name in (name for name in parts if name not in together):
        log.warning(
            f"load_lora_weights cannot take the adapter of {name} with that of {main}, so it is exported to the folder "
            f"{name}. Load it into that component yourself, or use {option('merge', True)}."
        )
        _add_adapter(package, *published[name], name, options)
    return model


def _add_adapter(
    package: Package, entry: StoredEntry, details: AdapterDetails, folder: str, options: ExportOptions
) -> PackagedModel:
    files = adapter_files(entry.layout, (name for name in entry.tensors if not name.startswith(LIVE)), details)
    if beside := [name.removeprefix(TRAINED) for name in entry.tensors if name.startswith(TRAINED)]:
        log.warning(
            f"The run also trained {listed(beside)}. They ship beside the adapter, where restpoint loads them and its "
            f"own library does not. {option('merge', True)} gives a model that has them."
        )
    model = PackagedModel(folder or "model", folder, entry.layout, details=details.to_json())
    for key, (names, metadata) in files.weights.items():
        tensors: dict[str, AnyTensor] = {inner: entry.tensors[name] for inner, name in names.items()}
        # A scalar is a setting, such as alpha, and not a weight.
        floats = [name for name, tensor in tensors.items() if is_castable(tensor.dtype) and tensor.shape]
        dtypes = dict.fromkeys(floats, cast) if (cast := cast_dtype(options)) else {}
        inner, name = next(iter(names.items()))
        model.weights.append(
            PackagedWeights(join(folder, key), tensors, dtypes, metadata, whole=True, prefix=name.removesuffix(inner))
        )
    package.models.append(model)
    for key, content in files.configs.items():
        package.add(join(folder, key), content)
    return model


def _published_details(entry: StoredEntry, base: ModelFolder | None, edits: Mapping[str, Any]) -> AdapterDetails:
    """Return an adapter's details as they are published: edited, set for inference, and without local paths."""
    details = details_of(entry)
    details.joined = None  # It describes the history of the run.
    details.model_config = details.model_config and cleaned(details.model_config, "the recorded config")
    hub = base.store if base and isinstance(base.store, HubStore) else None
    if details.base is not None and (hub or is_local(details.base.get("name") or "")):
        details.base = details.base | {"name": hub and hub.repo_id, "revision": hub and hub.commit}

    def final(config: Config) -> Config:
        if entry.layout == Layout.PEFT:
            commit = (details.base or {}).get("revision") or config.get("revision")
            config = config | {"inference_mode": True, "revision": hub.commit if hub else commit}
            config |= {"base_model_name_or_path": hub.repo_id} if hub else {}
        warn_of_unrepeatable_start(config)
        return cleaned(config, "the adapter's settings")

    if details.config is not None:
        details.config = final(edited(without_stale_ranks(details.config, entry.tensors), edits))
    elif edits:
        raise UsageError(f"{option('set')} has nothing to edit: this adapter has no settings.")
    if details.adapters is not None:
        details.adapters = {name: config and final(config) for name, config in details.adapters.items()}
    return details
